// The device's two clocks.
#pragma once

#include <time.h>

#include <cstdint>

namespace execubench {

constexpr int64_t kNsPerMs = 1'000'000;

inline int64_t read_clock_ns(clockid_t clock) {
  timespec now{};
  clock_gettime(clock, &now);
  return static_cast<int64_t>(now.tv_sec) * 1000 * kNsPerMs + now.tv_nsec;
}

// Every measured time comes from this clock.
inline int64_t monotonic_ns() {
  return read_clock_ns(CLOCK_MONOTONIC);
}

// The clock of ExecuTorch's own runner. It is reported only as a check on the other.
inline int64_t wall_ms() {
  return read_clock_ns(CLOCK_REALTIME) / kNsPerMs;
}

}  // namespace execubench
