#pragma once

#include <cuda_runtime.h>

#include "core/portability.h"
#include "cuda/runtime.h"

namespace pymonitor::cuda {

constexpr int kThreads = 256;

// Note [Arguments by value]
// The host runs many steps ahead of the device, and a graph replays a launch for ever. So whatever
// a kernel needs from the host travels in its parameters, which the launch copies, and never in a
// staging buffer. Every toolkit allows this much.
constexpr size_t kParameterBytes = 4096;

void check(cudaError_t status, const char* action);
void require_current(int device);

// cudaLaunchKernelEx and not <<<>>>, so that a C++ compiler can build these sources for tests/simt.
template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), const char* action, int64_t blocks, Stream stream,
            const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ...) + 8 * sizeof...(Parameters) <= kParameterBytes);
  if (blocks == 0) return;
  require_current(stream.device);
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(kThreads);
  config.stream = static_cast<cudaStream_t>(stream.handle);
  check(cudaLaunchKernelEx(&config, kernel, arguments...), action);
}

}  // namespace pymonitor::cuda
