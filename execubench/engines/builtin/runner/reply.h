// A reply: one flat JSON object.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace execubench {

class Reply {
 public:
  Reply& add(std::string_view name, int64_t value);
  Reply& add(std::string_view name, std::string_view value);
  Reply& add(std::string_view name, const std::vector<int64_t>& values);
  Reply& add(std::string_view name, const std::vector<std::string>& values);

  std::string json() const { return "{" + members_ + "}"; }

 private:
  Reply& add_json(std::string_view name, const std::string& value);

  std::string members_;
};

}  // namespace execubench
