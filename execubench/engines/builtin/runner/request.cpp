#include "request.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "failure.h"

namespace execubench {
namespace {

constexpr size_t kMaxFields = 4096;

[[noreturn]] void refuse(std::string_view name, const std::string& problem) {
  throw Failure("The request's `" + std::string(name) + "` " + problem);
}

}  // namespace

Request::Request(std::string_view bytes) : command_(take_until('\0', bytes)) {
  while (!bytes.empty()) {
    if (fields_.size() == kMaxFields) {
      throw Failure("The request has too many fields");
    }
    std::string_view value = take_until('\0', bytes);
    const std::string_view name = take_until('=', value);
    fields_.emplace_back(name, value);
  }
}

std::vector<std::string> Request::list(std::string_view name) const {
  std::vector<std::string> values;
  for (const auto& [field, value] : fields_) {
    if (field == name) {
      values.push_back(value);
    }
  }
  return values;
}

const std::string& Request::text(std::string_view name) const {
  for (const auto& [field, value] : fields_) {
    if (field == name) {
      return value;
    }
  }
  refuse(name, "is missing");
}

int64_t Request::integer(std::string_view name, int64_t least, int64_t most) const {
  return parse_integer(name, text(name), least, most);
}

double Request::real(std::string_view name, double least, double most) const {
  const double value = parse_real(name, text(name));
  const bool in_bounds = least <= value && value <= most;  // False for NaN.
  if (!in_bounds) {
    refuse(name, "is out of bounds");
  }
  return value;
}

std::vector<int64_t> Request::integers(std::string_view name, int64_t least, int64_t most) const {
  return parse_integers(name, text(name), least, most);
}

int64_t parse_integer(std::string_view name, std::string_view text, int64_t least, int64_t most) {
  int64_t value = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value);
  if (error != std::errc() || stop != end) {
    refuse(name, "is no integer");
  }
  if (value < least || value > most) {
    refuse(name, "is out of bounds");
  }
  return value;
}

std::vector<int64_t> parse_integers(std::string_view name, std::string_view text, int64_t least, int64_t most) {
  std::vector<int64_t> values;
  while (!text.empty()) {
    values.push_back(parse_integer(name, take_until(',', text), least, most));
  }
  return values;
}

double parse_real(std::string_view name, std::string_view text) {
  // The NDK's libc++ has no from_chars for floating point.
  const std::string terminated(text);
  char* stop = nullptr;
  const double value = std::strtod(terminated.c_str(), &stop);
  if (text.empty() || *stop != '\0') {
    refuse(name, "is no number");
  }
  return value;
}

std::string_view take_until(char separator, std::string_view& rest) {
  const std::string_view head = rest.substr(0, rest.find(separator));
  rest.remove_prefix(std::min(head.size() + 1, rest.size()));
  return head;
}

}  // namespace execubench
