// All that the runner needs of ExecuTorch. A build has one form of it: api/ calls the C++ API, and jni/ the library
// that Android apps ship.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "failure.h"
#include "reply.h"
#include "request.h"
#include "values.h"

namespace execubench {

// The loaded methods of a program. A method is known by its place in the request's list.
class Methods {
 public:
  virtual ~Methods() = default;

  virtual const Signature& signature(size_t method) const = 0;
  // The tensors' memory must last until the method has run.
  virtual void set_inputs(size_t method, const Values& inputs) = 0;
  // Runs a method on the inputs that were set. This is all that a latency covers.
  virtual void run(size_t method) = 0;
  // Those of the last run. The next run of that method overwrites them.
  virtual Values outputs() const = 0;
  // Loads the methods again, which is the only way to clear a recurrent state.
  virtual void reset() = 0;
  // Returns the ETDump of the runs since the last one. The request must have asked to `profile`.
  virtual std::string etdump() = 0;
};

// Reports a failure after which the library can't go on, and ends the process.
using FatalHandler = void (*)(const Failure&);

// Opens the files, whose kernels and backends register themselves.
void start_library(const std::vector<std::string>& files, FatalHandler on_fatal);

// Sets the number of threads and the backends' options. A loaded model would keep using the old thread pool.
void configure_library(const Request& request);

// Adds its threads and its backends to a status, and what it knows of the GPU.
void describe_library(Reply& status);

// Loads each `method` that the request names, of its `program`, with the weights in its `data` files.
std::unique_ptr<Methods> load_methods(const Request& request);

constexpr int64_t kMaxThreads = 1024;

}  // namespace execubench
