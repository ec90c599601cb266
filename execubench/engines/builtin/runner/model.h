// A loaded program, with what the runner keeps between its calls.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "caller_cache.h"
#include "library.h"
#include "request.h"

namespace execubench {

class Model {
 public:
  explicit Model(const Request& request);

  size_t method_count() const { return method_count_; }
  Methods& methods() { return *methods_; }
  const Signature& signature(size_t method) const { return methods_->signature(method); }
  // Runs a method. The next run overwrites the outputs.
  Values execute(size_t method, const Values& inputs, bool can_be_first = true);
  // Runs a method on the inputs that were set.
  void run(size_t method, bool can_be_first = true);
  void reset();

  // The time of the first run since the load. 0 before it. A run that only prepares a decoder's input is not counted.
  int64_t first_run_ns() const { return first_run_ns_; }
  // The KV cache of a model that leaves it to its caller. It is made at the first call.
  CallerCache& caller_cache();
  // Keeps the first output of the last run, an encoder's, as the context of the calls that follow.
  void keep_context();
  const std::optional<Value>& context() const { return context_; }

 private:
  const size_t method_count_;
  int64_t first_run_ns_ = 0;
  std::unique_ptr<Methods> methods_;
  std::unique_ptr<CallerCache> caller_cache_;
  // It lies in the encoder's memory.
  std::optional<Value> context_;
};

}  // namespace execubench
