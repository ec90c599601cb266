#include "execution.h"

#include <algorithm>
#include <limits>

#include "clock.h"
#include "failure.h"
#include "tensors.h"

namespace execubench {
namespace {

using executorch::extension::TensorPtr;
using executorch::runtime::MethodMeta;
using executorch::runtime::Tag;

constexpr int64_t kMaxExecutions = 100'000;

// The values of a method's inputs, and the tensors and files behind them.
class Inputs {
 public:
  Inputs(const MethodMeta& meta, const std::vector<std::string>& fields) {
    if (fields.size() != meta.num_inputs()) {
      throw Failure("The method takes " + std::to_string(meta.num_inputs()) + " inputs");
    }
    for (size_t index = 0; index < fields.size(); ++index) {
      values_.push_back(parse(meta, index, fields[index]));
    }
  }

  // Reads again the tensors that the method has written over. A method that does so gives them as outputs.
  void restore(const std::vector<EValue>& outputs) const {
    for (const TensorFile& each : tensors_) {
      const auto is_this = [&each](const EValue& output) {
        return output.isTensor() && output.toTensor().const_data_ptr() == each.tensor->const_data_ptr();
      };
      if (std::any_of(outputs.begin(), outputs.end(), is_this)) {
        read_tensor(each.path, *each.tensor);
      }
    }
  }

  const std::vector<EValue>& values() const { return values_; }

 private:
  struct TensorFile {
    TensorPtr tensor;
    std::string path;
  };

  // `field` reads tensor:SHAPE:PATH, int:VALUE, bool:VALUE, float:VALUE or none.
  EValue parse(const MethodMeta& meta, size_t index, std::string_view field) {
    const Tag expected = unwrap(meta.input_tag(index), "describe an input");
    const std::string_view kind = take_until(':', field);
    if (kind == "tensor" && expected == Tag::Tensor) {
      const auto info = unwrap(meta.input_tensor_meta(index), "describe an input");
      const auto shape = parse_integers("input", take_until(':', field), 0, std::numeric_limits<int32_t>::max());
      tensors_.push_back({allocate_tensor(info, shape), std::string(field)});
      read_tensor(tensors_.back().path, *tensors_.back().tensor);
      return *tensors_.back().tensor;
    }
    if (kind == "int" && expected == Tag::Int) {
      using Limits = std::numeric_limits<int64_t>;
      return parse_integer("input", field, Limits::min(), Limits::max());
    }
    if (kind == "bool" && expected == Tag::Bool) {
      return parse_integer("input", field, 0, 1) == 1;
    }
    if (kind == "float" && expected == Tag::Double) {
      return parse_real("input", field);
    }
    if (kind == "none" && expected == Tag::None) {
      return {};
    }
    throw Failure("Input " + std::to_string(index) + " is of another kind than the method takes");
  }

  std::vector<TensorFile> tensors_;
  std::vector<EValue> values_;
};

template <typename T>
void send_scalar(Connection& connection, const char* kind, T value) {
  connection.send(Reply().add("output", kind), {reinterpret_cast<const char*>(&value), sizeof value});
}

void send_output(Connection& connection, const EValue& output) {
  if (output.isTensor()) {
    const executorch::aten::Tensor& tensor = output.toTensor();
    const std::vector<int64_t> shape(tensor.sizes().begin(), tensor.sizes().end());
    std::string reordered;
    connection.send(Reply().add("output", "tensor").add("shape", shape), tensor_bytes(tensor, reordered));
  } else if (output.isInt()) {
    send_scalar(connection, "int", output.toInt());
  } else if (output.isBool()) {
    send_scalar(connection, "bool", output.toBool());
  } else if (output.isDouble()) {
    send_scalar(connection, "float", output.toDouble());
  } else {
    connection.send(Reply().add("output", "other"));
  }
}

size_t read_method(const Model& model, const Request& request) {
  return static_cast<size_t>(request.integer("method", 0, static_cast<int64_t>(model.method_count()) - 1));
}

}  // namespace

void encode(Model& model, const Request& request, Connection& connection) {
  const size_t method = read_method(model, request);
  const Inputs inputs(model.meta(method), request.list("input"));
  model.set_inputs(method, inputs.values());
  const int64_t start_ns = monotonic_ns();
  model.encode(method);
  connection.send(Reply().add("time_ns", monotonic_ns() - start_ns));
}

void execute(Model& model, const Request& request, Connection& connection) {
  const int64_t executions = request.integer("executions", 1, kMaxExecutions);
  const size_t method = read_method(model, request);
  const Inputs inputs(model.meta(method), request.list("input"));

  std::vector<int64_t> times_ns;
  std::vector<EValue> outputs;
  for (int64_t count = 0; count < executions; ++count) {
    inputs.restore(outputs);
    model.set_inputs(method, inputs.values());
    const int64_t start_ns = monotonic_ns();
    outputs = model.execute(method);
    times_ns.push_back(monotonic_ns() - start_ns);
  }

  for (const EValue& output : outputs) {
    send_output(connection, output);
  }
  connection.send(Reply().add("times_ns", times_ns));
}

}  // namespace execubench
