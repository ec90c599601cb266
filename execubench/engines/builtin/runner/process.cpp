#include "process.h"

#include <dirent.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <memory>

#include "clock.h"
#include "failure.h"
#include "files.h"
#include "library.h"
#include "request.h"

namespace execubench {
namespace {

constexpr int64_t kMaxRestNs = 1000 * kNsPerMs;
constexpr int64_t kMaxCpu = 1 << 16;
constexpr char kKillScore[] = "/proc/self/oom_score_adj";

// `list` reads as 0-3,6.
std::vector<int64_t> cpus_in(std::string_view list) {
  std::vector<int64_t> cpus;
  while (!list.empty()) {
    std::string_view range = take_until(',', list);
    const int64_t first = parse_integer("Cpus_allowed_list", take_until('-', range), 0, kMaxCpu);
    const int64_t last = range.empty() ? first : parse_integer("Cpus_allowed_list", range, 0, kMaxCpu);
    for (int64_t cpu = first; cpu <= last; ++cpu) {
      cpus.push_back(cpu);
    }
  }
  return cpus;
}

void add_proc_status(Reply& reply) {
  const std::string text = InputFile("/proc/self/status").read_rest();
  std::vector<int64_t> allowed_cpus;
  for (std::string_view lines = text; !lines.empty();) {
    std::string_view value = take_until('\n', lines);
    const std::string_view name = take_until(':', value);
    value.remove_prefix(std::min(value.find_first_not_of(" \t"), value.size()));
    // Not sched_getaffinity, which on some Snapdragons leaves out the cores that are parked just then.
    if (name == "Cpus_allowed_list") {
      allowed_cpus = cpus_in(value);
    }
    for (const char* wanted : {"VmRSS", "VmHWM", "VmSwap", "RssAnon", "RssFile", "Seccomp"}) {
      if (name == wanted) {
        reply.add(name, static_cast<int64_t>(std::strtoll(value.data(), nullptr, 10)));
      }
    }
  }
  reply.add("allowed_cpus", allowed_cpus);
}

// Counts this process's threads that run or wait for a core. The caller is one.
int running_threads() {
  int count = 0;
  if (DIR* tasks = opendir("/proc/self/task")) {
    while (const dirent* task = readdir(tasks)) {
      const std::string name = task->d_name;
      if (name[0] != '.' && InputFile("/proc/self/task/" + name + "/stat").read_rest().find(") R ") != name.npos) {
        ++count;
      }
    }
    closedir(tasks);
  }
  return count;
}

}  // namespace

void rest() {
  const int64_t deadline_ns = monotonic_ns() + kMaxRestNs;
  const timespec pause{0, kNsPerMs};
  while (running_threads() > 1 && monotonic_ns() < deadline_ns) {
    nanosleep(&pause, nullptr);
  }
}

void become_killable() {
  if (InputFile(kKillScore).read_rest()[0] != '-') {
    return;
  }
  if (const int descriptor = open(kKillScore, O_WRONLY | O_CLOEXEC); descriptor >= 0) {
    dprintf(descriptor, "0");
    close(descriptor);
  }
}

Reply evict(const Request& request) {
  const size_t page_bytes = getauxval(AT_PAGESZ);
  int64_t pages = 0;
  int64_t cached_pages = 0;
  for (const std::string& path : request.list("file")) {
    const InputFile file(path);
    const off_t end = file.is_open() ? lseek(file.descriptor(), 0, SEEK_END) : 0;
    if (end <= 0) {
      throw Failure("A file to evict is missing or empty");
    }
    const auto size = static_cast<size_t>(end);
    fsync(file.descriptor());  // A page that is not written yet can't be dropped.
    posix_fadvise(file.descriptor(), 0, 0, POSIX_FADV_DONTNEED);
    // Pages count as cached unless the kernel says otherwise.
    std::vector<unsigned char> is_cached((size + page_bytes - 1) / page_bytes, 1);
    if (void* mapped = mmap(nullptr, size, PROT_READ, MAP_SHARED, file.descriptor(), 0); mapped != MAP_FAILED) {
      mincore(mapped, size, is_cached.data());
      munmap(mapped, size);
    }
    for (const unsigned char each : is_cached) {
      ++pages;
      cached_pages += each & 1;
    }
  }
  return Reply().add("pages", pages).add("cached_pages", cached_pages);
}

Reply status() {
  Reply reply;
  reply.add("pid", getpid());
  describe_library(reply);
  // Not sysconf, whose constants differ on Android.
  reply.add("page_bytes", static_cast<int64_t>(getauxval(AT_PAGESZ)));
  add_proc_status(reply);
  reply.add("oom_score_adj",
            static_cast<int64_t>(std::strtoll(InputFile(kKillScore).read_rest().c_str(), nullptr, 10)));
  return reply;
}

}  // namespace execubench
