// For a decoder that takes embeddings: those of tokens, and an encoder's rows for pictures and clips.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "model.h"
#include "request.h"

namespace execubench {

class Embedder {
 public:
  // Reads the tensor of each `media` of the request, whose first token is at `position`. `rows` is the decoder's input.
  Embedder(Model& model, const Request& request, int64_t position, Layout rows);

  size_t embedding_method() const { return embedding_method_; }
  // How many of `count` tokens from a position are text, before the next picture or clip.
  size_t text_ahead(int64_t position, size_t count) const;

  Value embed(const Value& tokens);
  // Returns up to `count` rows of the picture or clip at a position. The encoder runs for the first.
  Value encode(int64_t position, size_t count);

  // The time of all the encoder's runs.
  int64_t encoder_ns() const { return encoder_ns_; }

 private:
  struct Media {
    int64_t start;
    int64_t end;
    Tensor tensor;
  };

  // The methods may share memory, so their outputs are not passed on as they lie.
  Tensor copy_of_rows(const Tensor& source, size_t first, size_t count) const;
  Tensor output_of(size_t method, const Value& input);

  Model& model_;
  const Layout rows_;
  const size_t embedding_method_;
  size_t encoder_method_ = 0;
  std::vector<Media> media_;
  size_t next_ = 0;
  std::optional<Tensor> encoded_;
  int64_t encoder_ns_ = 0;
};

}  // namespace execubench
