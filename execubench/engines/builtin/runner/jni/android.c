// What the NDK would link into a program: its entry point, and the few names that musl's headers ask for and Android's
// C library lacks. It also takes logcat's place, so that ExecuTorch's errors reach stderr.
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

#define EXPORTED __attribute__((visibility("default")))

enum { kStandardError = 2, kWarning = 5 };

extern int main(int argc, char** argv);
extern void __libc_init(void* stack, void* unused, int (*main)(int, char**), void* arrays);
extern int* __errno(void);
extern int memcmp(const void* first, const void* second, size_t count);

void* __dso_handle = &__dso_handle;

// Android's loader has run the constructors by then, so these arrays are empty.
__attribute__((used)) static void enter(void* stack) {
  static void* none[] = {(void*)-1, NULL};
  static void* arrays[8] = {none, none, none};
  __libc_init(stack, NULL, main, arrays);
}

#ifdef __aarch64__
__asm__(".globl _start\n_start: mov x29, #0\n mov x30, #0\n mov x0, sp\n b enter");
#else
__asm__(".globl _start\n_start: xor %ebp, %ebp\n mov %rsp, %rdi\n and $-16, %rsp\n call enter");
#endif

int* __errno_location(void) {
  return __errno();
}

int bcmp(const void* first, const void* second, size_t count) {
  return memcmp(first, second, count);
}

// Android has had it only since version 9.
void* aligned_alloc(size_t alignment, size_t size) {
  void* memory = NULL;
  return posix_memalign(&memory, alignment, size) == 0 ? memory : NULL;
}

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
