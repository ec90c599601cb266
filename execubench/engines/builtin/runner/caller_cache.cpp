#include "caller_cache.h"

#include <algorithm>
#include <cstring>

#include "failure.h"
#include "tensors.h"

namespace execubench {
namespace {

using executorch::aten::ScalarType;
using executorch::runtime::EValue;
using executorch::runtime::MethodMeta;
using executorch::runtime::TensorInfo;

constexpr size_t kMaskInput = 1;
constexpr size_t kFirstCacheInput = 3;
// The lowest float16. It is added to a score, and leaves nothing of it after the softmax.
constexpr float kBlocked = -65504;
constexpr char kMisfit[] = "The method does not take a mask and a cache as Qualcomm's static LLMs do";

TensorInfo input_info(const MethodMeta& method, size_t index) {
  return unwrap(method.input_tensor_meta(index), "describe an input");
}

executorch::extension::TensorPtr allocate_input(const TensorInfo& info) {
  return allocate_tensor(info, {info.sizes().begin(), info.sizes().end()});
}

// Counts axes from the last, which is 1.
size_t axis_size(const TensorInfo& info, size_t from_end) {
  if (info.sizes().size() < from_end || info.sizes()[info.sizes().size() - from_end] < 1) {
    throw Failure(kMisfit);
  }
  return static_cast<size_t>(info.sizes()[info.sizes().size() - from_end]);
}

// A token sees those that are held, and the chunk up to itself.
template <typename T>
void write_mask(const executorch::aten::Tensor& mask, size_t held, size_t capacity, size_t chunk, T open, T blocked) {
  T* row = mask.mutable_data_ptr<T>();
  std::fill_n(row, mask.numel(), blocked);
  for (size_t index = 0; index < chunk; ++index, row += capacity + chunk) {
    std::fill_n(row, held, open);
    std::fill_n(row + capacity, index + 1, open);
  }
}

}  // namespace

CallerCache::CallerCache(const MethodMeta& decode) : capacity_(capacity_of(decode)) {
  const size_t count = decode.num_inputs() - std::min(decode.num_inputs(), kFirstCacheInput);
  for (size_t index = 0; index < count; ++index) {
    const TensorInfo info = input_info(decode, kFirstCacheInput + index);
    const bool holds_keys = index < count / 2;
    const auto memory = allocate_input(info);
    std::memset(memory->mutable_data_ptr(), 0, memory->nbytes());
    const size_t slot_bytes = static_cast<size_t>(memory->element_size()) * (holds_keys ? 1 : axis_size(info, 1));
    buffers_.push_back({memory, info.nbytes() / slot_bytes / capacity_, slot_bytes, nullptr});
  }
}

size_t CallerCache::capacity_of(const MethodMeta& method) {
  const TensorInfo mask = input_info(method, kMaskInput);
  if (axis_size(mask, 1) <= axis_size(mask, 2)) {
    throw Failure(kMisfit);
  }
  return axis_size(mask, 1) - axis_size(mask, 2);
}

std::vector<EValue> CallerCache::inputs(const MethodMeta& method, size_t held, const executorch::aten::Tensor& tokens,
                                        const executorch::aten::Tensor& positions) {
  if (held >= capacity_of(method)) {
    throw Failure("The cache is full");
  }
  if (!mask_ || capacity_of(method) != capacity_) {
    lay_out(method, held);
  }
  fill_mask(held);
  std::vector<EValue> values = {tokens, *mask_, positions};
  for (const Buffer& buffer : buffers_) {
    values.emplace_back(*buffer.view);
  }
  return values;
}

void CallerCache::store(const std::vector<EValue>& outputs, size_t held, size_t count) {
  if (outputs.size() != buffers_.size() + 1 || count > chunk_ || held + count > capacity_) {
    throw Failure(kMisfit);
  }
  for (size_t index = 0; index < buffers_.size(); ++index) {
    const Buffer& buffer = buffers_[index];
    const EValue& update = outputs[index + 1];
    if (!update.isTensor() || update.toTensor().nbytes() != buffer.rows * chunk_ * buffer.slot_bytes) {
      throw Failure(kMisfit);
    }
    const auto* source = static_cast<const char*>(update.toTensor().const_data_ptr());
    auto* target = static_cast<char*>(buffer.memory->mutable_data_ptr());
    for (size_t row = 0; row < buffer.rows; ++row) {
      std::memcpy(target + (row * capacity_ + held) * buffer.slot_bytes, source + row * chunk_ * buffer.slot_bytes,
                  count * buffer.slot_bytes);
    }
  }
}

void CallerCache::lay_out(const MethodMeta& method, size_t held) {
  const size_t capacity = capacity_of(method);
  for (size_t index = 0; index < buffers_.size(); ++index) {
    const Buffer& buffer = buffers_[index];
    const size_t bytes = input_info(method, kFirstCacheInput + index).nbytes();
    if (bytes != buffer.rows * capacity * buffer.slot_bytes || bytes > buffer.memory->nbytes()) {
      throw Failure(kMisfit);
    }
  }

  const size_t kept = std::min(held, capacity_);
  for (size_t index = 0; index < buffers_.size(); ++index) {
    Buffer& buffer = buffers_[index];
    auto* data = static_cast<char*>(buffer.memory->mutable_data_ptr());
    // Rows that grow move from the last one on, so that none is written over before it has moved.
    for (size_t step = 0; step < buffer.rows; ++step) {
      const size_t row = capacity > capacity_ ? buffer.rows - 1 - step : step;
      std::memmove(data + row * capacity * buffer.slot_bytes, data + row * capacity_ * buffer.slot_bytes,
                   kept * buffer.slot_bytes);
    }
    const TensorInfo info = input_info(method, kFirstCacheInput + index);
    buffer.view = executorch::extension::make_tensor_ptr(std::vector<int32_t>(info.sizes().begin(), info.sizes().end()),
                                                         data, info.scalar_type());
  }
  capacity_ = capacity;
  chunk_ = axis_size(input_info(method, kMaskInput), 2);
  mask_ = allocate_input(input_info(method, kMaskInput));
}

void CallerCache::fill_mask(size_t held) {
  using executorch::aten::BFloat16;
  using executorch::aten::Half;
  if (static_cast<size_t>(mask_->numel()) < chunk_ * (capacity_ + chunk_)) {
    throw Failure(kMisfit);
  }
  switch (mask_->scalar_type()) {
    case ScalarType::Float:
      return write_mask<float>(*mask_, held, capacity_, chunk_, 0, kBlocked);
    case ScalarType::Half:
      return write_mask<Half>(*mask_, held, capacity_, chunk_, Half(0.0f), Half(kBlocked));
    case ScalarType::BFloat16:
      return write_mask<BFloat16>(*mask_, held, capacity_, chunk_, BFloat16(0.0f), BFloat16(kBlocked));
    case ScalarType::UInt16:
      return write_mask<uint16_t>(*mask_, held, capacity_, chunk_, UINT16_MAX, 0);
    case ScalarType::Byte:
      return write_mask<uint8_t>(*mask_, held, capacity_, chunk_, UINT8_MAX, 0);
    default:
      throw Failure(kMisfit);
  }
}

}  // namespace execubench
