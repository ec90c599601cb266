// The least that decodes: `bare_loop MODEL THREADS STEPS LIBRARY...`. It is the baseline for the built-in runner.
//
// It reads a prompt as one JSON list of token ids, and writes the milliseconds of that many greedy steps after it.

#include <dlfcn.h>
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>
#include <executorch/runtime/platform/runtime.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <sstream>

#include "argmax.h"

namespace executorch::extension::threadpool {
class ThreadPool {
 public:
  bool _unsafe_reset_threadpool(uint32_t thread_count);
};
ThreadPool* get_threadpool();
}  // namespace executorch::extension::threadpool

using executorch::extension::from_blob;
using executorch::extension::Module;

// Runs tokens from a position, and returns the most likely next one.
static int64_t next_token(Module& module, int64_t* tokens, int32_t count, int64_t position) {
  constexpr auto kType = executorch::aten::ScalarType::Long;
  const auto outputs = module.forward({from_blob(tokens, {1, count}, kType), from_blob(&position, {1}, kType)});
  const executorch::aten::Tensor& logits = outputs->at(0).toTensor();
  const float* end = logits.const_data_ptr<float>() + logits.numel();
  const float* row = end - logits.size(logits.dim() - 1);
  return argmax(row, end);
}

int main(int argc, char** argv) {
  executorch::runtime::runtime_init();
  std::for_each(argv + 4, argv + argc, [](const char* library) { dlopen(library, RTLD_LAZY | RTLD_GLOBAL); });
  executorch::extension::threadpool::get_threadpool()->_unsafe_reset_threadpool(static_cast<uint32_t>(atoi(argv[2])));
  Module module(argv[1], Module::LoadMode::MmapUseMlockIgnoreErrors);
  const int steps = atoi(argv[3]);

  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream list(line);
    std::vector<int64_t> prompt;
    char separator = 0;
    for (int64_t token = 0; list >> separator >> token;) {
      prompt.push_back(token);
    }
    const auto length = static_cast<int32_t>(prompt.size());
    int64_t token = next_token(module, prompt.data(), length, 0);
    const auto start = std::chrono::steady_clock::now();
    for (int step = 0; step < steps; ++step) {
      token = next_token(module, &token, 1, length + step);
    }
    const std::chrono::duration<double, std::milli> taken = std::chrono::steady_clock::now() - start;
    std::cout << "{\"result\": " << taken.count() << "}" << std::endl;
  }
  _exit(0);
}
