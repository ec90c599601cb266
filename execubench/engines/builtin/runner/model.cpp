#include "model.h"

#ifdef ET_EVENT_TRACER_ENABLED
#include <executorch/devtools/etdump/etdump_flatcc.h>
#endif

#include <cstdlib>
#include <memory>

#include "failure.h"
#include "tensors.h"

namespace execubench {
namespace {

// As ExecuTorch's text runner maps a file.
constexpr auto kLoadMode = executorch::extension::Module::LoadMode::MmapUseMlockIgnoreErrors;

std::unique_ptr<executorch::runtime::EventTracer> new_tracer(const Request& request) {
  if (request.integer("profile", 0, 1) == 0) {
    return nullptr;
  }
#ifdef ET_EVENT_TRACER_ENABLED
  return std::make_unique<executorch::etdump::ETDumpGen>();
#else
  throw Failure("This runner was built without the event tracer");
#endif
}

}  // namespace

Model::Model(const Request& request)
    : methods_(request.list("method")),
      module_(request.text("program"), request.list("data"), kLoadMode, new_tracer(request)) {
  if (methods_.empty()) {
    throw Failure("The request's `method` is missing");
  }
  check(module_.load(), "read the program");
  load_methods();
}

executorch::runtime::MethodMeta Model::meta(size_t method) {
  return unwrap(module_.method_meta(methods_.at(method)), "describe the method");
}

void Model::set_inputs(size_t method, const std::vector<EValue>& inputs) {
  check(module_.set_inputs(methods_.at(method), inputs), "set the inputs");
}

std::vector<EValue> Model::execute(size_t method) {
  auto outputs = module_.execute(methods_.at(method));
  if (!outputs.ok()) {
    reset();  // A method that has failed refuses to run again.
  }
  return unwrap(std::move(outputs), "run the method");
}

void Model::encode(size_t method) {
  const std::vector<EValue> outputs = execute(method);
  if (outputs.empty() || !outputs[0].isTensor()) {
    throw Failure("The encoder gave no tensor");
  }
  context_ = outputs[0];
}

void Model::reset() {
  context_.reset();
  for (const std::string& name : methods_) {
    module_.unload_method(name);
  }
  load_methods();
}

CallerCache& Model::caller_cache() {
  if (!caller_cache_) {
    caller_cache_ = std::make_unique<CallerCache>(meta(0));
  }
  return *caller_cache_;
}

void Model::load_methods() {
  unplanned_outputs_.clear();
  for (size_t method = 0; method < methods_.size(); ++method) {
    check(module_.load_method(methods_[method]), "load the method");
    allocate_unplanned_outputs(method);
  }
}

// An export can leave the memory of its outputs to the caller.
void Model::allocate_unplanned_outputs(size_t method) {
  const executorch::runtime::MethodMeta signature = meta(method);
  for (size_t index = 0; index < signature.num_outputs(); ++index) {
    if (unwrap(signature.output_tag(index), "describe an output") != executorch::runtime::Tag::Tensor) {
      continue;
    }
    const auto info = unwrap(signature.output_tensor_meta(index), "describe an output");
    if (!info.is_memory_planned()) {
      unplanned_outputs_.push_back(allocate_tensor(info, {info.sizes().begin(), info.sizes().end()}));
      check(module_.set_output(methods_[method], *unplanned_outputs_.back(), index), "set an output");
    }
  }
}

std::string Model::etdump() {
#ifdef ET_EVENT_TRACER_ENABLED
  if (auto* tracer = static_cast<executorch::etdump::ETDumpGen*>(module_.event_tracer())) {
    const executorch::etdump::ETDumpResult dump = tracer->get_etdump_data();
    const std::unique_ptr<char, void (*)(void*)> owned(static_cast<char*>(dump.buf), std::free);
    return owned ? std::string(owned.get(), dump.size) : std::string();
  }
#endif
  throw Failure("The method was loaded without a profile");
}

}  // namespace execubench
