// execubench's runner: `runner [LIBRARY...]`. It knows token ids, tensors and the clock, and never text.
//
// It opens the libraries, whose kernels and backends register themselves, and then answers one client's requests until
// that client disconnects. ../../wire/protocol.md describes the protocol.

#include <memory>
#include <new>

#include "clock.h"
#include "connection.h"
#include "execution.h"
#include "failure.h"
#include "generation.h"
#include "library.h"
#include "listener.h"
#include "model.h"
#include "process.h"
#include "scoring.h"

namespace execubench {
namespace {

constexpr int kCannotGoOn = 1;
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
        report(Failure("Can't allocate memory", kMemoryAllocationFailed));
      }
    }
  }

  void report(const Failure& failure, bool quits = false) {
    connection_.send(Reply().add("error", failure.what()).add("code", failure.code()).add("quits", quits));
  }

 private:
  void answer(const Request& request) {
    const std::string& command = request.command();
    if (command == "status") {
      connection_.send(status().add("first_run_ns", model_ ? model_->first_run_ns() : 0));
    } else if (command == "configure") {
      model_.reset();
      configure_library(request);
      connection_.send(status());
    } else if (command == "rest") {
      rest();
      connection_.send(Reply());
    } else if (command == "evict") {
      connection_.send(evict(request));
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
    } else if (command == "repeat") {
      repeat(loaded(), request, connection_);
    } else if (command == "encode") {
      encode(loaded(), request, connection_);
    } else if (command == "etdump") {
      connection_.send(Reply(), loaded().methods().etdump());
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

  Connection connection_;
  std::unique_ptr<Model> model_;
};

Session* current_session = nullptr;

[[noreturn]] void end_after(const Failure& failure) {
  if (current_session != nullptr) {
    current_session->report(failure, true);
  }
  end_process(current_session != nullptr ? kCannotGoOn : kCannotStart, failure.what());
}

}  // namespace
}  // namespace execubench

int main(int argc, char** argv) {
  try {
    execubench::become_killable();
    execubench::start_library({argv + 1, argv + argc}, execubench::end_after);
    execubench::Session session(execubench::accept_client());
    execubench::current_session = &session;
    session.serve();
  } catch (const std::exception& error) {
    execubench::end_process(execubench::kCannotStart, error.what());
  }
}
