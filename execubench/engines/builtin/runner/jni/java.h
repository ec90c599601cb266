// The few Java objects that ExecuTorch's JNI layer touches, and the JNI functions that reach them. There is no VM.
//
// That layer is no public contract, so a function, a method or a field that is not played here ends the process by
// name.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "../library.h"

namespace execubench::java {

// The codes of org.pytorch.executorch.EValue.
enum TypeCode : int64_t { kNull = 0, kTensor = 1, kString = 2, kDouble = 3, kInt = 4, kBool = 5 };

// One shape serves for every kind of object. Each uses a few of the fields.
struct Object {
  ~Object();

  // A string's own, or the name of a class.
  std::string text;
  std::u16string utf16;
  // An EValue's type, or a tensor's.
  int64_t code = 0;
  // An EValue's scalar, and whether the library has asked for it.
  int64_t integer = 0;
  double real = 0;
  bool was_read = false;
  // A buffer's.
  void* address = nullptr;
  int64_t capacity = 0;
  // An array's.
  std::vector<int64_t> longs;
  std::vector<std::shared_ptr<Object>> items;
  // A tensor's.
  std::shared_ptr<Object> shape;
  // An EValue's tensor, a tensor's buffer, or a module's hybrid data.
  std::shared_ptr<Object> inner;
  // Of hybrid data: the C++ object that ends with it.
  int64_t native_pointer = 0;
};

using Pointer = std::shared_ptr<Object>;

// What the library knows as a jobject.
struct Reference {
  Pointer object;
  bool is_global;
};

Pointer new_object();
Pointer new_string(std::string text);

// Opens a library, and lets it register its native methods if it has any.
void load_library(const std::string& file, FatalHandler on_fatal);

// Returns a native method that was registered, by a name such as "Module.initHybrid". Throws if there is none.
void* native_method(const std::string& name);

// The calls within one are those of a Java thread. Their local references end with it.
class Frame {
 public:
  Frame() = default;
  Frame(const Frame&) = delete;
  Frame& operator=(const Frame&) = delete;
  ~Frame();

  Reference* local(Pointer object) const;

  template <typename Result, typename... Arguments>
  Result call(void* method, Arguments... arguments) const {
    return reinterpret_cast<Result (*)(void*, Arguments...)>(method)(environment(), arguments...);
  }

 private:
  static void* environment();
};

}  // namespace execubench::java
