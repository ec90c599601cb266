// What a request can fail with. The runner reports it and takes the next request.
#pragma once

#include <executorch/runtime/core/error.h>
#include <executorch/runtime/core/result.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace execubench {

using executorch::runtime::Error;

class Failure : public std::runtime_error {
 public:
  explicit Failure(const std::string& message, Error code = Error::Ok) : std::runtime_error(message), code_(code) {}

  // ExecuTorch's error code, or Ok where the fault is not the runtime's.
  Error code() const { return code_; }

 private:
  Error code_;
};

// Throws unless the runtime's call succeeded. `action` completes "Can't ...".
inline void check(Error error, const char* action) {
  if (error != Error::Ok) {
    throw Failure(std::string("Can't ") + action, error);
  }
}

// Returns the value of the runtime's call, or throws as `check` does.
template <typename T>
T unwrap(executorch::runtime::Result<T> result, const char* action) {
  check(result.error(), action);
  return std::move(result.get());
}

}  // namespace execubench
