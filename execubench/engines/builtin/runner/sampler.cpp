#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "failure.h"

namespace execubench {

size_t index_of_largest(Logits logits) {
  size_t best = 0;
  float largest = -std::numeric_limits<float>::infinity();
  const float* values = logits.data();
  for (size_t index = 0; index < logits.size(); ++index) {
    // One comparison that is seldom true finds both a new largest value and a NaN.
    if (!(values[index] <= largest)) {
      best = index;
      largest = values[index];
      if (std::isnan(largest)) {
        break;
      }
    }
  }
  if (!std::isfinite(largest)) {
    throw Failure("The model's logits are not finite, so the export is damaged");
  }
  return best;
}

int64_t Sampler::choose(Logits logits) {
  const size_t best = index_of_largest(logits);
  return static_cast<int64_t>(temperature_ == 0 ? best : draw(logits, logits[best]));
}

size_t Sampler::draw(Logits logits, float largest) {
  order_.resize(logits.size());
  std::iota(order_.begin(), order_.end(), size_t{0});
  if (top_p_ < 1) {
    std::stable_sort(order_.begin(), order_.end(), [logits](size_t a, size_t b) { return logits[a] > logits[b]; });
  }

  cumulative_.clear();
  double total = 0;
  for (const size_t token : order_) {
    total += std::exp((static_cast<double>(logits[token]) - static_cast<double>(largest)) / temperature_);
    cumulative_.push_back(total);
  }
  const auto chosen = std::upper_bound(cumulative_.begin(), cumulative_.end() - 1, next_uniform() * top_p_ * total);
  return order_[static_cast<size_t>(chosen - cumulative_.begin())];
}

// SplitMix64, scaled to [0, 1).
double Sampler::next_uniform() {
  state_ += 0x9e3779b97f4a7c15;
  uint64_t mixed = state_;
  mixed = (mixed ^ (mixed >> 30)) * 0xbf58476d1ce4e5b9;
  mixed = (mixed ^ (mixed >> 27)) * 0x94d049bb133111eb;
  mixed ^= mixed >> 31;
  return std::ldexp(static_cast<double>(mixed >> 11), -53);
}

}  // namespace execubench
