#include "caller_cache.h"

#include <algorithm>
#include <cstring>

#include "failure.h"
#include "tensors.h"

namespace execubench {
namespace {

constexpr size_t kMaskInput = 1;
constexpr size_t kFirstCacheInput = 3;
// The lowest float16. It is added to a score, and leaves nothing of it after the softmax.
constexpr float kBlocked = -65504;
constexpr uint16_t kBlockedFloat16 = 0xfbff;
constexpr uint16_t kBlockedBfloat16 = 0xc780;
constexpr char kMisfit[] = "The method does not take a mask and a cache as Qualcomm's static LLMs do";

Tensor allocate_input(const Layout& layout) {
  return allocate_tensor(layout, layout.shape);
}

// Counts axes from the last, which is 1.
size_t axis_size(const Layout& info, size_t from_end) {
  if (info.shape.size() < from_end || info.shape[info.shape.size() - from_end] < 1) {
    throw Failure(kMisfit);
  }
  return static_cast<size_t>(info.shape[info.shape.size() - from_end]);
}

// A token sees those that are held, and the chunk up to itself.
template <typename T>
void write_mask(const Tensor& mask, size_t held, size_t capacity, size_t chunk, T open, T blocked) {
  T* row = mask.elements<T>();
  std::fill_n(row, mask.count(), blocked);
  for (size_t index = 0; index < chunk; ++index, row += capacity + chunk) {
    std::fill_n(row, held, open);
    std::fill_n(row + capacity, index + 1, open);
  }
}

}  // namespace

CallerCache::CallerCache(const Signature& decode) : capacity_(capacity_of(decode)) {
  const size_t count = decode.inputs.size() - std::min(decode.inputs.size(), kFirstCacheInput);
  for (size_t index = 0; index < count; ++index) {
    const Layout& info = decode.input(kFirstCacheInput + index);
    const bool holds_keys = index < count / 2;
    const auto memory = allocate_input(info);
    std::memset(memory.data, 0, memory.bytes());
    const size_t slot_bytes = memory.element_bytes * (holds_keys ? 1 : axis_size(info, 1));
    buffers_.push_back({memory, info.bytes() / slot_bytes / capacity_, slot_bytes, {}});
  }
}

size_t CallerCache::capacity_of(const Signature& method) {
  const Layout& mask = method.input(kMaskInput);
  if (axis_size(mask, 1) <= axis_size(mask, 2)) {
    throw Failure(kMisfit);
  }
  return axis_size(mask, 1) - axis_size(mask, 2);
}

Values CallerCache::inputs(const Signature& method, size_t held, const Value& tokens, const Value& positions) {
  if (held >= capacity_of(method)) {
    throw Failure("The cache is full");
  }
  if (mask_.data == nullptr || capacity_of(method) != capacity_) {
    lay_out(method, held);
  }
  fill_mask(held);
  Values values = {tokens, Value::of(mask_), positions};
  for (const Buffer& buffer : buffers_) {
    values.push_back(Value::of(buffer.view));
  }
  return values;
}

void CallerCache::store(const Values& outputs, size_t held, size_t count) {
  if (outputs.size() != buffers_.size() + 1 || count > chunk_ || held + count > capacity_) {
    throw Failure(kMisfit);
  }
  for (size_t index = 0; index < buffers_.size(); ++index) {
    const Buffer& buffer = buffers_[index];
    const Value& update = outputs[index + 1];
    if (update.kind != Kind::kTensor || update.tensor.bytes() != buffer.rows * chunk_ * buffer.slot_bytes) {
      throw Failure(kMisfit);
    }
    const auto* source = static_cast<const char*>(update.tensor.data);
    auto* target = static_cast<char*>(buffer.memory.data);
    for (size_t row = 0; row < buffer.rows; ++row) {
      std::memcpy(target + (row * capacity_ + held) * buffer.slot_bytes, source + row * chunk_ * buffer.slot_bytes,
                  count * buffer.slot_bytes);
    }
  }
}

void CallerCache::lay_out(const Signature& method, size_t held) {
  const size_t capacity = capacity_of(method);
  for (size_t index = 0; index < buffers_.size(); ++index) {
    const Buffer& buffer = buffers_[index];
    const size_t bytes = method.input(kFirstCacheInput + index).bytes();
    if (bytes != buffer.rows * capacity * buffer.slot_bytes || bytes > buffer.memory.bytes()) {
      throw Failure(kMisfit);
    }
  }

  const size_t kept = std::min(held, capacity_);
  for (size_t index = 0; index < buffers_.size(); ++index) {
    Buffer& buffer = buffers_[index];
    auto* data = static_cast<char*>(buffer.memory.data);
    // Rows that grow move from the last one on, so that none is written over before it has moved.
    for (size_t step = 0; step < buffer.rows; ++step) {
      const size_t row = capacity > capacity_ ? buffer.rows - 1 - step : step;
      std::memmove(data + row * capacity * buffer.slot_bytes, data + row * capacity_ * buffer.slot_bytes,
                   kept * buffer.slot_bytes);
    }
    buffer.view = Tensor{method.input(kFirstCacheInput + index), data, nullptr};
  }
  capacity_ = capacity;
  chunk_ = axis_size(method.input(kMaskInput), 2);
  mask_ = allocate_input(method.input(kMaskInput));
}

void CallerCache::fill_mask(size_t held) {
  if (mask_.count() < chunk_ * (capacity_ + chunk_)) {
    throw Failure(kMisfit);
  }
  switch (mask_.type) {
    case Type::kFloat32:
      return write_mask<float>(mask_, held, capacity_, chunk_, 0, kBlocked);
    case Type::kFloat16:
      return write_mask<uint16_t>(mask_, held, capacity_, chunk_, 0, kBlockedFloat16);
    case Type::kBfloat16:
      return write_mask<uint16_t>(mask_, held, capacity_, chunk_, 0, kBlockedBfloat16);
    case Type::kUint16:
      return write_mask<uint16_t>(mask_, held, capacity_, chunk_, UINT16_MAX, 0);
    case Type::kUint8:
      return write_mask<uint8_t>(mask_, held, capacity_, chunk_, UINT8_MAX, 0);
    default:
      throw Failure(kMisfit);
  }
}

}  // namespace execubench
