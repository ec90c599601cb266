// The library that Android apps ship, through the native methods of org.pytorch.executorch.Module.
#include "../library.h"

#include <dlfcn.h>

#include <limits>
#include <optional>

#include "java.h"
#include "witness.h"

namespace execubench {
namespace {

// Module's own codes.
constexpr int kReadTheFile = 0;
constexpr int kMapTheFile = 1;

// It can't be read back. To the library, 0 would mean half the cores.
int64_t thread_count = 0;
// Set once a model that needs Vulkan has been announced.
ReadGpu* read_gpu = nullptr;

int64_t known_pipelines = 0;
int64_t runs_since_compiling = 0;

// Call it once after each run.
void note_pipelines() {
  if (GpuReading gpu{}; read_gpu != nullptr) {
    read_gpu(&gpu);
    runs_since_compiling = gpu.pipelines == known_pipelines ? runs_since_compiling + 1 : 0;
    known_pipelines = gpu.pipelines;
  }
}

// Checks for a GPU before the library looks for one, since it would end in a bare assertion.
void require_a_gpu() {
  void* witness = dlopen(kWitnessFile, RTLD_NOW);
  void* count_gpus = witness != nullptr ? dlsym(witness, "execubench_count_gpus") : nullptr;
  if (count_gpus == nullptr || reinterpret_cast<CountGpus*>(count_gpus)() < 1) {
    throw Failure("The model needs Vulkan, and no driver here offers a GPU");
  }
  read_gpu = reinterpret_cast<ReadGpu*>(dlsym(witness, "execubench_read_gpu"));
}

// `field` reads tensor:TYPE:ELEMENT_BYTES:SHAPE:DIM_ORDER, or names another kind.
Slot parse_slot(std::string_view field) {
  const std::string_view kind = take_until(':', field);
  if (kind != "tensor") {
    return {kind == "int"     ? Kind::kInt
            : kind == "bool"  ? Kind::kBool
            : kind == "float" ? Kind::kFloat
                              : Kind::kOther,
            {}};
  }
  Layout layout;
  layout.type = static_cast<Type>(parse_integer("slot", take_until(':', field), 0, INT8_MAX));
  layout.element_bytes = static_cast<size_t>(parse_integer("slot", take_until(':', field), 1, 16));
  layout.shape = parse_integers("slot", take_until(':', field), 0, std::numeric_limits<int32_t>::max());
  for (const int64_t axis : parse_integers("slot", field, 0, static_cast<int64_t>(layout.shape.size()) - 1)) {
    layout.dim_order.push_back(static_cast<uint8_t>(axis));
  }
  return {Kind::kTensor, layout};
}

// JNI says nothing of a method, so the request does.
std::vector<Slot> parse_slots(const Request& request, const std::string& name) {
  std::vector<Slot> slots;
  for (const std::string& field : request.list(name)) {
    slots.push_back(parse_slot(field));
  }
  return slots;
}

java::Pointer to_java(const Value& input) {
  java::Pointer value = java::new_object();
  value->integer = input.integer;
  value->real = input.real;
  if (input.kind != Kind::kTensor) {
    value->code = input.kind == Kind::kInt ? java::kInt : input.kind == Kind::kBool ? java::kBool : java::kDouble;
    return value;
  }
  value->code = java::kTensor;
  const java::Pointer tensor = value->inner = java::new_object();
  tensor->code = static_cast<int64_t>(input.tensor.type);
  tensor->shape = java::new_object();
  tensor->shape->longs = input.tensor.shape;
  tensor->inner = java::new_object();
  tensor->inner->address = input.tensor.data;
  // In elements. ExecuTorch 1.0.1 refuses bytes.
  tensor->inner->capacity = static_cast<int64_t>(input.tensor.count());
  return value;
}

Value from_java(const java::Object& output, const Slot& slot) {
  switch (output.code) {
    case java::kTensor: {
      Tensor tensor{slot.layout, output.inner->inner->address, nullptr};
      tensor.shape = output.inner->shape->longs;
      if (tensor.bytes() != static_cast<size_t>(output.inner->inner->capacity)) {
        throw Failure("An output has another size than its shape and its type give");
      }
      return Value::of(tensor);
    }
    case java::kInt:
      return Value::whole(Kind::kInt, output.integer);
    case java::kBool:
      return Value::whole(Kind::kBool, output.integer);
    case java::kDouble:
      return Value::of(output.real);
    default:
      return Value::whole(Kind::kOther, 0);
  }
}

class JavaMethods final : public Methods {
 public:
  explicit JavaMethods(const Request& request)
      : program_(java::new_string(request.text("program"))),
        load_mode_(request.integer("mapped", 0, 1) == 1 ? kMapTheFile : kReadTheFile),
        execute_(java::native_method("Module.executeNative")) {
    if (!request.list("data").empty() || request.integer("profile", 0, 1) == 1) {
      throw Failure("Android's library takes no .ptd file, and gives no profile");
    }
    for (const std::string& name : request.list("method")) {
      const std::string place = std::to_string(names_.size());
      signatures_.push_back({parse_slots(request, "input_" + place), parse_slots(request, "output_" + place)});
      names_.push_back(java::new_string(name));
    }
    load();
  }

