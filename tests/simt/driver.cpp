// The emulated device's queue of launches, and the rest of its runtime.
#include <cuda_runtime.h>
#include <simt.h>

#include <map>

#include "grid.h"

namespace {

struct Launch {
  cudaLaunchConfig_t config;
  std::function<void()> thread_body;
};

std::map<int64_t, Launch> deferred;
int64_t launches = 0;
int thread_order = 0;
int current_device = 0;
bool defers = false;
bool driver_is_too_old = false;
cudaStream_t last_stream = nullptr;

}  // namespace

cudaError_t simt::launch(const cudaLaunchConfig_t& config, std::function<void()> thread_body) {
  if (config.gridDim.x == 0 || config.gridDim.x > INT32_MAX) return cudaErrorInvalidConfiguration;
  last_stream = config.stream;
  if (defers) {
    deferred[launches] = {config, std::move(thread_body)};
  } else {
    run_grid(config.gridDim.x, config.blockDim.x, thread_body, thread_order);
  }
  ++launches;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return driver_is_too_old ? cudaErrorInsufficientDriver : cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInsufficientDriver ? "the driver is too old" : "invalid configuration";
}

cudaError_t cudaHostGetDevicePointer(void** device, void* host, unsigned) {
  *device = host;
  return cudaSuccess;
}

void simt_run(int64_t launch) {
  const Launch& found = deferred.at(launch);
  simt::run_grid(found.config.gridDim.x, found.config.blockDim.x, found.thread_body, thread_order);
}

void simt_set_order(int order) { thread_order = order; }
void simt_defer(int is_deferring) { defers = is_deferring; }
int64_t simt_launches() { return launches; }
uintptr_t simt_last_stream() { return reinterpret_cast<uintptr_t>(last_stream); }
void simt_set_current_device(int device) { current_device = device; }
void simt_set_driver_too_old(int is_too_old) { driver_is_too_old = is_too_old; }
