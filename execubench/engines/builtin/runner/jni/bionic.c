// Android's C library on Linux, for x86-64: the functions in which it differs from glibc. All others go straight to
// glibc, through the stubs that the build writes for the names that the libraries ask for.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <locale.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// The build looks for this macro.
#define ANDROID(name) android_##name

// Each stub jumps through its target, which is at first a call of `stop_at_missing` with its name.
typedef struct {
  const char* name;
  void* target;
} Forward;

extern Forward forwards[];

void stop_at_missing(const char* name) {
  fprintf(stderr, "E The library calls %s, which this system's C library lacks\n", name);
  abort();
}

__attribute__((constructor)) static void find_in_glibc(void) {
  void* glibc = dlopen("libm.so.6", RTLD_NOW);  // A search of it goes on in libc.
  for (Forward* each = forwards; each->name != NULL; ++each) {
    void* found = dlsym(glibc, each->name);
    each->target = found != NULL ? found : each->target;
  }
}

// glibc leaves a program's constructors to its own start file.
void ANDROID(__libc_init)(long* stack, void* unused, int (*main)(int, char**)) {
  (void)unused;
  int (*start)(int (*)(int, char**), int, char**, void*, void*, void*, void*) =
      dlvsym(RTLD_DEFAULT, "__libc_start_main", "GLIBC_2.34");
  if (start == NULL) {
    stop_at_missing("__libc_start_main of glibc 2.34");
  }
  start(main, (int)stack[0], (char**)stack + 1, NULL, NULL, NULL, stack);
}

int* ANDROID(__errno)(void) {
  return &errno;
}

void ANDROID(__assert2)(const char* file, int line, const char* function, const char* condition) {
  fprintf(stderr, "E %s:%d: %s: %s does not hold\n", file, line, function, condition);
  abort();
}

void ANDROID(android_set_abort_message)(const char* message) {
  fprintf(stderr, "E %s\n", message);
}

int ANDROID(__system_property_get)(const char* name, char* value) {
  (void)name;
  *value = '\0';
  return 0;
}

size_t ANDROID(__strlen_chk)(const char* text) {
  return strlen(text);
}

char* ANDROID(__strchr_chk)(const char* text, int wanted) {
  return strchr(text, wanted);
}

char* ANDROID(__strrchr_chk)(const char* text, int wanted) {
  return strrchr(text, wanted);
}

ssize_t ANDROID(__write_chk)(int descriptor, const void* bytes, size_t count) {
  return write(descriptor, bytes, count);
}

char* ANDROID(__gnu_strerror_r)(int code, char* buffer, size_t size) {
  return strerror_r(code, buffer, size);
}

int ANDROID(strerror_r)(int code, char* buffer, size_t size) {
  snprintf(buffer, size, "%s", strerror(code));
  return 0;
}

locale_t ANDROID(newlocale)(void) {
  return newlocale(LC_ALL_MASK, "C", NULL);
}

long ANDROID(sysconf)(int name) {
  enum { kPageSize = 39, kPageSizeToo = 40, kProcessors = 96, kProcessorsOnline = 97 };
  if (name == kPageSize || name == kPageSizeToo) {
    return sysconf(_SC_PAGESIZE);
  }
  return name == kProcessors || name == kProcessorsOnline ? sysconf(_SC_NPROCESSORS_ONLN) : -1;
}

// The standard streams are an array of such records there.
char android_streams[3][152];
void* android_stdin = android_streams[0];
void* android_stdout = android_streams[1];
void* android_stderr = android_streams[2];
__asm__(".symver android_streams, __sF@LIBC");
__asm__(".symver android_stdin, stdin@LIBC");
__asm__(".symver android_stdout, stdout@LIBC");
__asm__(".symver android_stderr, stderr@LIBC");

static FILE* stream_of(void* given) {
  return given == android_stdin ? stdin : given == android_stdout ? stdout : given == android_stderr ? stderr : given;
}

int ANDROID(fflush)(void* stream) {
  return fflush(stream_of(stream));
}

int ANDROID(fputc)(int character, void* stream) {
  return fputc(character, stream_of(stream));
}

int ANDROID(fputs)(const char* text, void* stream) {
  return fputs(text, stream_of(stream));
}

size_t ANDROID(fwrite)(const void* items, size_t size, size_t count, void* stream) {
  return fwrite(items, size, count, stream_of(stream));
}

int ANDROID(vfprintf)(void* stream, const char* format, va_list arguments) {
  return vfprintf(stream_of(stream), format, arguments);
}

int ANDROID(fprintf)(void* stream, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const int count = vfprintf(stream_of(stream), format, arguments);
  va_end(arguments);
  return count;
}

int ANDROID(setvbuf)(void* stream, char* buffer, int mode, size_t size) {
  return setvbuf(stream_of(stream), buffer, mode, size);
}
