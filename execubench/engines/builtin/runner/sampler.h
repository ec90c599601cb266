// Chooses the next token from logits.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace execubench {

// A view of one row.
class Logits {
 public:
  Logits() = default;
  Logits(const float* first, size_t count) : first_(first), count_(count) {}

  const float* data() const { return first_; }
  const float* begin() const { return first_; }
  const float* end() const { return first_ + count_; }
  size_t size() const { return count_; }
  float operator[](size_t index) const { return first_[index]; }

 private:
  const float* first_ = nullptr;
  size_t count_ = 0;
};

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
