#include "java.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdarg>
#include <cstdlib>
#include <deque>
#include <map>
#include <string_view>
#include <utility>

namespace execubench::java {
namespace {

constexpr int kJniVersion = 0x10006;
constexpr int kLocalReference = 1;
constexpr int kGlobalReference = 2;
constexpr size_t kJniFunctions = 236;
constexpr size_t kVmFunctions = 8;

// A jmethodID or a jfieldID. The library keeps these for good.
struct Member {
  std::string name;
  std::string signature;
};

struct NativeMethod {
  const char* name;
  const char* signature;
  void* function;
};

FatalHandler fatal_handler = nullptr;
std::deque<Reference> locals;
std::deque<Member> members;
std::map<std::string, void*> natives;
std::array<void*, kJniFunctions> jni_table;
std::array<void*, kVmFunctions> vm_table;
void** jni_environment = jni_table.data();
void** virtual_machine = vm_table.data();

// No exception may leave a JNI function. The library and fbjni each have a C++ runtime of their own, and one that
// crosses between them crashes.
[[noreturn]] void stop(const std::string& message, int64_t code = 0) {
  fatal_handler(Failure(message, code));
  std::abort();
}

[[noreturn]] void stop_at_unknown(const std::string& what) {
  stop("The library uses " + what + ", which the runner does not know. Its JNI layer may be newer");
}

template <size_t index>
void unknown_function() {
  stop_at_unknown("the JNI function " + std::to_string(index));
}

Reference* to_local(Pointer object) {
  return object ? &locals.emplace_back(Reference{std::move(object), false}) : nullptr;
}

Pointer object_of(const Reference* reference) {
  return reference != nullptr ? reference->object : nullptr;
}

Pointer next_object(va_list arguments) {
  return object_of(va_arg(arguments, Reference*));
}

std::u16string to_utf16(std::string_view text) {
  std::u16string units;
  for (size_t start = 0; start < text.size();) {
    const auto lead = static_cast<uint8_t>(text[start]);
    const size_t length = lead < 0x80 ? 1 : lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    uint32_t point = length == 1 ? lead : lead & (0x7fu >> length);
    for (const char byte : text.substr(start + 1, length - 1)) {
      point = point << 6 | (static_cast<uint8_t>(byte) & 0x3fu);
    }
    if (point > 0xffff) {
      units += static_cast<char16_t>(0xd7c0 + (point >> 10));
      point = 0xdc00 + (point & 0x3ff);
    }
    units += static_cast<char16_t>(point);
    start += length;
  }
  return units;
}

// References

Reference* new_global(void*, Reference* other) {
  return other != nullptr ? new Reference{other->object, true} : nullptr;
}

void delete_global(void*, Reference* reference) {
  delete reference;
}

Reference* new_local(void*, Reference* other) {
  return to_local(object_of(other));
}

int reference_type(void*, Reference* reference) {
  return reference == nullptr ? 0 : reference->is_global ? kGlobalReference : kLocalReference;
}

bool is_same(void*, Reference* first, Reference* second) {
  return object_of(first) == object_of(second);
}

template <int64_t value>
int64_t always() {
  return value;
}

// Classes and their members

Reference* named(void*, const char* text) {
  return to_local(new_string(text));
}

Reference* class_of(void*, Reference*) {
  return to_local(new_object());
}

Member* find_member(void*, Reference*, const char* name, const char* signature) {
  const auto is_this = [&](const Member& each) { return each.name == name && each.signature == signature; };
  const auto found = std::find_if(members.begin(), members.end(), is_this);
  return found != members.end() ? &*found : &members.emplace_back(Member{name, signature});
}

int register_natives(void*, Reference* owner, const NativeMethod* methods, int count) {
  const std::string& path = owner->object->text;
  for (const NativeMethod* each = methods; each != methods + count; ++each) {
    natives[path.substr(path.rfind('/') + 1) + "." + each->name] = each->function;
  }
  return 0;
}

// An exception is reported as it is made, before the library throws it.
Reference* construct(void*, Reference* type, Member* constructor, va_list arguments) {
  const std::string& name = type->object->text;
  if (name.find("Exception") == name.npos && name.find("Error") == name.npos) {
    return to_local(new_object());
  }
  const bool has_message = constructor->signature.rfind("(Ljava/lang/String;", 0) == 0;
  stop("The library failed: " + (has_message ? next_object(arguments)->text : name));
}

void throw_new(void*, Reference*, const char* message) {
  stop(std::string("The library failed: ") + message);
}

Reference* object_field(void*, Reference* owner, Member* field) {
  if (field->name == "mDestructor") {
    return to_local(owner->object);
  }
  if (field->name == "mHybridData") {
    return to_local(owner->object->inner);
  }
  if (field->name == "shape") {
    return to_local(owner->object->shape);
  }
  stop_at_unknown("the field " + field->name);
}

int64_t number_field(void*, Reference* owner, Member* field) {
  if (field->name == "mTypeCode") {
    return owner->object->code;
  }
  if (field->name == "mNativePointer") {
    return owner->object->native_pointer;
  }
  stop_at_unknown("the field " + field->name);
}

void set_long_field(void*, Reference* owner, Member* field, int64_t value) {
  if (field->name != "mNativePointer") {
    stop_at_unknown("the field " + field->name);
  }
  owner->object->native_pointer = value;
}

int64_t call_for_integer(void*, Reference* owner, Member* method) {
  if (method->name == "dtypeJniCode") {
    return owner->object->code;
  }
  if (method->name == "toInt" || method->name == "toBool") {
    owner->object->was_read = true;
    return owner->object->integer;
  }
  stop_at_unknown("the method " + method->name);
}

double call_for_double(void*, Reference* owner, Member* method) {
  if (method->name != "toDouble") {
    stop_at_unknown("the method " + method->name);
  }
  owner->object->was_read = true;
  return owner->object->real;
}

void call_for_nothing(void*, Reference*, Member* method) {
  stop_at_unknown("the method " + method->name);
}

// EValue.from
Pointer new_evalue(const std::string& signature, va_list arguments) {
  Pointer value = new_object();
  if (signature.rfind("(J", 0) == 0) {
    value->code = kInt;
    value->integer = va_arg(arguments, int64_t);
  } else if (signature.rfind("(Z", 0) == 0) {
    value->code = kBool;
    value->integer = (va_arg(arguments, int) & 0xff) != 0;
  } else if (signature.rfind("(D", 0) == 0) {
    value->code = kDouble;
    value->real = va_arg(arguments, double);
  } else {
    value->code = signature.find("/Tensor;") < signature.find(')') ? kTensor : kString;
    value->inner = next_object(arguments);
  }
  return value;
}

Reference* call_for_object(void*, Reference* owner, Member* method, va_list arguments) {
  const std::string& name = method->name;
  if (name == "toTensor" || name == "getRawDataBuffer") {
    return to_local(owner->object->inner);
  }
  if (name == "order" || name == "nativeOrder") {
    return to_local(owner->object);
  }
  if (name == "from") {
    return to_local(new_evalue(method->signature, arguments));
  }
  if (name == "optionalNone" || name == "allocateDirect") {
    return to_local(new_object());
  }
  if (name == "nativeNewTensor") {
    Pointer tensor = new_object();
    va_list each;
    va_copy(each, arguments);
    tensor->inner = object_of(va_arg(each, Reference*));
    tensor->shape = object_of(va_arg(each, Reference*));
    tensor->code = va_arg(each, int);
    va_end(each);
    return to_local(tensor);
  }
  if (name == "makeExecutorchException") {
    const int code = va_arg(arguments, int);
    stop("The library failed: " + object_of(va_arg(arguments, Reference*))->text, code);
  }
  stop_at_unknown("the method " + name);
}

// Strings, arrays and buffers

int string_length(void*, Reference* string) {
  return static_cast<int>(string->object->utf16.size());
}

const char16_t* string_units(void*, Reference* string) {
  return string->object->utf16.c_str();
}

int array_length(void*, Reference* array) {
  return static_cast<int>(array->object->items.size() + array->object->longs.size());
}

Reference* new_object_array(void*, int length) {
  Pointer array = new_object();
  array->items.resize(static_cast<size_t>(length));
  return to_local(array);
}

Reference* array_item(void*, Reference* array, int index) {
  return to_local(array->object->items[static_cast<size_t>(index)]);
}

void set_array_item(void*, Reference* array, int index, Reference* item) {
  array->object->items[static_cast<size_t>(index)] = object_of(item);
}

Reference* new_long_array(void*, int length) {
  Pointer array = new_object();
  array->longs.resize(static_cast<size_t>(length));
  return to_local(array);
}

void get_longs(void*, Reference* array, int start, int count, int64_t* destination) {
  std::copy_n(array->object->longs.begin() + start, count, destination);
}

void set_longs(void*, Reference* array, int start, int count, const int64_t* source) {
  std::copy_n(source, count, array->object->longs.begin() + start);
}

Reference* new_buffer(void*, void* address, int64_t capacity) {
  Pointer buffer = new_object();
  buffer->address = address;
  buffer->capacity = capacity;
  return to_local(buffer);
}

void* buffer_address(void*, Reference* buffer) {
  return buffer->object->address;
}

int64_t buffer_capacity(void*, Reference* buffer) {
  return buffer->object->capacity;
}

int get_environment(void*, void** found) {
  *found = &jni_environment;
  return 0;
}

template <size_t... indexes>
void fill_with_unknown(std::index_sequence<indexes...>) {
  jni_table = {reinterpret_cast<void*>(unknown_function<indexes>)...};
}

template <typename Function>
void play(size_t index, Function* function) {
  jni_table[index] = reinterpret_cast<void*>(function);
}

// The indexes are those of the JNI specification's function table.
void fill_tables() {
  fill_with_unknown(std::make_index_sequence<kJniFunctions>());
  play(4, always<kJniVersion>);  // GetVersion
  play(6, named);                // FindClass
  play(11, always<0>);           // IsAssignableFrom
  play(14, throw_new);           // ThrowNew
  play(15, always<0>);           // ExceptionOccurred
  play(17, always<0>);           // ExceptionClear
  play(19, always<0>);           // PushLocalFrame
  play(20, new_local);           // PopLocalFrame
  play(21, new_global);          // NewGlobalRef
  play(22, delete_global);       // DeleteGlobalRef
  play(23, always<0>);           // DeleteLocalRef
  play(24, is_same);             // IsSameObject
  play(25, new_local);           // NewLocalRef
  play(29, construct);           // NewObjectV
  play(31, class_of);            // GetObjectClass
  play(32, always<1>);           // IsInstanceOf
  play(33, find_member);         // GetMethodID
  play(35, call_for_object);     // CallObjectMethodV
  play(38, call_for_integer);    // CallBooleanMethodV
  play(50, call_for_integer);    // CallIntMethodV
  play(53, call_for_integer);    // CallLongMethodV
  play(59, call_for_double);     // CallDoubleMethodV
  play(62, call_for_nothing);    // CallVoidMethodV
  play(94, find_member);         // GetFieldID
  play(95, object_field);        // GetObjectField
  play(100, number_field);       // GetIntField
  play(101, number_field);       // GetLongField
  play(110, set_long_field);     // SetLongField
  play(113, find_member);        // GetStaticMethodID
  play(115, call_for_object);    // CallStaticObjectMethodV
  play(164, string_length);      // GetStringLength
  play(167, named);              // NewStringUTF
  play(171, array_length);       // GetArrayLength
  play(172, new_object_array);   // NewObjectArray
  play(173, array_item);         // GetObjectArrayElement
  play(174, set_array_item);     // SetObjectArrayElement
  play(180, new_long_array);     // NewLongArray
  play(204, get_longs);          // GetLongArrayRegion
  play(212, set_longs);          // SetLongArrayRegion
  play(215, register_natives);   // RegisterNatives
  play(224, string_units);       // GetStringCritical
  play(225, always<0>);          // ReleaseStringCritical
  play(228, always<0>);          // ExceptionCheck
  play(229, new_buffer);         // NewDirectByteBuffer
  play(230, buffer_address);     // GetDirectBufferAddress
  play(231, buffer_capacity);    // GetDirectBufferCapacity
  play(232, reference_type);     // GetObjectRefType
  vm_table.fill(reinterpret_cast<void*>(+[] { stop_at_unknown("a function of the VM other than GetEnv"); }));
  vm_table[6] = reinterpret_cast<void*>(get_environment);
}

}  // namespace

Object::~Object() {
  if (native_pointer != 0) {
    static void* const delete_native = natives["HybridData$Destructor.deleteNative"];
    reinterpret_cast<void (*)(void*, void*, int64_t)>(delete_native)(&jni_environment, nullptr, native_pointer);
  }
}

Pointer new_object() {
  return std::make_shared<Object>();
}

Pointer new_string(std::string text) {
  Pointer string = new_object();
  string->utf16 = to_utf16(text);
  string->text = std::move(text);
  return string;
}

void load_library(const std::string& file, FatalHandler on_fatal) {
  fatal_handler = on_fatal;
  fill_tables();
  void* library = dlopen(file.c_str(), RTLD_NOW);
  if (library == nullptr) {
    throw Failure(dlerror());
  }
  if (void* on_load = dlsym(library, "JNI_OnLoad")) {
    const Frame frame;
    reinterpret_cast<int (*)(void*, void*)>(on_load)(&virtual_machine, nullptr);
  }
}

void* native_method(const std::string& name) {
  const auto found = natives.find(name);
  if (found == natives.end()) {
    throw Failure("The library has no " + name + ". Give that of an AAR of ExecuTorch 1.0.1 or later");
  }
  return found->second;
}

Frame::~Frame() {
  while (!locals.empty()) {
    // Taken out first, since the end of a native object can make more of them.
    const Pointer last = std::move(locals.back().object);
    locals.pop_back();
  }
}

Reference* Frame::local(Pointer object) const {
  return to_local(std::move(object));
}

void* Frame::environment() {
  return &jni_environment;
}

}  // namespace execubench::java
