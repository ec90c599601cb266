#include "connection.h"

#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <thread>
#include <utility>

namespace execubench {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "Sizes and tensors are sent as they lie in memory");

constexpr uint32_t kMaxRequestBytes = 16 << 20;
constexpr int kBadClient = 3;

template <typename T>
void append_bytes(std::string& bytes, T value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

}  // namespace

Connection::Connection(int socket) : socket_(socket) {
  std::thread([this] { read_requests(); }).detach();
}

std::string Connection::receive() {
  std::unique_lock lock(mutex_);
  arrived_.wait(lock, [this] { return request_.has_value(); });
  return *std::exchange(request_, std::nullopt);
}

void Connection::send(const Reply& reply, std::string_view payload) {
  append_frame(reply, payload.size());
  write_all(unsent_);
  unsent_.clear();
  write_all(payload);
}

void Connection::post(const Reply& reply) {
  append_frame(reply, 0);
  const ssize_t sent = ::send(socket_, unsent_.data(), unsent_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent > 0) {
    unsent_.erase(0, static_cast<size_t>(sent));
  }
}

void Connection::read_requests() {
  for (;;) {
    uint32_t size = 0;
    read_exactly(&size, sizeof size);
    if (size > kMaxRequestBytes) {
      end_process(kBadClient, "A request is over 16 MiB");
    }
    std::string bytes(size, '\0');
    read_exactly(bytes.data(), size);

    const std::string_view command = bytes.c_str();
    if (command == "cancel") {
      cancelled_ = true;
    } else if (command == "batch") {
      batching_ = true;
    } else {
      const std::lock_guard lock(mutex_);
      if (request_) {
        end_process(kBadClient, "A request came before the last was answered");
      }
      cancelled_ = false;
      batching_ = false;
      request_ = std::move(bytes);
      arrived_.notify_one();
    }
  }
}

void Connection::read_exactly(void* destination, size_t size) const {
  for (size_t done = 0; done < size;) {
    const ssize_t received = recv(socket_, static_cast<char*>(destination) + done, size - done, 0);
    if (received > 0) {
      done += static_cast<size_t>(received);
    } else if (received == 0 || errno != EINTR) {
      end_process(0);
    }
  }
}

void Connection::append_frame(const Reply& reply, uint64_t payload_bytes) {
  const std::string json = reply.json();
  append_bytes(unsent_, static_cast<uint32_t>(json.size()));
  append_bytes(unsent_, payload_bytes);
  unsent_ += json;
}

void Connection::write_all(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t sent = ::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent >= 0) {
      bytes.remove_prefix(static_cast<size_t>(sent));
    } else if (errno != EINTR) {
      end_process(0);
    }
  }
}

void end_process(int code, const char* reason) {
  if (reason != nullptr) {
    dprintf(STDERR_FILENO, "E %s\n", reason);
  }
  _exit(code);
}

}  // namespace execubench
