// Chooses the next token from logits.
#pragma once

#include <executorch/runtime/core/span.h>

#include <cstdint>
#include <vector>

namespace execubench {

using Logits = executorch::runtime::Span<const float>;

// Returns the first of the largest logits. Throws if a logit is NaN, or the largest is infinite.
size_t index_of_largest(Logits logits);

// The Python worker has the same algorithm, so a seed gives the same tokens from the same logits.
class Sampler {
 public:
  // A temperature of 0 chooses the first of the largest logits.
  Sampler(double temperature, double top_p, uint64_t seed) : temperature_(temperature), top_p_(top_p), state_(seed) {}

  // Throws if a logit is NaN, or the largest is infinite.
  int64_t choose(Logits logits);

 private:
  size_t draw(Logits logits, float largest);
  double next_uniform();

  const double temperature_;
  const double top_p_;
  uint64_t state_;
  std::vector<size_t> order_;
  std::vector<double> cumulative_;
};

}  // namespace execubench
