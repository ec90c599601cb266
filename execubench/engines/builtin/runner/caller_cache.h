// The KV cache of a model that leaves it to its caller, as Qualcomm's static LLMs do.
//
// A method takes a chunk of tokens, a mask, positions, all keys [..., head size, capacity] and all values
// [..., capacity, head size]. It gives logits, and the chunk's keys and values. The capacity is the context less the
// chunk, so it differs between the methods for prefill and for decoding.
#pragma once

#include <cstdint>
#include <vector>

#include "values.h"

namespace execubench {

class CallerCache {
 public:
  // Takes the method with the largest capacity.
  explicit CallerCache(const Signature& decode);

  static size_t capacity_of(const Signature& method);
  // Lays the first `held` tokens out for a method, and returns its inputs with these tokens and positions.
  Values inputs(const Signature& method, size_t held, const Value& tokens, const Value& positions);
  // Copies the keys and values of the chunk's first `count` tokens to the places from `held` on.
  void store(const Values& outputs, size_t held, size_t count);

 private:
  // Keys or values, as rows with a slot for each token.
  struct Buffer {
    Tensor memory;
    size_t rows;
    size_t slot_bytes;
    Tensor view;
  };

  void lay_out(const Signature& method, size_t held);
  void fill_mask(size_t held);

  std::vector<Buffer> buffers_;
  Tensor mask_;
  size_t capacity_;
  size_t chunk_ = 0;
};

}  // namespace execubench
