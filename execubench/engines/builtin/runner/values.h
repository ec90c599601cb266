// What a method takes and gives, in terms that depend on neither form of the library.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "failure.h"

namespace execubench {

// ExecuTorch's codes. Only those that the runner computes with are named, and any other passes through.
enum class Type : int8_t {
  kUint8 = 0,
  kInt32 = 3,
  kInt64 = 4,
  kFloat16 = 5,
  kFloat32 = 6,
  kFloat64 = 7,
  kBfloat16 = 15,
  kUint16 = 27,
};

using Shape = std::vector<int64_t>;

struct Layout {
  Type type = Type::kFloat32;
  size_t element_bytes = 0;
  // In a signature, the upper bounds.
  Shape shape;
  // The axes as they lie in memory, the outermost first.
  std::vector<uint8_t> dim_order;

  size_t count() const {
    return static_cast<size_t>(std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>()));
  }
  size_t bytes() const { return count() * element_bytes; }
};

struct Tensor : Layout {
  void* data = nullptr;
  // Empty where the memory is the method's.
  std::shared_ptr<void> owner;

  template <typename T>
  T* elements() const {
    return static_cast<T*>(data);
  }
};

enum class Kind { kNone, kTensor, kInt, kBool, kFloat, kOther };

struct Value {
  Kind kind = Kind::kNone;
  Tensor tensor;
  // Of a boolean too.
  int64_t integer = 0;
  double real = 0;

  static Value of(Tensor given) { return {Kind::kTensor, std::move(given), 0, 0}; }
  static Value whole(Kind kind, int64_t given) { return {kind, {}, given, 0}; }
  static Value of(double given) { return {Kind::kFloat, {}, 0, given}; }
};

using Values = std::vector<Value>;

struct Slot {
  Kind kind;
  Layout layout;
};

struct Signature {
  std::vector<Slot> inputs;
  std::vector<Slot> outputs;

  // These throw unless there is a tensor at that place.
  const Layout& input(size_t index) const { return tensor_at(inputs, index, "Input "); }
  const Layout& output(size_t index) const { return tensor_at(outputs, index, "Output "); }

 private:
  static const Layout& tensor_at(const std::vector<Slot>& slots, size_t index, const char* side) {
    if (index >= slots.size() || slots[index].kind != Kind::kTensor) {
      throw Failure(side + std::to_string(index) + " of the method is missing, or is no tensor");
    }
    return slots[index].layout;
  }
};

}  // namespace execubench
