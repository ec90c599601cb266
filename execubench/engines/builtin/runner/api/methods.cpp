// A program's methods, in the C++ API's Module.
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#ifdef ET_EVENT_TRACER_ENABLED
#include <executorch/devtools/etdump/etdump_flatcc.h>
#endif

#include <malloc.h>

#include <cstdlib>
#include <memory>
#include <optional>

#include "../library.h"
#include "../tensors.h"
#include "errors.h"

namespace execubench {
namespace {

using executorch::extension::TensorPtr;
using executorch::runtime::EValue;
using executorch::runtime::Tag;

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

Kind kind_of(Tag tag) {
  switch (tag) {
    case Tag::None:
      return Kind::kNone;
    case Tag::Tensor:
      return Kind::kTensor;
    case Tag::Int:
      return Kind::kInt;
    case Tag::Bool:
      return Kind::kBool;
    case Tag::Double:
      return Kind::kFloat;
    default:
      return Kind::kOther;
  }
}

// Takes a tensor, or the description of one.
template <typename T>
Layout layout_of(const T& tensor) {
  return {static_cast<Type>(tensor.scalar_type()), executorch::runtime::elementSize(tensor.scalar_type()),
          Shape(tensor.sizes().begin(), tensor.sizes().end()),
          std::vector<uint8_t>(tensor.dim_order().begin(), tensor.dim_order().end())};
}

TensorPtr view_of(const Tensor& tensor) {
  return executorch::extension::make_tensor_ptr(std::vector<int32_t>(tensor.shape.begin(), tensor.shape.end()),
                                                tensor.data, tensor.dim_order, {},
                                                static_cast<executorch::aten::ScalarType>(tensor.type));
}

Value value_of(const EValue& output) {
  switch (const Kind kind = kind_of(output.tag)) {
    case Kind::kTensor:
      return Value::of(Tensor{layout_of(output.toTensor()), output.toTensor().mutable_data_ptr(), nullptr});
    case Kind::kInt:
      return Value::whole(kind, output.toInt());
    case Kind::kBool:
      return Value::whole(kind, output.toBool());
    case Kind::kFloat:
      return Value::of(output.toDouble());
    default:
      return Value::whole(kind, 0);
  }
}

class ModuleMethods final : public Methods {
 public:
  explicit ModuleMethods(const Request& request) : request_(request), names_(request.list("method")) { load(); }

  const Signature& signature(size_t method) const override { return signatures_.at(method); }

  void set_inputs(size_t method, const Values& inputs) override {
    outputs_.clear();
    input_views_.clear();
    std::vector<EValue> values;
    for (const Value& each : inputs) {
      values.push_back(evalue_of(each));
    }
    check(module_->set_inputs(names_.at(method), values), "set the inputs");
  }

  void run(size_t method) override { outputs_ = unwrap(module_->execute(names_.at(method)), "run the method"); }

  Values outputs() const override {
    Values values;
    for (const EValue& each : outputs_) {
      values.push_back(value_of(each));
    }
    return values;
  }

  // Unloading the methods is not enough: their allocator belongs to the Module, and is never emptied.
  void reset() override {
    outputs_.clear();
    input_views_.clear();
    unplanned_outputs_.clear();
    module_.reset();
#ifdef __GLIBC__
    malloc_trim(0);
#endif
    load();
  }

  std::string etdump() override {
#ifdef ET_EVENT_TRACER_ENABLED
    if (auto* tracer = static_cast<executorch::etdump::ETDumpGen*>(module_->event_tracer())) {
      const executorch::etdump::ETDumpResult dump = tracer->get_etdump_data();
      const std::unique_ptr<char, void (*)(void*)> owned(static_cast<char*>(dump.buf), std::free);
      return owned ? std::string(owned.get(), dump.size) : std::string();
    }
#endif
    throw Failure("The method was loaded without a profile");
  }

 private:
  void load() {
    module_.emplace(request_.text("program"), request_.list("data"), kLoadMode, new_tracer(request_));
    check(module_->load(), "read the program");
    for (size_t method = 0; method < names_.size(); ++method) {
      check(module_->load_method(names_[method]), "load the method");
      const auto meta = unwrap(module_->method_meta(names_[method]), "describe the method");
      if (method == signatures_.size()) {
        signatures_.push_back(signature_of(meta));
      }
      allocate_unplanned_outputs(method, meta);
    }
  }

  static Signature signature_of(const executorch::runtime::MethodMeta& meta) {
    Signature found;
    for (size_t index = 0; index < meta.num_inputs(); ++index) {
      Slot& slot = found.inputs.emplace_back(Slot{kind_of(unwrap(meta.input_tag(index), "describe an input")), {}});
      if (slot.kind == Kind::kTensor) {
        slot.layout = layout_of(unwrap(meta.input_tensor_meta(index), "describe an input"));
      }
    }
    for (size_t index = 0; index < meta.num_outputs(); ++index) {
      Slot& slot = found.outputs.emplace_back(Slot{kind_of(unwrap(meta.output_tag(index), "describe an output")), {}});
      if (slot.kind == Kind::kTensor) {
        slot.layout = layout_of(unwrap(meta.output_tensor_meta(index), "describe an output"));
      }
    }
    return found;
  }

  // An export can leave the memory of its outputs to the caller.
  void allocate_unplanned_outputs(size_t method, const executorch::runtime::MethodMeta& meta) {
    const std::vector<Slot>& slots = signatures_[method].outputs;
    for (size_t index = 0; index < slots.size(); ++index) {
      if (slots[index].kind == Kind::kTensor &&
          !unwrap(meta.output_tensor_meta(index), "describe an output").is_memory_planned()) {
        unplanned_outputs_.push_back(allocate_tensor(slots[index].layout, slots[index].layout.shape));
        check(module_->set_output(names_[method], *view_of(unplanned_outputs_.back()), index), "set an output");
      }
    }
  }

  EValue evalue_of(const Value& input) {
    switch (input.kind) {
      case Kind::kTensor:
        return *input_views_.emplace_back(view_of(input.tensor));
      case Kind::kInt:
        return input.integer;
      case Kind::kBool:
        return input.integer != 0;
      case Kind::kFloat:
        return input.real;
      default:
        return {};
    }
  }

  const Request request_;
  const std::vector<std::string> names_;
  std::optional<executorch::extension::Module> module_;
  std::vector<Signature> signatures_;
  std::vector<Tensor> unplanned_outputs_;
  std::vector<TensorPtr> input_views_;
  std::vector<EValue> outputs_;
};

}  // namespace

std::unique_ptr<Methods> load_methods(const Request& request) {
  return std::make_unique<ModuleMethods>(request);
}

}  // namespace execubench
