#include "decoder.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "failure.h"
#include "tensors.h"

namespace execubench {
namespace {

using Cache = Convention::Cache;

constexpr size_t kDecodeMethod = 0;
constexpr size_t kPrefillMethod = 1;

size_t expected_inputs(const Convention& convention, bool has_context) {
  if (convention.cache == Cache::kNone) {
    return 1;
  }
  const size_t count = convention.selects_logits ? 3 : 2;
  return has_context ? count + 1 : count;
}

// The values lie along the last axis.
Value integer_tensor(const Tokens& values, size_t rank, Type type) {
  Layout layout{type, type == Type::kInt32 ? sizeof(int32_t) : sizeof(int64_t), Shape(rank, 1), {}};
  if (rank > 0) {
    layout.shape.back() = static_cast<int64_t>(values.size());
  } else if (values.size() != 1) {
    throw Failure("The method takes only one position");
  }
  const Tensor tensor = allocate_tensor(layout, layout.shape);
  if (type == Type::kInt32) {
    const auto narrowed = [](int64_t value) { return static_cast<int32_t>(value); };
    std::transform(values.begin(), values.end(), tensor.elements<int32_t>(), narrowed);
  } else {
    std::copy(values.begin(), values.end(), tensor.elements<int64_t>());
  }
  return Value::of(tensor);
}

float float_with_bits(uint32_t bits) {
  float value = 0;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

float from_bfloat16(uint16_t bits) {
  return float_with_bits(uint32_t{bits} << 16);
}

// The multiplication moves the exponent's bias, and is exact for subnormal values too.
float from_float16(uint16_t bits) {
  const uint32_t magnitude = (bits & 0x7fffu) << 13;
  const bool is_finite = (bits & 0x7c00u) != 0x7c00u;
  const float value = is_finite ? float_with_bits(magnitude) * 0x1p112f : float_with_bits(magnitude | 0x7f800000u);
  return (bits & 0x8000u) != 0 ? -value : value;
}

template <typename T, typename Convert>
void convert_row(const Tensor& tensor, size_t offset, std::vector<float>& row, Convert convert) {
  const T* first = tensor.elements<T>() + offset;
  std::transform(first, first + row.size(), row.begin(), convert);
}

}  // namespace

Decoder::Decoder(Model& model, const Request& request)
    : model_(model),
      convention_(request),
      position_(request.integer("position", 0, convention_.cache == Cache::kNone ? 0 : convention_.window - 1)) {
  const Signature& signature = model.signature(kDecodeMethod);
  const bool has_context = model.context().has_value();
  if (convention_.cache != Cache::kCaller && signature.inputs.size() != expected_inputs(convention_, has_context)) {
    throw Failure("The method does not take the inputs of this convention");
  }
  if (convention_.has_prefill && model.method_count() <= kPrefillMethod) {
    throw Failure("No method for prefill is loaded");
  }
  if (!request.list("embedding_method").empty()) {
    position_first_ = signature.input(0).type == Type::kInt64 || signature.input(0).type == Type::kInt32;
    embedder_.emplace(model, request, position_, signature.input(position_first_ ? 1 : 0));
  }
  const size_t prompt_method = convention_.has_prefill ? kPrefillMethod : kDecodeMethod;
  token_input_ = describe_input(embedder_ ? embedder_->embedding_method() : prompt_method, 0);
  if (position_first_) {
    position_input_ = describe_input(kDecodeMethod, 0);
  } else if (convention_.cache != Cache::kNone) {
    position_input_ = describe_input(kDecodeMethod, convention_.cache == Cache::kCaller || has_context ? 2 : 1);
  }
  if (convention_.cache != Cache::kCaller && convention_.padded && convention_.chunk != token_input_.last_axis) {
    throw Failure("The request's `chunk` is not the method's");
  }
  const Shape& shape = signature.output(0).shape;
  if (shape.empty() || shape.back() < 1) {
    throw Failure("The method's output is not logits");
  }
  vocabulary_ = shape.back();
}

Tokens Decoder::read_tokens(const Request& request) const {
  // Kernels abort the process on either mistake.
  Tokens tokens = request.integers("tokens", 0, vocabulary_ - 1);
  if (tokens.empty() || static_cast<int64_t>(tokens.size()) > room()) {
    throw Failure("The request's `tokens` is empty, or does not fit the window");
  }
  return tokens;
}

bool Decoder::feed(const Tokens& tokens, const Connection& connection) {
  for (size_t done = 0; done < tokens.size();) {
    if (connection.cancelled()) {
      return false;
    }
    const size_t count = feed_chunk(tokens, done);
    done += count;
    position_ += static_cast<int64_t>(count);
  }
  return true;
}

size_t Decoder::feed_chunk(const Tokens& tokens, size_t start) {
  if (convention_.cache == Cache::kOwn) {
    return embedder_ ? feed_embeddings(tokens, start) : feed_own_cache(tokens, start);
  }
  return convention_.cache == Cache::kCaller ? feed_caller_cache(tokens, start) : feed_without_cache(tokens, start);
}

size_t Decoder::feed_own_cache(const Tokens& tokens, size_t start) {
  const size_t count = std::min(convention_.chunk, tokens.size() - start);
  const size_t length = convention_.padded ? convention_.chunk : count;
  Values inputs = {token_tensor(tokens.data() + start, count, length), position_tensor(length)};
  if (model_.context()) {
    inputs.insert(inputs.begin() + 1, *model_.context());
  }
  if (convention_.selects_logits) {
    inputs.push_back(integer_tensor({static_cast<int64_t>(count) - 1}, 1, Type::kInt64));
  }
  keep_logits(model_.execute(convention_.has_prefill && count > 1 ? kPrefillMethod : kDecodeMethod, inputs), count);
  return count;
}

// As in ExecuTorch's multimodal runner, a call takes text, or a picture or a clip, and never both.
size_t Decoder::feed_embeddings(const Tokens& tokens, size_t start) {
  const size_t most = std::min(convention_.chunk, tokens.size() - start);
  const size_t text = std::min(embedder_->text_ahead(position_, most), token_input_.last_axis);
  const Value rows =
      text > 0 ? embedder_->embed(token_tensor(tokens.data() + start, text, text)) : embedder_->encode(position_, most);
  const auto count = static_cast<size_t>(rows.tensor.shape[1]);
  const Value positions = position_tensor(count);
  keep_logits(model_.execute(kDecodeMethod, position_first_ ? Values{positions, rows} : Values{rows, positions}),
              count);
  return count;
}

size_t Decoder::feed_caller_cache(const Tokens& tokens, size_t start) {
  const size_t left = tokens.size() - start;
  const auto held = static_cast<size_t>(position_);
  // The prefill method's cache is shorter, so the end of a long prompt goes through the other.
  const bool prefills = left > 1 && model_.method_count() > kPrefillMethod &&
                        held < CallerCache::capacity_of(model_.signature(kPrefillMethod));
  const size_t method = prefills ? kPrefillMethod : kDecodeMethod;
  const Signature& signature = model_.signature(method);
  const size_t length = describe_input(method, 0).last_axis;
  const size_t count = std::min({left, length, CallerCache::capacity_of(signature) - held});

  CallerCache& cache = model_.caller_cache();
  const Value piece = token_tensor(tokens.data() + start, count, length);
  const Values inputs = cache.inputs(signature, held, piece, position_tensor(length));
  const Values outputs = model_.execute(method, inputs);
  cache.store(outputs, held, count);
  keep_logits(outputs, count);
  return count;
}

size_t Decoder::feed_without_cache(const Tokens& tokens, size_t start) {
  text_.insert(text_.end(), tokens.begin() + static_cast<std::ptrdiff_t>(start), tokens.end());
  if (text_.size() > convention_.chunk) {
    throw Failure("The text is longer than the method takes");
  }
  const size_t length = convention_.padded ? convention_.chunk : text_.size();
  keep_logits(model_.execute(kDecodeMethod, {token_tensor(text_.data(), text_.size(), length)}), text_.size());
  return tokens.size() - start;
}

Decoder::IntegerInput Decoder::describe_input(size_t method, size_t index) {
  const Layout& layout = model_.signature(method).input(index);
  if (layout.type != Type::kInt64 && layout.type != Type::kInt32) {
    throw Failure("The method's tokens and position are not int32 or int64");
  }
  const int64_t last_axis = layout.shape.empty() ? 1 : layout.shape.back();
  if (last_axis < 1) {
    throw Failure("The method's tokens or position are empty");
  }
  return {layout.type, layout.shape.size(), static_cast<size_t>(last_axis)};
}

Value Decoder::token_tensor(const int64_t* first, size_t count, size_t length) const {
  Tokens values(first, first + count);
  values.resize(length);
  return integer_tensor(values, token_input_.rank, token_input_.type);
}

Value Decoder::position_tensor(size_t length) const {
  Tokens values(convention_.position_for_each_token ? length : 1);
  std::iota(values.begin(), values.end(), position_);
  return integer_tensor(values, position_input_.rank, position_input_.type);
}

void Decoder::keep_logits(const Values& outputs, size_t count) {
  const auto width = static_cast<size_t>(vocabulary_);
  if (outputs.empty() || outputs[0].tensor.data == nullptr || outputs[0].tensor.count() < width) {
    throw Failure("The method gave no row of logits");
  }
  const Tensor& tensor = outputs[0].tensor;
  // There is one row, or one for each token and any padding.
  const size_t offset = (std::min(tensor.count() / width, count) - 1) * width;
  if (tensor.type == Type::kFloat32) {
    logits_ = {tensor.elements<float>() + offset, width};
    return;
  }
  converted_.resize(width);
  switch (tensor.type) {
    case Type::kFloat16:
      convert_row<uint16_t>(tensor, offset, converted_, from_float16);
      break;
    case Type::kBfloat16:
      convert_row<uint16_t>(tensor, offset, converted_, from_bfloat16);
      break;
    case Type::kFloat64:
      convert_row<double>(tensor, offset, converted_, [](double value) { return static_cast<float>(value); });
      break;
    case Type::kUint16:
      convert_row<uint16_t>(tensor, offset, converted_, [this](uint16_t value) {
        const float centred = static_cast<float>(value) - static_cast<float>(convention_.logit_zero_point);
        return centred * static_cast<float>(convention_.logit_scale);
      });
      break;
    default:
      throw Failure("The method's logits are neither floating point nor uint16");
  }
  logits_ = {converted_.data(), width};
}

}  // namespace execubench
