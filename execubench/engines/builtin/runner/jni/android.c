// What the NDK would link into a program: its entry point, and the few names that musl's headers ask for and Android's
// C library lacks.
#include <stddef.h>
#include <stdlib.h>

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
