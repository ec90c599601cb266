#include "decoder.h"

#include <executorch/extension/tensor/tensor.h>

#include <algorithm>
#include <numeric>

#include "failure.h"

namespace execubench {
namespace {

using executorch::aten::ScalarType;
using executorch::extension::TensorPtr;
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
TensorPtr integer_tensor(Tokens values, size_t rank, ScalarType type) {
  std::vector<int32_t> shape(rank, 1);
  if (rank > 0) {
    shape.back() = static_cast<int32_t>(values.size());
  } else if (values.size() != 1) {
    throw Failure("The method takes only one position");
  }
  if (type == ScalarType::Int) {
    return executorch::extension::make_tensor_ptr(std::move(shape), std::vector<int32_t>(values.begin(), values.end()));
  }
  return executorch::extension::make_tensor_ptr(std::move(shape), std::move(values));
}

template <typename T>
void convert_row(const executorch::aten::Tensor& tensor, size_t offset, std::vector<float>& row) {
  const T* first = tensor.const_data_ptr<T>() + offset;
  std::transform(first, first + row.size(), row.begin(), [](T value) { return static_cast<float>(value); });
}

}  // namespace

Decoder::Decoder(Model& model, const Request& request)
    : model_(model),
      convention_(request),
      position_(request.integer("position", 0, convention_.cache == Cache::kNone ? 0 : convention_.window - 1)) {
  const executorch::runtime::MethodMeta meta = model.meta(kDecodeMethod);
  const bool has_context = model.context().has_value();
  if (convention_.cache != Cache::kCaller && meta.num_inputs() != expected_inputs(convention_, has_context)) {
    throw Failure("The method does not take the inputs of this convention");
  }
  token_input_ = describe_input(kDecodeMethod, 0);
  if (convention_.cache != Cache::kNone) {
    position_input_ = describe_input(kDecodeMethod, convention_.cache == Cache::kCaller || has_context ? 2 : 1);
  }
  if (convention_.cache != Cache::kCaller && convention_.padded && convention_.chunk != token_input_.last_axis) {
    throw Failure("The request's `chunk` is not the method's");
  }
  const auto shape = unwrap(meta.output_tensor_meta(0), "describe the logits").sizes();
  if (shape.empty() || shape[shape.size() - 1] < 1) {
    throw Failure("The method's output is not logits");
  }
  vocabulary_ = shape[shape.size() - 1];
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
    return feed_own_cache(tokens, start);
  }
  return convention_.cache == Cache::kCaller ? feed_caller_cache(tokens, start) : feed_without_cache(tokens, start);
}

size_t Decoder::feed_own_cache(const Tokens& tokens, size_t start) {
  const size_t count = std::min(convention_.chunk, tokens.size() - start);
  const size_t length = convention_.padded ? convention_.chunk : count;
  const TensorPtr piece = token_tensor(tokens.data() + start, count, length);
  const TensorPtr positions = position_tensor(length);
  std::vector<EValue> inputs = {*piece, *positions};
  if (model_.context()) {
    inputs.insert(inputs.begin() + 1, *model_.context());
  }
  TensorPtr selected;
  if (convention_.selects_logits) {
    selected = integer_tensor({static_cast<int64_t>(count) - 1}, 1, ScalarType::Long);
    inputs.emplace_back(*selected);
  }
  model_.set_inputs(kDecodeMethod, inputs);
  keep_logits(model_.execute(kDecodeMethod).at(0), count);
  return count;
}

