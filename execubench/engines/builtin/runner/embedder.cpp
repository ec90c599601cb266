#include "embedder.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "clock.h"
#include "failure.h"
#include "tensors.h"

namespace execubench {
namespace {

constexpr int64_t kMaxSize = std::numeric_limits<int32_t>::max();

size_t read_method(const Model& model, const Request& request, std::string_view name) {
  return static_cast<size_t>(request.integer(name, 0, static_cast<int64_t>(model.method_count()) - 1));
}

}  // namespace

Embedder::Embedder(Model& model, const Request& request, int64_t position, Layout rows)
    : model_(model), rows_(std::move(rows)), embedding_method_(read_method(model, request, "embedding_method")) {
  if (rows_.shape.size() != 3 || rows_.count() == 0) {
    throw Failure("The method does not take embeddings");
  }
  // A field reads START:ROWS:SHAPE:PATH. START counts from the request's first token.
  for (const std::string& text : request.list("media")) {
    encoder_method_ = read_method(model, request, "encoder_method");
    std::string_view field = text;
    const int64_t earliest = media_.empty() ? 0 : media_.back().end - position;
    const int64_t start = position + parse_integer("media", take_until(':', field), earliest, kMaxSize);
    const int64_t end = start + parse_integer("media", take_until(':', field), 1, kMaxSize);
    const Shape shape = parse_integers("media", take_until(':', field), 1, kMaxSize);
    media_.push_back({start, end, allocate_tensor(model.signature(encoder_method_).input(0), shape)});
    read_tensor(std::string(field), media_.back().tensor);
  }
}

size_t Embedder::text_ahead(int64_t position, size_t count) const {
  if (next_ == media_.size()) {
    return count;
  }
  return std::min(count, static_cast<size_t>(std::max<int64_t>(media_[next_].start - position, 0)));
}

Value Embedder::embed(const Value& tokens) {
  return Value::of(copy_of_rows(output_of(embedding_method_, tokens), 0, tokens.tensor.count()));
}

Value Embedder::encode(int64_t position, size_t count) {
  const Media& media = media_.at(next_);
  if (!encoded_) {
    const int64_t start_ns = monotonic_ns();
    const Tensor output = output_of(encoder_method_, Value::of(media.tensor));
    encoder_ns_ += monotonic_ns() - start_ns;
    if (static_cast<int64_t>(output.count()) != (media.end - media.start) * rows_.shape[2]) {
      throw Failure("The encoder gave another number of rows than the prompt has places for");
    }
    encoded_ = allocate_tensor(output, output.shape);
    std::memcpy(encoded_->data, output.data, output.bytes());
  }
  count = std::min(count, static_cast<size_t>(media.end - position));
  const Tensor rows = copy_of_rows(*encoded_, static_cast<size_t>(position - media.start), count);
  if (position + static_cast<int64_t>(count) == media.end) {
    encoded_.reset();
    ++next_;
  }
  return Value::of(rows);
}

Tensor Embedder::output_of(size_t method, const Value& input) {
  const Values outputs = model_.execute(method, {input}, /*can_be_first=*/false);
  if (outputs.empty() || outputs[0].tensor.data == nullptr || outputs[0].tensor.type != rows_.type ||
      !std::is_sorted(outputs[0].tensor.dim_order.begin(), outputs[0].tensor.dim_order.end())) {
    throw Failure("A method did not give embeddings as the decoder takes them");
  }
  return outputs[0].tensor;
}

Tensor Embedder::copy_of_rows(const Tensor& source, size_t first, size_t count) const {
  const Tensor rows = allocate_tensor(rows_, {1, static_cast<int64_t>(count), rows_.shape[2]});
  const size_t offset = first * (rows.bytes() / count);
  if (offset + rows.bytes() > source.bytes()) {
    throw Failure("A method gave too few embeddings");
  }
  std::memcpy(rows.data, source.elements<char>() + offset, rows.bytes());
  return rows;
}

}  // namespace execubench
