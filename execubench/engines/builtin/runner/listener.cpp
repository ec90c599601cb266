#include "listener.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <string>

#include "clock.h"
#include "failure.h"
#include "files.h"

namespace execubench {
namespace {

// The name and the protocol's version. execubench also looks for this text to recognise a runner's file.
constexpr char kAnnouncement[] = "execubench-runner 1 port=%d key=%s\n";
constexpr int64_t kClientWaitNs = 60'000 * kNsPerMs;
constexpr int64_t kKeyWaitNs = 5'000 * kNsPerMs;
constexpr int kBacklog = 8;

// The key is made here, so that it is in no command line, variable or file.
std::string new_key() {
  std::array<char, 16> bytes{};
  if (InputFile("/dev/urandom").read_into(bytes.data(), bytes.size()) != bytes.size()) {
    throw Failure("Can't read /dev/urandom");
  }
  constexpr char kDigits[] = "0123456789abcdef";
  std::string key;
  for (const char byte : bytes) {
    key += kDigits[(byte >> 4) & 0xf];
    key += kDigits[byte & 0xf];
  }
  return key;
}

bool wait_until_readable(int descriptor, int64_t deadline_ns) {
  const int64_t left_ms = (deadline_ns - monotonic_ns()) / kNsPerMs;
  pollfd wanted{descriptor, POLLIN, 0};
  return left_ms > 0 && poll(&wanted, 1, static_cast<int>(left_ms)) == 1;
}

// Reads as many bytes as the key has, whatever they are, so that the time taken gives none of it away.
bool sends_key(int client, const std::string& key, int64_t deadline_ns) {
  int difference = 0;
  for (const char expected : key) {
    char received = 0;
    if (!wait_until_readable(client, deadline_ns) || recv(client, &received, 1, 0) != 1) {
      return false;
    }
    difference |= received ^ expected;
  }
  return difference == 0;
}

}  // namespace

int accept_client() {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  socklen_t length = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  if (listener < 0 || bind(listener, generic, length) != 0 || listen(listener, kBacklog) != 0 ||
      getsockname(listener, generic, &length) != 0) {
    throw Failure(std::string("Can't listen on loopback: ") + std::strerror(errno));
  }

  const std::string key = new_key();
  dprintf(STDOUT_FILENO, kAnnouncement, ntohs(address.sin_port), key.c_str());

  const int64_t deadline_ns = monotonic_ns() + kClientWaitNs;
  while (wait_until_readable(listener, deadline_ns)) {
    const int client = accept(listener, nullptr, nullptr);
    if (client < 0) {
      continue;
    }
    if (sends_key(client, key, std::min(deadline_ns, monotonic_ns() + kKeyWaitNs))) {
      const int on = 1;
      setsockopt(client, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
      close(listener);
      return client;
    }
    close(client);
  }
  throw Failure("No client sent the key in time");
}

}  // namespace execubench