  const Signature& signature(size_t method) const override { return signatures_.at(method); }

  void set_inputs(size_t, const Values& inputs) override {
    outputs_.reset();
    frame_.emplace();  // The last run's objects end here, where no time is taken.
    inputs_ = java::new_object();
    for (const Value& each : inputs) {
      inputs_->items.push_back(to_java(each));
    }
  }

  // As in an app, this takes in the copy of the inputs and the wrapping of the outputs.
  void run(size_t method) override {
    const java::Frame& frame = frame_.value();
    const java::Reference* outputs = frame.call<java::Reference*>(execute_, frame.local(module_),
                                                                  frame.local(names_.at(method)), frame.local(inputs_));
    if (outputs == nullptr) {
      throw Failure("Can't run the method");
    }
    outputs_ = outputs->object;
    last_method_ = method;
    for (const java::Pointer& input : inputs_->items) {
      if (input->code != java::kTensor && !input->was_read) {
        throw Failure("The library ran on the type of a scalar input, and not its value, as those before 1.2.0 do");
      }
    }
  }

  Values outputs() const override {
    const std::vector<Slot>& slots = signatures_[last_method_].outputs;
    if (!outputs_ || outputs_->items.size() != slots.size()) {
      throw Failure("The library gave another number of outputs than the method has");
    }
    note_pipelines();
    Values values;
    for (size_t index = 0; index < slots.size(); ++index) {
      values.push_back(from_java(*outputs_->items[index], slots[index]));
    }
    return values;
  }

  void reset() override {
    outputs_.reset();
    frame_.reset();
    module_.reset();
    load();
  }

  std::string etdump() override { throw Failure("The method was loaded without a profile"); }

 private:
  void load() {
    const java::Frame frame;
    module_ = java::new_object();
    const auto threads = static_cast<int>(thread_count);
    const auto* hybrid = frame.call<java::Reference*>(java::native_method("Module.initHybrid"), frame.local(module_),
                                                      frame.local(program_), load_mode_, threads);
    module_->inner = hybrid->object;
    void* load_method = java::native_method("Module.loadMethodNative");
    for (const java::Pointer& name : names_) {
      if (const int code = frame.call<int>(load_method, frame.local(module_), frame.local(name))) {
        throw Failure("Can't load the method", code);
      }
    }
  }

  const java::Pointer program_;
  const int load_mode_;
  void* const execute_;
  std::vector<java::Pointer> names_;
  std::vector<Signature> signatures_;
  java::Pointer module_;
  java::Pointer inputs_;
  java::Pointer outputs_;
  size_t last_method_ = 0;
  std::optional<java::Frame> frame_;
};

std::vector<std::string> registered_backends() {
  const java::Frame frame;
  void* method = java::native_method("ExecuTorchRuntime.getRegisteredBackends");
  std::vector<std::string> names;
  for (const java::Pointer& each :
       frame.call<java::Reference*>(method, frame.local(java::new_object()))->object->items) {
    names.push_back(each->text);
  }
  return names;
}

}  // namespace

void start_library(const std::vector<std::string>& files, FatalHandler on_fatal) {
  for (const std::string& file : files) {
    java::load_library(file, on_fatal);
  }
  java::native_method("HybridData$Destructor.deleteNative");
}

void configure_library(const Request& request) {
  if (!request.list("option").empty()) {
    throw Failure("Android's library takes no backend option");
  }
  thread_count = request.integer("threads", 1, kMaxThreads);
  if (!request.list("vulkan").empty()) {
    require_a_gpu();
  }
}

void describe_library(Reply& status) {
  status.add("threads", thread_count);
  status.add("backends", registered_backends());
  GpuReading gpu{};
  if (read_gpu != nullptr) {
    read_gpu(&gpu);
  }
  if (gpu.name[0] != '\0') {
    status.add("gpu_name", gpu.name).add("gpu_is_software", gpu.is_software);
    status.add("gpu_driver_version", gpu.driver_version).add("gpu_peak_bytes", gpu.peak_bytes);
    status.add("gpu_pipelines", gpu.pipelines).add("gpu_submits", gpu.submits).add("gpu_wait_ns", gpu.wait_ns);
    status.add("gpu_runs_since_compiling", runs_since_compiling);
  }
}

std::unique_ptr<Methods> load_methods(const Request& request) {
  return std::make_unique<JavaMethods>(request);
}

}  // namespace execubench
