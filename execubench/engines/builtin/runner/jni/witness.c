// A Vulkan loader that passes every call to the real one, which $EXECUBENCH_VULKAN names, and counts what the GPU gets.
//
// It declares the little of Vulkan that it reads, so that it needs no headers.
#include "witness.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define EXPORTED __attribute__((visibility("default")))

enum { kInstanceCreateInfo = 1, kDeviceLost = -4, kCpuDevice = 4, kStandardError = 2 };

typedef void* Handle;
typedef void* Lookup(Handle owner, const char* name);

typedef struct {
  int32_t type;
  const void* next;
  int64_t bytes;
} AllocateInfo;

typedef struct {
  uint32_t api_version;
  uint32_t driver_version;
  uint32_t vendor;
  uint32_t device;
  int32_t device_type;
  char name[256];
  int64_t rest[128];
} Properties;

typedef struct Block {
  Handle memory;
  int64_t bytes;
  struct Block* next;
} Block;

static Lookup* real_instance_lookup;
static Lookup* real_device_lookup;
static int (*real_create_device)(Handle gpu, const void* info, const void* allocator, Handle* device);
static void (*real_properties)(Handle gpu, Properties* properties);
static int (*real_allocate)(Handle device, const AllocateInfo* info, const void* allocator, Handle* memory);
static void (*real_release)(Handle device, Handle memory, const void* allocator);
static int (*real_pipelines)(Handle, Handle cache, uint32_t count, const void* infos, const void* allocator, Handle*);
static int (*real_submit)(Handle queue, uint32_t count, const void* infos, Handle fence);
static int (*real_wait)(Handle device, uint32_t count, const Handle* fences, uint32_t all, uint64_t timeout_ns);

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static GpuReading seen;
static Block* blocks;
static int64_t live_bytes;

static int64_t now_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void count(int64_t* counter, int64_t amount) {
  pthread_mutex_lock(&mutex);
  *counter += amount;
  pthread_mutex_unlock(&mutex);
}

// The library's own report of an error can be a bare assertion.
static int logged(int result, const char* function) {
  if (result < 0) {
    const char* meaning = result == kDeviceLost ? "The GPU was lost" : "Vulkan failed";
    dprintf(kStandardError, "E %s: %s gave %d\n", meaning, function, result);
  }
  return result;
}

static int on_create_device(Handle gpu, const void* info, const void* allocator, Handle* device) {
  Properties properties;
  real_properties(gpu, &properties);
  pthread_mutex_lock(&mutex);
  memcpy(seen.name, properties.name, sizeof seen.name - 1);
  seen.is_software = properties.device_type == kCpuDevice;
  seen.driver_version = properties.driver_version;
  pthread_mutex_unlock(&mutex);
  return logged(real_create_device(gpu, info, allocator, device), "vkCreateDevice");
}

static int on_allocate(Handle device, const AllocateInfo* info, const void* allocator, Handle* memory) {
  const int result = real_allocate(device, info, allocator, memory);
  Block* block = result == 0 ? malloc(sizeof *block) : NULL;
  if (block != NULL) {
    pthread_mutex_lock(&mutex);
    *block = (Block){*memory, info->bytes, blocks};
    blocks = block;
    live_bytes += info->bytes;
    seen.peak_bytes = live_bytes > seen.peak_bytes ? live_bytes : seen.peak_bytes;
    pthread_mutex_unlock(&mutex);
  }
  return logged(result, "vkAllocateMemory");
}

static void on_release(Handle device, Handle memory, const void* allocator) {
  pthread_mutex_lock(&mutex);
  for (Block** link = &blocks; *link != NULL; link = &(*link)->next) {
    Block* block = *link;
    if (block->memory == memory) {
      live_bytes -= block->bytes;
      *link = block->next;
      free(block);
      break;
    }
  }
  pthread_mutex_unlock(&mutex);
  real_release(device, memory, allocator);
}

static int on_pipelines(Handle device, Handle cache, uint32_t number, const void* infos, const void* allocator,
                        Handle* pipelines) {
  count(&seen.pipelines, number);
  return logged(real_pipelines(device, cache, number, infos, allocator, pipelines), "vkCreateComputePipelines");
}

static int on_submit(Handle queue, uint32_t number, const void* infos, Handle fence) {
  count(&seen.submits, 1);
  return logged(real_submit(queue, number, infos, fence), "vkQueueSubmit");
}

static int on_wait(Handle device, uint32_t number, const Handle* fences, uint32_t all, uint64_t timeout_ns) {
  const int64_t start_ns = now_ns();
  const int result = real_wait(device, number, fences, all, timeout_ns);
  count(&seen.wait_ns, now_ns() - start_ns);
  return logged(result, "vkWaitForFences");
}

static void* on_device_lookup(Handle device, const char* name);

// Returns the witness's function in place of the real one, where it has one.
static void* watched(const char* name, void* real) {
#define WATCH(vulkan_name, function)                    \
  if (real != NULL && strcmp(name, vulkan_name) == 0) { \
    memcpy(&real_##function, &real, sizeof real);       \
    return (void*)on_##function;                        \
  }
  WATCH("vkGetDeviceProcAddr", device_lookup)
  WATCH("vkCreateDevice", create_device)
  WATCH("vkAllocateMemory", allocate)
  WATCH("vkFreeMemory", release)
  WATCH("vkCreateComputePipelines", pipelines)
  WATCH("vkQueueSubmit", submit)
  WATCH("vkWaitForFences", wait)
  return real;
}

static void* on_device_lookup(Handle device, const char* name) {
  return watched(name, real_device_lookup(device, name));
}

static int has_a_loader(void) {
  const char* file = getenv("EXECUBENCH_VULKAN");
  void* loader = real_instance_lookup == NULL && file != NULL ? dlopen(file, RTLD_NOW) : NULL;
  if (loader != NULL) {
    real_instance_lookup = (Lookup*)dlsym(loader, "vkGetInstanceProcAddr");
  }
  return real_instance_lookup != NULL;
}

static void* on_instance_lookup(Handle instance, const char* name) {
  if (!has_a_loader()) {
    return NULL;
  }
  if (strcmp(name, "vkGetInstanceProcAddr") == 0) {
    return (void*)on_instance_lookup;
  }
  if (strcmp(name, "vkCreateDevice") == 0) {
    real_properties = (void (*)(Handle, Properties*))real_instance_lookup(instance, "vkGetPhysicalDeviceProperties");
  }
  return watched(name, real_instance_lookup(instance, name));
}

EXPORTED void* vkGetInstanceProcAddr(Handle instance, const char* name) {
  return on_instance_lookup(instance, name);
}

EXPORTED int execubench_count_gpus(void) {
  const int32_t info[16] = {kInstanceCreateInfo};
  Handle instance = NULL;
  int (*create)(const void*, const void*, Handle*) =
      has_a_loader() ? real_instance_lookup(NULL, "vkCreateInstance") : NULL;
  if (create == NULL || create(info, NULL, &instance) != 0) {
    return 0;
  }
  int (*enumerate)(Handle, uint32_t*, Handle*) = real_instance_lookup(instance, "vkEnumeratePhysicalDevices");
  void (*destroy)(Handle, const void*) = real_instance_lookup(instance, "vkDestroyInstance");
  uint32_t number = 0;
  enumerate(instance, &number, NULL);
  destroy(instance, NULL);
  return (int)number;
}

EXPORTED void execubench_read_gpu(GpuReading* reading) {
  pthread_mutex_lock(&mutex);
  *reading = seen;
  pthread_mutex_unlock(&mutex);
}
