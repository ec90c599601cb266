// Takes logcat's place, so that ExecuTorch's errors reach stderr.

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define EXPORTED __attribute__((visibility("default")))

enum { kStandardError = 2, kWarning = 5 };

// A line starts with its level, as in the log of a build for Linux.
EXPORTED int __android_log_vprint(int level, const char* tag, const char* format, va_list arguments) {
  char text[2048];
  if (level < kWarning) {
    return 0;
  }
  vsnprintf(text, sizeof text, format, arguments);
  return dprintf(kStandardError, "%c %s: %s\n", level == kWarning ? 'W' : 'E', tag, text);
}

EXPORTED int __android_log_print(int level, const char* tag, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const int result = __android_log_vprint(level, tag, format, arguments);
  va_end(arguments);
  return result;
}

EXPORTED int __android_log_write(int level, const char* tag, const char* text) {
  return __android_log_print(level, tag, "%s", text);
}

EXPORTED void __android_log_assert(const char* condition, const char* tag, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  if (format != NULL) {
    __android_log_vprint(kWarning + 1, tag, format, arguments);
  }
  va_end(arguments);
  __android_log_print(kWarning + 1, tag, "An assertion failed: %s", condition != NULL ? condition : "");
  abort();
}
