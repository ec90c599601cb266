#include "tensors.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <new>

#include "failure.h"
#include "files.h"

namespace execubench {
namespace {

constexpr size_t kAlignment = 64;
// XNNPACK's kernels may read this far past the end of a tensor.
constexpr size_t kSpareBytes = 128;

bool is_row_major(const Tensor& tensor) {
  return std::is_sorted(tensor.dim_order.begin(), tensor.dim_order.end());
}

// Calls `visit` with the place in memory of each element, in row-major order.
template <typename Visit>
void for_each_element(const Tensor& tensor, Visit visit) {
  std::vector<size_t> strides(tensor.shape.size());
  size_t stride = tensor.element_bytes;
  for (auto axis = tensor.dim_order.rbegin(); axis != tensor.dim_order.rend(); ++axis) {
    strides.at(*axis) = stride;
    stride *= static_cast<size_t>(tensor.shape[*axis]);
  }
  const size_t count = tensor.count();
  for (size_t index = 0; index < count; ++index) {
    size_t offset = 0;
    for (size_t axis = strides.size(), rest = index; axis-- > 0;) {
      const auto size = static_cast<size_t>(tensor.shape[axis]);
      offset += rest % size * strides[axis];
      rest /= size;
    }
    visit(tensor.elements<char>() + offset);
  }
}

}  // namespace

Tensor allocate_tensor(const Layout& bounds, const Shape& shape) {
  if (!std::equal(shape.begin(), shape.end(), bounds.shape.begin(), bounds.shape.end(), std::less_equal<>())) {
    throw Failure("A tensor's shape is outside the method's bounds");
  }
  void* memory = nullptr;
  if (posix_memalign(&memory, kAlignment, bounds.bytes() + kSpareBytes) != 0) {
    throw std::bad_alloc();
  }
  Tensor tensor{bounds, memory, {memory, std::free}};
  tensor.shape = shape;
  return tensor;
}

void read_tensor(const std::string& path, const Tensor& tensor) {
  const InputFile file(path);
  std::string in_order(is_row_major(tensor) ? 0 : tensor.bytes(), '\0');
  const size_t count = file.read_into(is_row_major(tensor) ? tensor.data : in_order.data(), tensor.bytes());
  if (char more = 0; !file.is_open() || count != tensor.bytes() || file.read_into(&more, 1) != 0) {
    throw Failure("An input's file is missing, or has another size than its tensor");
  }
  if (!is_row_major(tensor)) {
    const char* next = in_order.data();
    for_each_element(tensor, [&](char* element) {
      std::memcpy(element, next, tensor.element_bytes);
      next += tensor.element_bytes;
    });
  }
}

std::string_view tensor_bytes(const Tensor& tensor, std::string& reordered) {
  if (tensor.data == nullptr && tensor.bytes() > 0) {
    throw Failure("An output has no data");
  }
  if (is_row_major(tensor)) {
    return {tensor.elements<char>(), tensor.bytes()};
  }
  reordered.clear();
  for_each_element(tensor, [&](const char* element) { reordered.append(element, tensor.element_bytes); });
  return reordered;
}

}  // namespace execubench