size_t Decoder::feed_caller_cache(const Tokens& tokens, size_t start) {
  const size_t left = tokens.size() - start;
  const auto held = static_cast<size_t>(position_);
  // The prefill method's cache is shorter, so the end of a long prompt goes through the other.
  const bool prefills = left > 1 && model_.method_count() > kPrefillMethod &&
                        held < CallerCache::capacity_of(model_.meta(kPrefillMethod));
  const size_t method = prefills ? kPrefillMethod : kDecodeMethod;
  const executorch::runtime::MethodMeta meta = model_.meta(method);
  const size_t length = describe_input(method, 0).last_axis;
  const size_t count = std::min({left, length, CallerCache::capacity_of(meta) - held});

  CallerCache& cache = model_.caller_cache();
  const TensorPtr piece = token_tensor(tokens.data() + start, count, length);
  const TensorPtr positions = position_tensor(length);
  model_.set_inputs(method, cache.inputs(meta, held, *piece, *positions));
  const std::vector<EValue> outputs = model_.execute(method);
  cache.store(outputs, held, count);
  keep_logits(outputs.at(0), count);
  return count;
}

size_t Decoder::feed_without_cache(const Tokens& tokens, size_t start) {
  text_.insert(text_.end(), tokens.begin() + static_cast<std::ptrdiff_t>(start), tokens.end());
  if (text_.size() > convention_.chunk) {
    throw Failure("The text is longer than the method takes");
  }
  const size_t length = convention_.padded ? convention_.chunk : text_.size();
  const TensorPtr text = token_tensor(text_.data(), text_.size(), length);
  model_.set_inputs(kDecodeMethod, {*text});
  keep_logits(model_.execute(kDecodeMethod).at(0), text_.size());
  return tokens.size() - start;
}

Decoder::IntegerInput Decoder::describe_input(size_t method, size_t index) {
  const auto info = unwrap(model_.meta(method).input_tensor_meta(index), "describe an input");
  if (info.scalar_type() != ScalarType::Long && info.scalar_type() != ScalarType::Int) {
    throw Failure("The method's tokens and position are not int32 or int64");
  }
  const size_t rank = info.sizes().size();
  const int32_t last_axis = rank > 0 ? info.sizes()[rank - 1] : 1;
  if (last_axis < 1) {
    throw Failure("The method's tokens or position are empty");
  }
  return {info.scalar_type(), rank, static_cast<size_t>(last_axis)};
}

TensorPtr Decoder::token_tensor(const int64_t* first, size_t count, size_t length) const {
  Tokens values(first, first + count);
  values.resize(length);
  return integer_tensor(std::move(values), token_input_.rank, token_input_.type);
}

TensorPtr Decoder::position_tensor(size_t length) const {
  Tokens values(convention_.position_for_each_token ? length : 1);
  std::iota(values.begin(), values.end(), position_);
  return integer_tensor(std::move(values), position_input_.rank, position_input_.type);
}

void Decoder::keep_logits(const EValue& output, size_t count) {
  const executorch::aten::Tensor& tensor = output.toTensor();
  if (tensor.numel() < vocabulary_ || tensor.const_data_ptr() == nullptr) {
    throw Failure("The method gave no row of logits");
  }
  // There is one row, or one for each token and any padding.
  const auto width = static_cast<size_t>(vocabulary_);
  const size_t rows = static_cast<size_t>(tensor.numel()) / width;
  const size_t offset = (std::min(rows, count) - 1) * width;
  if (tensor.scalar_type() == ScalarType::Float) {
    logits_ = {tensor.const_data_ptr<float>() + offset, width};
    return;
  }
  converted_.resize(width);
  switch (tensor.scalar_type()) {
    case ScalarType::Half:
      convert_row<executorch::aten::Half>(tensor, offset, converted_);
      break;
    case ScalarType::BFloat16:
      convert_row<executorch::aten::BFloat16>(tensor, offset, converted_);
      break;
    case ScalarType::Double:
      convert_row<double>(tensor, offset, converted_);
      break;
    case ScalarType::UInt16:
      convert_row<uint16_t>(tensor, offset, converted_);
      for (float& logit : converted_) {
        logit -= static_cast<float>(convention_.logit_zero_point);
        logit *= static_cast<float>(convention_.logit_scale);
      }
      break;
    default:
      throw Failure("The method's logits are neither floating point nor uint16");
  }
  logits_ = {converted_.data(), width};
}

}  // namespace execubench
