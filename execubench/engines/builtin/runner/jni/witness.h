// What the witness, which lies between the library and Vulkan's loader, tells the runner.
#pragma once

#include <stdint.h>

// ExecuTorch asks for this name first.
static const char kWitnessFile[] = "libvulkan.so.1";

typedef struct {
  // Of the GPU that the library has opened. Empty until it has.
  char name[256];
  int64_t is_software;
  int64_t driver_version;
  // The most that the library had allocated at once. The driver's own memory is not in it.
  int64_t peak_bytes;
  int64_t pipelines;
  int64_t submits;
  int64_t wait_ns;
} GpuReading;

typedef int CountGpus(void);
typedef void ReadGpu(GpuReading* reading);
