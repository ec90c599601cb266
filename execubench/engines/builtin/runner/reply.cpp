#include "reply.h"

namespace execubench {
namespace {

std::string to_json(int64_t value) {
  return std::to_string(value);
}

// Only names and messages are sent as text, so a byte that would need an escape is replaced.
std::string to_json(std::string_view text) {
  std::string quoted = "\"";
  for (const char byte : text) {
    const bool plain = byte >= ' ' && byte <= '~' && byte != '"' && byte != '\\';
    quoted += plain ? byte : '?';
  }
  return quoted + '"';
}

template <typename T>
std::string to_json(const std::vector<T>& values) {
  std::string items;
  for (const T& value : values) {
    if (!items.empty()) {
      items += ',';
    }
    items += to_json(value);
  }
  return "[" + items + "]";
}

}  // namespace

Reply& Reply::add(std::string_view name, int64_t value) {
  return add_json(name, to_json(value));
}

Reply& Reply::add(std::string_view name, std::string_view value) {
  return add_json(name, to_json(value));
}

Reply& Reply::add(std::string_view name, const std::vector<int64_t>& values) {
  return add_json(name, to_json(values));
}

Reply& Reply::add(std::string_view name, const std::vector<std::string>& values) {
  return add_json(name, to_json(values));
}

Reply& Reply::add_json(std::string_view name, const std::string& value) {
  if (!members_.empty()) {
    members_ += ',';
  }
  members_ += to_json(name) + ':' + value;
  return *this;
}

}  // namespace execubench
