// As much of CUDA as csrc/cuda uses, for a C++ compiler. Each CUDA thread runs as a fiber.
#pragma once

#include <stddef.h>
#include <string.h>

#include <functional>
#include <tuple>

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
// Blocks run one after another, so each finds what the last one left, as it may on a GPU.
#define __shared__ static

#define CUDART_VERSION 0

struct dim3 {
  dim3(unsigned count = 1) : x(count) {}
  unsigned x;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

extern dim3 threadIdx;
extern dim3 blockIdx;

void __syncthreads();
long long __shfl_down_sync(unsigned mask, long long value, unsigned distance);

// Fibers share one processor's view of memory, so a missing fence cannot show here.
inline void __threadfence_system() {}

template <typename T>
T __ldg(const T* address) {
  return *address;
}

inline float __uint_as_float(unsigned bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorInsufficientDriver };
using cudaStream_t = struct CUstream_st*;

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  cudaStream_t stream;
};

cudaError_t cudaGetDevice(int* device);
cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaHostGetDevicePointer(void** device, void* host, unsigned flags);

namespace simt {
cudaError_t launch(const cudaLaunchConfig_t& config, std::function<void()> thread_body);
}

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  // Copied at the launch, as CUDA does.
  const std::tuple<Parameters...> copied(arguments...);
  return simt::launch(*config, [kernel, copied] { std::apply(kernel, copied); });
}
