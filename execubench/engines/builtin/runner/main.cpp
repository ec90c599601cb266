// execubench's runner: `runner [LIBRARY...]`. It knows token ids, tensors and the clock, and never text.
//
// It opens the libraries, whose kernels and backends register themselves, and then answers one client's requests until
// that client disconnects. docs/engines.md describes the protocol.

#include <dlfcn.h>
#include <executorch/runtime/platform/runtime.h>

#include <memory>
#include <new>

#include "clock.h"
#include "connection.h"
#include "execution.h"
#include "failure.h"
#include "generation.h"
#include "listener.h"
#include "model.h"
#include "runtime.h"
#include "scoring.h"

namespace execubench {
namespace {

constexpr int kCannotStart = 2;

class Session {
 public:
  explicit Session(int socket) : connection_(socket) {}

  [[noreturn]] void serve() {
    for (;;) {
      try {
        answer(Request(connection_.receive()));
      } catch (const Failure& failure) {
        report(failure);
      } catch (const std::bad_alloc&) {
        report(Failure("Can't allocate memory", Error::MemoryAllocationFailed));
      }
    }
  }

 private:
  void answer(const Request& request) {
    const std::string& command = request.command();
    if (command == "status") {
      connection_.send(status());
    } else if (command == "configure") {
      model_.reset();
      configure(request);
      connection_.send(status());
    } else if (command == "rest") {
      rest();
      connection_.send(Reply());
    } else if (command == "load") {
      load(request);
    } else if (command == "reset") {
      loaded().reset();
      connection_.send(Reply());
    } else if (command == "feed") {
      feed(loaded(), request, connection_);
    } else if (command == "generate") {
      generate(loaded(), request, connection_);
    } else if (command == "score") {
      score(loaded(), request, connection_);
    } else if (command == "execute") {
      execute(loaded(), request, connection_);
    } else if (command == "encode") {
      encode(loaded(), request, connection_);
    } else if (command == "etdump") {
      connection_.send(Reply(), loaded().etdump());
    } else {
      throw Failure("The command is unknown");
    }
  }

  void load(const Request& request) {
    model_.reset();  // First, so that two models are never in memory together.
    const int64_t start_ns = monotonic_ns();
    model_ = std::make_unique<Model>(request);
    connection_.send(Reply().add("load_ns", monotonic_ns() - start_ns));
  }

  Model& loaded() {
    if (!model_) {
      throw Failure("No model is loaded");
    }
    return *model_;
  }

  void report(const Failure& failure) {
    connection_.send(Reply().add("error", failure.what()).add("code", static_cast<int64_t>(failure.code())));
  }

  Connection connection_;
  std::unique_ptr<Model> model_;
};

}  // namespace
}  // namespace execubench

int main(int argc, char** argv) {
  executorch::runtime::runtime_init();
  for (int index = 1; index < argc; ++index) {
    // Lazily, since the library of LLM kernels names torch functions that it never calls.
    if (dlopen(argv[index], RTLD_LAZY | RTLD_GLOBAL) == nullptr) {
      execubench::end_process(execubench::kCannotStart, dlerror());
    }
  }
  try {
    execubench::Session(execubench::accept_client()).serve();
  } catch (const std::exception& error) {
    execubench::end_process(execubench::kCannotStart, error.what());
  }
}
