// The C++ API's errors, as failures.
#pragma once

#include <executorch/runtime/core/error.h>
#include <executorch/runtime/core/result.h>

#include <string>
#include <utility>

#include "../failure.h"

namespace execubench {

using executorch::runtime::Error;

// Throws unless the runtime's call succeeded. `action` completes "Can't ...".
inline void check(Error error, const char* action) {
  if (error != Error::Ok) {
    throw Failure(std::string("Can't ") + action, static_cast<int64_t>(error));
  }
}

// Returns the value of the runtime's call, or throws as `check` does.
template <typename T>
T unwrap(executorch::runtime::Result<T> result, const char* action) {
  check(result.error(), action);
  return std::move(result.get());
}

}  // namespace execubench
