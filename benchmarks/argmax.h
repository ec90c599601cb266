#pragma once

#include <cstdint>

// Returns the place of the largest value.
inline int64_t argmax(const float* row, const float* end) {
  const float* best = row;
  float largest = *row;
  for (const float* each = row; each != end; ++each) {
    if (*each > largest) {
      best = each;
      largest = *each;
    }
  }
  return best - row;
}
