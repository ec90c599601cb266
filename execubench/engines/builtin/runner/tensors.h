// Tensors as bytes. Outside the runner they are always in row-major order, whatever order the method keeps them in.
#pragma once

#include <executorch/extension/tensor/tensor.h>
#include <executorch/runtime/executor/method_meta.h>

#include <string>
#include <string_view>
#include <vector>

namespace execubench {

// Allocates a tensor with the type and memory order that `info` gives. Throws if the shape is outside its bounds.
executorch::extension::TensorPtr allocate_tensor(const executorch::runtime::TensorInfo& info,
                                                 const std::vector<int64_t>& shape);

// Fills a tensor from a file of exactly its size.
void read_tensor(const std::string& path, const executorch::aten::Tensor& tensor);

// Returns a tensor's bytes. They are copied into `reordered` only if they lie in another order.
std::string_view tensor_bytes(const executorch::aten::Tensor& tensor, std::string& reordered);

}  // namespace execubench
