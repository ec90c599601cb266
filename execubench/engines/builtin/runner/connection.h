// The frames that pass between the runner and its client. ../../wire/protocol.md describes them.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "reply.h"

namespace execubench {

// A thread of its own sleeps on the socket. So the token loop learns of a cancel without a system call, and the process
// ends with the connection even in the middle of a long kernel.
class Connection {
 public:
  explicit Connection(int socket);

  // Waits for the next request, and returns its bytes.
  std::string receive();
  // Sends a reply, after any that were posted, and waits until the socket has taken them all.
  void send(const Reply& reply, std::string_view payload = {});
  // Sends as much of a reply as the socket takes at once, and keeps the rest. A slow client can't hold up a step.
  void post(const Reply& reply);

  // Whether the client has sent `cancel` since its last request.
  bool cancelled() const { return cancelled_; }
  // Whether the client has sent `batch` since its last request.
  bool batching() const { return batching_; }

 private:
  [[noreturn]] void read_requests();
  void read_exactly(void* destination, size_t size) const;
  void append_frame(const Reply& reply, uint64_t payload_bytes);
  void write_all(std::string_view bytes) const;

  const int socket_;
  std::string unsent_;
  std::atomic<bool> cancelled_{false};
  std::atomic<bool> batching_{false};
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::optional<std::string> request_;
};

// Ends the process without running destructors. Those of the libraries' torch objects would crash: see torch_stub.c.
[[noreturn]] void end_process(int code, const char* reason = nullptr);

}  // namespace execubench
