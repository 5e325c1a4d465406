// What the bindings need of the CUDA runtime, in plain C++. Errors are std::runtime_error.
#pragma once

#include <string>

namespace pymonitor::cuda {

// The caller makes `device` current; launches check that it did.
struct Stream {
  int device;
  void* handle;
};

// The address at which kernels reach a block of pinned host memory.
void* device_address_of(void* pinned, int device);

// Such as "13.0". Needs no driver.
std::string toolkit_version();

}  // namespace pymonitor::cuda
