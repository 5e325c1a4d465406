#pragma once

#include <vector>

#include "core/tensor_span.h"
#include "cuda/judge.h"

namespace pymonitor::cuda {

// A floating-point buffer and its copy, which are adjacent elements in the same order.
struct SavedBuffer {
  void* live;
  void* copy;  // null if there is no room for one
  int64_t elements;
  Scalar scalar;
  bool is_due;  // to be saved
};

// Queues what `repair` in pymonitor/model/buffers.py does if the verdict is a skip, and then the
// saving of the buffers that are due.
void repair(const std::vector<SavedBuffer>& buffers, const DeviceVerdict* verdict, Stream stream);

}  // namespace pymonitor::cuda
