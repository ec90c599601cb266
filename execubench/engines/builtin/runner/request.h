// A request: a command and `name=value` fields, each ended by a zero byte. A list repeats its name.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace execubench {

// Every accessor throws a Failure for a field that is missing, malformed or out of bounds.
class Request {
 public:
  explicit Request(std::string_view bytes);

  const std::string& command() const { return command_; }
  std::vector<std::string> list(std::string_view name) const;
  const std::string& text(std::string_view name) const;
  int64_t integer(std::string_view name, int64_t least, int64_t most) const;
  double real(std::string_view name, double least, double most) const;
  // A field of comma-separated integers, which may be empty.
  std::vector<int64_t> integers(std::string_view name, int64_t least, int64_t most) const;

 private:
  std::string command_;
  std::vector<std::pair<std::string, std::string>> fields_;
};

// `name` is for the error message.
int64_t parse_integer(std::string_view name, std::string_view text, int64_t least, int64_t most);
std::vector<int64_t> parse_integers(std::string_view name, std::string_view text, int64_t least, int64_t most);
double parse_real(std::string_view name, std::string_view text);

// Removes the text up to the first separator from `rest`, and returns it. Without a separator, returns all of it.
std::string_view take_until(char separator, std::string_view& rest);

}  // namespace execubench
