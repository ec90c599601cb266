// What a request can fail with. The runner reports it and takes the next request.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace execubench {

// Of ExecuTorch's error codes.
constexpr int64_t kMemoryAllocationFailed = 0x21;

class Failure : public std::runtime_error {
 public:
  explicit Failure(const std::string& message, int64_t code = 0) : std::runtime_error(message), code_(code) {}

  // ExecuTorch's error code, or 0 where the fault is not the runtime's.
  int64_t code() const { return code_; }

 private:
  int64_t code_;
};

}  // namespace execubench
