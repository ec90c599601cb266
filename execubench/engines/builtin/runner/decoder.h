// Calls a language model as a request says: token ids in, logits out.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "connection.h"
#include "convention.h"
#include "embedder.h"
#include "model.h"
#include "request.h"
#include "sampler.h"

namespace execubench {

using Tokens = std::vector<int64_t>;

class Decoder {
 public:
  // Takes the request's convention and `position`.
  Decoder(Model& model, const Request& request);

  // Returns the request's `tokens`. Throws unless the vocabulary has them, and the window has room for them.
  Tokens read_tokens(const Request& request) const;
  // Runs the tokens chunk by chunk. Returns false if the client cancels first.
  bool feed(const Tokens& tokens, const Connection& connection);
  // The logits that follow the last token, as float32. The next chunk overwrites them.
  Logits logits() const { return logits_; }
  // How many tokens the cache holds.
  int64_t position() const { return position_; }
  int64_t vocabulary() const { return vocabulary_; }
  int64_t room() const { return convention_.window - position_; }
  int64_t encoder_ns() const { return embedder_ ? embedder_->encoder_ns() : 0; }

 private:
  // An input of whole numbers.
  struct IntegerInput {
    Type type;
    size_t rank;
    size_t last_axis;
  };

  // Each of these runs the next chunk of the tokens, from `start`, and returns how many it took.
  size_t feed_chunk(const Tokens& tokens, size_t start);
  size_t feed_own_cache(const Tokens& tokens, size_t start);
  size_t feed_embeddings(const Tokens& tokens, size_t start);
  size_t feed_caller_cache(const Tokens& tokens, size_t start);
  size_t feed_without_cache(const Tokens& tokens, size_t start);

  IntegerInput describe_input(size_t method, size_t index);
  // Returns a call's tokens and positions as tensors of `length` elements. `count` of the tokens are real.
  Value token_tensor(const int64_t* first, size_t count, size_t length) const;
  Value position_tensor(size_t length) const;
  // Keeps the logits of the last of `count` real tokens.
  void keep_logits(const Values& outputs, size_t count);

  Model& model_;
  const Convention convention_;
  int64_t position_;
  int64_t vocabulary_;
  IntegerInput token_input_{};
  IntegerInput position_input_{};
  std::optional<Embedder> embedder_;
  // Older exports take the position before the embeddings.
  bool position_first_ = false;
  // The whole text so far, for a model without a cache.
  Tokens text_;
  Logits logits_;
  std::vector<float> converted_;
};

}  // namespace execubench
