#pragma once

// Everything in core/ is compiled for the host and for the device, so both decide alike.
#ifdef __CUDACC__
#define PM_HOST_DEVICE __host__ __device__ inline
#else
#define PM_HOST_DEVICE inline
#endif

#include <math.h>
#include <stdint.h>

namespace pymonitor {

// Note [State is plain words]
// State and records live in torch tensors and are copied between host and device as bytes. So
// their structs hold only 8-byte fields, and all zeros is the state before the first step.
using Word = int64_t;

template <typename Struct>
constexpr int64_t kWordsIn = sizeof(Struct) / sizeof(Word);

// False for NaN too. Spelled out because host and device disagree on where isfinite lives.
PM_HOST_DEVICE bool is_finite(double value) { return fabs(value) < HUGE_VAL; }

}  // namespace pymonitor
