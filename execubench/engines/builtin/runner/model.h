// The loaded methods of a program.
#pragma once

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "caller_cache.h"
#include "request.h"

namespace execubench {

using executorch::runtime::EValue;

class Model {
 public:
  // Loads each `method` that the request names, of its `program`, with the weights in its `data` files.
  explicit Model(const Request& request);

  // A method is known by its place in that list.
  size_t method_count() const { return methods_.size(); }
  executorch::runtime::MethodMeta meta(size_t method);
  void set_inputs(size_t method, const std::vector<EValue>& inputs);
  // Runs a method on the inputs that were set. The next run overwrites the outputs.
  std::vector<EValue> execute(size_t method);
  // Loads the methods again, which is the only way to clear a recurrent state.
  void reset();
  // The KV cache of a model that leaves it to its caller. It is made at the first call.
  CallerCache& caller_cache();
  // Runs a method as an encoder, and keeps its first output as the context of the calls that follow.
  void encode(size_t method);
  const std::optional<EValue>& context() const { return context_; }
  // Returns the ETDump of the runs since the last one. The request must have asked to `profile`.
  std::string etdump();

 private:
  void load_methods();
  void allocate_unplanned_outputs(size_t method);

  const std::vector<std::string> methods_;
  executorch::extension::Module module_;
  std::vector<executorch::extension::TensorPtr> unplanned_outputs_;
  std::unique_ptr<CallerCache> caller_cache_;
  // It lies in the encoder's memory.
  std::optional<EValue> context_;
};

}  // namespace execubench
