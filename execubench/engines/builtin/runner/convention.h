// How a language model is called. execubench reads that from the file, and says it in each request.
#pragma once

#include <cstddef>
#include <cstdint>

#include "request.h"

namespace execubench {

struct Convention {
  // Who holds the KV cache. With none, each step runs the whole text again.
  enum class Cache { kOwn, kCaller, kNone };

  explicit Convention(const Request& request);

  int64_t window;
  size_t chunk;
  Cache cache;
  // Otherwise it takes only the first token's.
  bool position_for_each_token;
  // A call takes exactly a chunk, so a shorter one is filled up.
  bool padded;
  // A third input says which token's logits to give.
  bool selects_logits;
  // The second method takes the prompt, and the first the steps after it.
  bool has_prefill;
  // For logits that are integers.
  double logit_scale;
  int64_t logit_zero_point;
};

}  // namespace execubench
