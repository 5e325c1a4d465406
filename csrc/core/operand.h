#pragma once

#include "core/portability.h"

namespace pymonitor {

// A number that the host knows, or the address of one that the device will have by then.
struct Operand {
  double value;
  const void* address;
  bool is_float32;

  PM_HOST_DEVICE double read() const {
    if (!address) return value;
    return is_float32 ? *static_cast<const float*>(address) : *static_cast<const double*>(address);
  }
};

}  // namespace pymonitor
