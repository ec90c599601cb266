// Tensors as bytes. Outside the runner they are always in row-major order, whatever order the method keeps them in.
#pragma once

#include <string>
#include <string_view>

#include "values.h"

namespace execubench {

// Allocates a tensor with the type and memory order of `bounds`. Throws if the shape is outside them.
Tensor allocate_tensor(const Layout& bounds, const Shape& shape);

// Fills a tensor from a file of exactly its size.
void read_tensor(const std::string& path, const Tensor& tensor);

// Returns a tensor's bytes. They are copied into `reordered` only if they lie in another order.
std::string_view tensor_bytes(const Tensor& tensor, std::string& reordered);

}  // namespace execubench
