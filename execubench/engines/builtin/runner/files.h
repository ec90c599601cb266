// Files, by the calls of POSIX alone. The C++ library's streams would need more of Android's C library than is
// reviewed.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <string>

namespace execubench {

// One that can't be opened reads as empty.
class InputFile {
 public:
  explicit InputFile(const std::string& path) : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC)) {}
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile() {
    if (is_open()) {
      close(descriptor_);
    }
  }

  bool is_open() const { return descriptor_ >= 0; }
  int descriptor() const { return descriptor_; }

  // Returns how many bytes it read, which are fewer only at the end of the file.
  size_t read_into(void* destination, size_t size) const {
    size_t done = 0;
    while (is_open() && done < size) {
      const ssize_t count = read(descriptor_, static_cast<char*>(destination) + done, size - done);
      if (count > 0) {
        done += static_cast<size_t>(count);
      } else if (count == 0 || errno != EINTR) {
        break;
      }
    }
    return done;
  }

  std::string read_rest() const {
    std::string text;
    char block[4096];
    while (const size_t count = read_into(block, sizeof block)) {
      text.append(block, count);
    }
    return text;
  }

 private:
  const int descriptor_;
};

}  // namespace execubench
