// The least that decodes through Android's library: `runner MODEL THREADS STEPS LIBRARY...`. It is the baseline for
// the aar engine, and reads and writes as bare_loop.cpp does.

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "argmax.h"
#include "clock.h"
#include "jni/java.cpp"

namespace java = execubench::java;

static java::Pointer int64_tensor(int64_t* first, std::vector<int64_t> shape) {
  java::Pointer value = java::new_object();
  value->code = java::kTensor;
  const java::Pointer tensor = value->inner = java::new_object();
  tensor->code = static_cast<int64_t>(execubench::Type::kInt64);
  tensor->inner = java::new_object();
  tensor->inner->address = first;
  tensor->inner->capacity = shape.back();
  tensor->shape = java::new_object();
  tensor->shape->longs = std::move(shape);
  return value;
}

// Runs tokens from a position, and returns the most likely next one.
static int64_t next_token(const java::Pointer& module, int64_t* tokens, int64_t count, int64_t position) {
  static void* const execute = java::native_method("Module.executeNative");
  static const java::Pointer forward = java::new_string("forward");
  const java::Frame frame;
  const java::Pointer inputs = java::new_object();
  inputs->items = {int64_tensor(tokens, {1, count}), int64_tensor(&position, {1})};
  const auto* outputs =
      frame.call<java::Reference*>(execute, frame.local(module), frame.local(forward), frame.local(inputs));
  const java::Object& logits = *outputs->object->items[0]->inner;
  const float* end = static_cast<float*>(logits.inner->address) + logits.inner->capacity / 4;
  const float* row = end - logits.shape->longs.back();
  return argmax(row, end);
}

static std::vector<int64_t> read_prompt() {
  std::vector<int64_t> prompt(1);
  for (char byte = 0; byte != '\n';) {
    if (read(0, &byte, 1) != 1) {
      _exit(0);
    }
    if (byte == ',') {
      prompt.push_back(0);
    } else if (byte >= '0' && byte <= '9') {
      prompt.back() = 10 * prompt.back() + (byte - '0');
    }
  }
  return prompt;
}

int main(int argc, char** argv) {
  std::for_each(argv + 4, argv + argc, [](const char* file) { java::load_library(file, nullptr); });
  const auto threads = static_cast<int>(strtoll(argv[2], nullptr, 10));
  const int64_t steps = strtoll(argv[3], nullptr, 10);
  const java::Pointer module = java::new_object();
  {
    const java::Frame frame;
    module->inner = frame
                        .call<java::Reference*>(java::native_method("Module.initHybrid"), frame.local(module),
                                                frame.local(java::new_string(argv[1])), 1, threads)
                        ->object;
  }
  for (;;) {
    std::vector<int64_t> prompt = read_prompt();
    const auto length = static_cast<int64_t>(prompt.size());
    int64_t token = next_token(module, prompt.data(), length, 0);
    const int64_t start_ns = execubench::monotonic_ns();
    for (int64_t step = 0; step < steps; ++step) {
      token = next_token(module, &token, 1, length + step);
    }
    dprintf(1, "{\"result\": %f}\n", static_cast<double>(execubench::monotonic_ns() - start_ns) / 1e6);
  }
}
