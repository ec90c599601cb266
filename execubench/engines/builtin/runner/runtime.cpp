#include "runtime.h"

#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/backend/options.h>
#include <sched.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <limits>
#include <thread>

#include "clock.h"
#include "failure.h"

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

constexpr int64_t kMaxThreads = 1024;
constexpr int64_t kMaxRestNs = 1000 * kNsPerMs;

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

std::vector<int64_t> allowed_cpus() {
  std::vector<int64_t> cpus;
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    for (size_t cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (CPU_ISSET(cpu, &allowed)) {
        cpus.push_back(static_cast<int64_t>(cpu));
      }
    }
  }
  return cpus;
}

void add_proc_status(Reply& reply) {
  std::ifstream file("/proc/self/status");
  for (std::string line; std::getline(file, line);) {
    std::string_view value = line;
    const std::string_view name = take_until(':', value);
    for (const char* wanted : {"VmRSS", "VmHWM", "VmSwap", "RssAnon", "RssFile", "Seccomp"}) {
      if (name == wanted) {
        reply.add(name, static_cast<int64_t>(std::strtoll(value.data(), nullptr, 10)));
      }
    }
  }
}

// Counts this process's threads that run or wait for a core. The caller is one.
int running_threads() {
  int count = 0;
  std::error_code unreadable;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task", unreadable)) {
    std::ifstream file(task.path() / "stat");
    std::string line;
    std::getline(file, line);
    if (line.find(") R ") != std::string::npos) {
      ++count;
    }
  }
  return count;
}

}  // namespace

void rest() {
  const int64_t deadline_ns = monotonic_ns() + kMaxRestNs;
  while (running_threads() > 1 && monotonic_ns() < deadline_ns) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void configure(const Request& request) {
  const auto threads = static_cast<uint32_t>(request.integer("threads", 1, kMaxThreads));
  if (!get_threadpool()->_unsafe_reset_threadpool(threads)) {
    throw Failure("Can't start the threads");
  }
  for (const std::string& option : request.list("option")) {
    set_backend_option(option);
  }
}

Reply status() {
  Reply reply;
  reply.add("pid", getpid());
  reply.add("threads", static_cast<int64_t>(get_threadpool()->get_thread_count()));
  reply.add("backends", backend_names());
  reply.add("allowed_cpus", allowed_cpus());
  reply.add("page_bytes", sysconf(_SC_PAGESIZE));
  add_proc_status(reply);
  return reply;
}

}  // namespace execubench
