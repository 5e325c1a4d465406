#pragma once

#include <string.h>

#include "cuda/launch.cuh"

namespace pymonitor::cuda {

constexpr int kWarpSize = 32;
constexpr int kWarps = kThreads / kWarpSize;

template <typename Struct>
__device__ __forceinline__ Struct shuffle_down(const Struct& value, int distance) {
  long long words[kWordsIn<Struct>];
  memcpy(words, &value, sizeof(Struct));
  for (long long& word : words) word = __shfl_down_sync(0xffffffff, word, distance);
  Struct received;
  memcpy(&received, words, sizeof(Struct));
  return received;
}

// Merges every thread's `value` and gives all of them the result. The order is fixed, so the
// result is the same on every run, which atomics would not give.
template <typename Struct>
__device__ __forceinline__ Struct merge_over_block(Struct value) {
  __shared__ Struct of_warp[kWarps];
  __shared__ Struct of_block;
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value.merge(shuffle_down(value, distance));
  }
  if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < kWarps; ++warp) value.merge(of_warp[warp]);
    of_block = value;
  }
  __syncthreads();
  return of_block;
}

}  // namespace pymonitor::cuda
