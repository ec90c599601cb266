// The library through its C++ API, as ExecuTorch's Linux wheel has it.
#include "../library.h"

#include <dlfcn.h>
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/backend/options.h>
#include <executorch/runtime/platform/runtime.h>

#include <limits>

#include "errors.h"

// The wheel exports these but ships no header for them.
namespace executorch::extension::threadpool {
class ThreadPool {
 public:
  size_t get_thread_count() const;
  bool _unsafe_reset_threadpool(uint32_t thread_count);
};
ThreadPool* get_threadpool();
}  // namespace executorch::extension::threadpool

namespace execubench {
namespace {

using executorch::extension::threadpool::get_threadpool;
using executorch::runtime::BackendOption;

// Copies text into a zero-filled buffer, leaving room for its end.
void copy_terminated(std::string_view text, char* buffer, size_t capacity) {
  if (text.size() >= capacity) {
    throw Failure("A backend option's name or value is too long");
  }
  text.copy(buffer, text.size());
}

// `text` reads BACKEND:NAME:TYPE:VALUE.
void set_backend_option(std::string_view text) {
  const std::string backend(take_until(':', text));
  BackendOption option;
  copy_terminated(take_until(':', text), option.key, sizeof option.key);
  const std::string_view type = take_until(':', text);
  if (type == "bool") {
    option.value = parse_integer("option", text, 0, 1) == 1;
  } else if (type == "int") {
    using Limits = std::numeric_limits<int>;
    option.value = static_cast<int>(parse_integer("option", text, Limits::min(), Limits::max()));
  } else if (type == "str") {
    std::array<char, executorch::runtime::kMaxOptionValueLength> value{};
    copy_terminated(text, value.data(), value.size());
    option.value = value;
  } else {
    throw Failure("A backend option's type is unknown");
  }

  // A backend ignores a name that it does not know, so the value is read back.
  BackendOption found = option;
  found.value = type == "bool" ? decltype(found.value)(0) : decltype(found.value)(false);
  const bool taken = executorch::runtime::set_option(backend.c_str(), {&option, 1}) == Error::Ok &&
                     executorch::runtime::get_option(backend.c_str(), {&found, 1}) == Error::Ok &&
                     found.value == option.value;
  if (!taken) {
    throw Failure(backend + " does not take this value of the option " + option.key);
  }
}

std::vector<std::string> backend_names() {
  std::vector<std::string> names;
  for (size_t index = 0; index < executorch::runtime::get_num_registered_backends(); ++index) {
    names.emplace_back(unwrap(executorch::runtime::get_backend_name(index), "name a backend"));
  }
  return names;
}

}  // namespace

void start_library(const std::vector<std::string>& files, FatalHandler) {
  executorch::runtime::runtime_init();
  for (const std::string& file : files) {
    // Lazily, since the library of LLM kernels names torch functions that it never calls.
    if (dlopen(file.c_str(), RTLD_LAZY | RTLD_GLOBAL) == nullptr) {
      throw Failure(dlerror());
    }
  }
}

void configure_library(const Request& request) {
  const auto threads = static_cast<uint32_t>(request.integer("threads", 1, kMaxThreads));
  if (!get_threadpool()->_unsafe_reset_threadpool(threads)) {
    throw Failure("Can't start the threads");
  }
  for (const std::string& option : request.list("option")) {
    set_backend_option(option);
  }
}

void describe_library(Reply& status) {
  status.add("threads", static_cast<int64_t>(get_threadpool()->get_thread_count()));
  status.add("backends", backend_names());
}

}  // namespace execubench
