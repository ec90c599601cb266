#include "model.h"

#include "clock.h"
#include "failure.h"

namespace execubench {

Model::Model(const Request& request) : method_count_(request.list("method").size()) {
  if (method_count_ == 0) {
    throw Failure("The request's `method` is missing");
  }
  methods_ = load_methods(request);
}

Values Model::execute(size_t method, const Values& inputs, bool can_be_first) {
  methods_->set_inputs(method, inputs);
  run(method, can_be_first);
  return methods_->outputs();
}

void Model::run(size_t method, bool can_be_first) {
  try {
    const int64_t start_ns = first_run_ns_ == 0 ? monotonic_ns() : 0;
    methods_->run(method);
    if (first_run_ns_ == 0 && can_be_first) {
      first_run_ns_ = monotonic_ns() - start_ns;
    }
  } catch (const Failure&) {
    reset();  // A method that has failed refuses to run again.
    throw;
  }
}

void Model::keep_context() {
  const Values outputs = methods_->outputs();
  if (outputs.empty() || outputs[0].kind != Kind::kTensor) {
    throw Failure("The encoder gave no tensor");
  }
  context_ = outputs[0];
}

void Model::reset() {
  context_.reset();
  methods_->reset();
}

CallerCache& Model::caller_cache() {
  if (!caller_cache_) {
    caller_cache_ = std::make_unique<CallerCache>(signature(0));
  }
  return *caller_cache_;
}

}  // namespace execubench
