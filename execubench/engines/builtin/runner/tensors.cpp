#include "tensors.h"

#include <algorithm>
#include <cstring>
#include <fstream>
#include <memory>
#include <new>

#include "failure.h"

namespace execubench {
namespace {

using executorch::aten::Tensor;

constexpr std::align_val_t kAlignment{64};
// XNNPACK's kernels may read this far past the end of a tensor.
constexpr size_t kSpareBytes = 128;

bool is_row_major(const Tensor& tensor) {
  return std::is_sorted(tensor.dim_order().begin(), tensor.dim_order().end());
}

// Where the element with this row-major index lies in the tensor's memory, in bytes.
size_t byte_offset(const Tensor& tensor, size_t index) {
  size_t offset = 0;
  for (size_t axis = tensor.sizes().size(); axis-- > 0;) {
    const auto size = static_cast<size_t>(tensor.sizes()[axis]);
    offset += index % size * static_cast<size_t>(tensor.strides()[axis]);
    index /= size;
  }
  return offset * static_cast<size_t>(tensor.element_size());
}

}  // namespace

executorch::extension::TensorPtr allocate_tensor(const executorch::runtime::TensorInfo& info,
                                                 const std::vector<int64_t>& shape) {
  const auto bounds = info.sizes();
  if (!std::equal(shape.begin(), shape.end(), bounds.begin(), bounds.end(), std::less_equal<int64_t>())) {
    throw Failure("A tensor's shape is outside the method's bounds");
  }
  const size_t capacity = info.nbytes() + kSpareBytes;
  const std::shared_ptr<void> memory(operator new(capacity, kAlignment),
                                     [](void* data) { operator delete(data, kAlignment); });
  const auto tensor = executorch::extension::make_tensor_ptr(
      std::vector<int32_t>(shape.begin(), shape.end()), memory.get(),
      std::vector<uint8_t>(info.dim_order().begin(), info.dim_order().end()), {}, info.scalar_type());
  // The returned pointer keeps both the tensor and its memory alive.
  return {tensor.get(), [tensor, memory](Tensor*) {}};
}

void read_tensor(const std::string& path, const Tensor& tensor) {
  std::ifstream file(path, std::ios::binary);
  char* memory = static_cast<char*>(tensor.mutable_data_ptr());
  if (is_row_major(tensor)) {
    file.read(memory, static_cast<std::streamsize>(tensor.nbytes()));
  } else {
    for (size_t index = 0; index < static_cast<size_t>(tensor.numel()); ++index) {
      file.read(memory + byte_offset(tensor, index), tensor.element_size());
    }
  }
  if (!file || file.peek() != std::ifstream::traits_type::eof()) {
    throw Failure("An input's file is missing, or has another size than its tensor");
  }
}

std::string_view tensor_bytes(const Tensor& tensor, std::string& reordered) {
  const char* memory = static_cast<const char*>(tensor.const_data_ptr());
  if (memory == nullptr && tensor.nbytes() > 0) {
    throw Failure("An output has no data");
  }
  if (is_row_major(tensor)) {
    return {memory, tensor.nbytes()};
  }
  reordered.clear();
  for (size_t index = 0; index < static_cast<size_t>(tensor.numel()); ++index) {
    reordered.append(memory + byte_offset(tensor, index), static_cast<size_t>(tensor.element_size()));
  }
  return reordered;
}

}  // namespace execubench
