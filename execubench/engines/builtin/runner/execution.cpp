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
constexpr int64_t kNsPerS = 1000 * kNsPerMs;
constexpr int64_t kMaxDurationNs = 3600 * kNsPerS;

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

// One method on one request's inputs, again and again.
class Executions {
 public:
  Executions(Model& model, const Request& request)
      : model_(model),
        method_(read_method(model, request)),
        inputs_(model.signature(method_), request.list("input")),
        compares_(!request.list("compare").empty()) {}

  // Returns the time that it took.
  int64_t run() {
    inputs_.restore(outputs_);
    model_.methods().set_inputs(method_, inputs_.values());
    const int64_t start_ns = monotonic_ns();
    model_.run(method_);
    const int64_t time_ns = monotonic_ns() - start_ns;
    outputs_ = model_.methods().outputs();
    ++count_;
    most_alike_ = std::max(most_alike_, ++count_by_hash_[compares_ ? hash_of(outputs_) : 0]);
    return time_ns;
  }

  const Values& outputs() const { return outputs_; }
  int64_t count() const { return count_; }
  int64_t differing() const { return count_ - most_alike_; }

 private:
  Model& model_;
  const size_t method_;
  const Inputs inputs_;
  const bool compares_;
  std::map<size_t, int64_t> count_by_hash_;
  int64_t count_ = 0;
  int64_t most_alike_ = 0;
  Values outputs_;
};

void sleep_until(int64_t time_ns) {
  for (int64_t left_ns = time_ns - monotonic_ns(); left_ns > 0; left_ns = time_ns - monotonic_ns()) {
    const timespec pause{left_ns / kNsPerS, left_ns % kNsPerS};
    nanosleep(&pause, nullptr);
  }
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
  const int64_t count = request.integer("executions", 1, kMaxExecutions);
  Executions executions(model, request);
  std::vector<int64_t> times_ns;
  while (executions.count() < count) {
    times_ns.push_back(executions.run());
  }
  for (const Value& output : executions.outputs()) {
    send_output(connection, output);
  }
  connection.send(Reply().add("times_ns", times_ns).add("differing", executions.differing()));
}

void repeat(Model& model, const Request& request, Connection& connection) {
  const int64_t duration_ns = request.integer("duration_ns", 1, kMaxDurationNs);
  const int64_t period_ns = request.integer("period_ns", 0, kMaxDurationNs);
  Executions executions(model, request);
  const int64_t start_ns = monotonic_ns();
  int64_t total_ns = 0;
  int64_t frame = 0;
  do {
    total_ns += executions.run();
    // As a camera does, this offers the newest frame, and drops those that came before it.
    frame = std::max(frame + 1, period_ns == 0 ? 0 : (monotonic_ns() - start_ns) / period_ns);
    sleep_until(start_ns + frame * period_ns);
  } while (monotonic_ns() - start_ns < duration_ns);
  Reply reply = Reply().add("executions", executions.count()).add("total_ns", total_ns).add("frames", frame);
  connection.send(reply.add("differing", executions.differing()));
}

}  // namespace execubench
