#pragma once

#include <vector>

#include "cuda/judge.h"

namespace pymonitor::cuda {

// A running statistic and its two copies. All are aligned to 2 bytes, and `bytes` is even.
struct Saved {
  void* live;
  void* copy;
  void* earlier;
  int64_t bytes;
};

// Queues the copies: back into the live tensors if the verdict says so, else out of them.
void settle(const std::vector<Saved>& pairs, const DeviceVerdict* verdict, Stream stream);

}  // namespace pymonitor::cuda
