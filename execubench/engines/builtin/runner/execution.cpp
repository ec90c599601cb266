#include "execution.h"

#include <algorithm>
#include <limits>
#include <map>

#include "clock.h"
#include "failure.h"
#include "tensors.h"

namespace execubench {
namespace {

constexpr int64_t kMaxExecutions = 100'000;

// The values of a method's inputs, and the tensors and files behind them.
class Inputs {
 public:
  Inputs(const Signature& signature, const std::vector<std::string>& fields) {
    if (fields.size() != signature.inputs.size()) {
      throw Failure("The method takes " + std::to_string(signature.inputs.size()) + " inputs");
    }
    for (size_t index = 0; index < fields.size(); ++index) {
      values_.push_back(parse(signature.inputs[index], index, fields[index]));
    }
  }

  // Reads again the tensors that the method has written over. A method that does so gives them as outputs.
  void restore(const Values& outputs) const {
    for (const TensorFile& each : tensors_) {
      const auto is_this = [&each](const Value& output) { return output.tensor.data == each.tensor.data; };
      if (std::any_of(outputs.begin(), outputs.end(), is_this)) {
        read_tensor(each.path, each.tensor);
      }
    }
  }

  const Values& values() const { return values_; }

 private:
  struct TensorFile {
    Tensor tensor;
    std::string path;
  };

  // `field` reads tensor:SHAPE:PATH, int:VALUE, bool:VALUE, float:VALUE or none.
  Value parse(const Slot& expected, size_t index, std::string_view field) {
    const std::string_view kind = take_until(':', field);
    if (kind == "tensor" && expected.kind == Kind::kTensor) {
      const auto shape = parse_integers("input", take_until(':', field), 0, std::numeric_limits<int32_t>::max());
      tensors_.push_back({allocate_tensor(expected.layout, shape), std::string(field)});
      read_tensor(tensors_.back().path, tensors_.back().tensor);
      return Value::of(tensors_.back().tensor);
    }
    if (kind == "int" && expected.kind == Kind::kInt) {
      using Limits = std::numeric_limits<int64_t>;
      return Value::whole(Kind::kInt, parse_integer("input", field, Limits::min(), Limits::max()));
    }
    if (kind == "bool" && expected.kind == Kind::kBool) {
      return Value::whole(Kind::kBool, parse_integer("input", field, 0, 1));
    }
    if (kind == "float" && expected.kind == Kind::kFloat) {
      return Value::of(parse_real("input", field));
    }
    if (kind == "none" && expected.kind == Kind::kNone) {
      return {};
    }
    throw Failure("Input " + std::to_string(index) + " is of another kind than the method takes");
  }

  std::vector<TensorFile> tensors_;
  Values values_;
};

template <typename T>
void send_scalar(Connection& connection, const char* kind, T value) {
  connection.send(Reply().add("output", kind), {reinterpret_cast<const char*>(&value), sizeof value});
}

void send_output(Connection& connection, const Value& output) {
  if (output.kind == Kind::kTensor) {
    std::string reordered;
    const Reply reply = Reply().add("output", "tensor").add("shape", output.tensor.shape);
    connection.send(reply, tensor_bytes(output.tensor, reordered));
  } else if (output.kind == Kind::kInt) {
    send_scalar(connection, "int", output.integer);
  } else if (output.kind == Kind::kBool) {
    send_scalar(connection, "bool", output.integer != 0);
  } else if (output.kind == Kind::kFloat) {
    send_scalar(connection, "float", output.real);
  } else {
    connection.send(Reply().add("output", "other"));
  }
}

size_t hash_of(const Values& outputs) {
  size_t hash = 0;
  for (const Value& each : outputs) {
    if (each.kind == Kind::kTensor && each.tensor.data != nullptr) {
      hash = 31 * hash + std::hash<std::string_view>()({each.tensor.elements<char>(), each.tensor.bytes()});
    }
  }
  return hash;
}

size_t read_method(const Model& model, const Request& request) {
  return static_cast<size_t>(request.integer("method", 0, static_cast<int64_t>(model.method_count()) - 1));
}

}  // namespace

void encode(Model& model, const Request& request, Connection& connection) {
  const size_t method = read_method(model, request);
  const Inputs inputs(model.signature(method), request.list("input"));
  model.methods().set_inputs(method, inputs.values());
  const int64_t start_ns = monotonic_ns();
  model.run(method);
  const int64_t time_ns = monotonic_ns() - start_ns;
  model.keep_context();
  connection.send(Reply().add("time_ns", time_ns));
}

void execute(Model& model, const Request& request, Connection& connection) {
  const int64_t executions = request.integer("executions", 1, kMaxExecutions);
  const size_t method = read_method(model, request);
  const Inputs inputs(model.signature(method), request.list("input"));

  const bool compares = !request.list("compare").empty();
  std::map<size_t, int64_t> executions_by_hash;
  int64_t most_alike = 0;
  std::vector<int64_t> times_ns;
  Values outputs;
  for (int64_t count = 0; count < executions; ++count) {
    inputs.restore(outputs);
    model.methods().set_inputs(method, inputs.values());
    const int64_t start_ns = monotonic_ns();
    model.run(method);
    times_ns.push_back(monotonic_ns() - start_ns);
    outputs = model.methods().outputs();
    most_alike = std::max(most_alike, ++executions_by_hash[compares ? hash_of(outputs) : 0]);
  }

  for (const Value& output : outputs) {
    send_output(connection, output);
  }
  connection.send(Reply().add("times_ns", times_ns).add("differing", executions - most_alike));
}

}  // namespace execubench
