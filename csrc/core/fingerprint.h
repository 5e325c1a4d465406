// What a step records so that two runs can be compared. pymonitor/diff compares them.
//
// Note [Signed sum]
// A norm cannot see a flipped sign or a permutation, and a plain sum is 0 for the gradient of any
// layer under a softmax. So each scalar gets a sign by its place in memory. The difference of two
// such sums is about as large as the norm of the two tensors' difference. A sum is kept as a share
// of its tensor's norm, its *direction*, which neither a loss scale nor clipping changes.
#pragma once

#include <string.h>

#include "core/tensor_span.h"

namespace pymonitor {

// The signs repeat, so that torch's operators can fold a tensor onto one period of them.
constexpr int64_t kSignPeriod = 1 << 16;
// The period over the golden ratio, so that no length of a row falls in step with the signs.
constexpr uint32_t kSignStride = 40503u << 16;

// It is 1 << 31 for a minus, and otherwise 0.
PM_HOST_DEVICE uint32_t sign_at(uint32_t scalar) { return scalar * kSignStride & 1u << 31; }

PM_HOST_DEVICE double direction_of(double signed_sum, double norm) {
  const double direction = signed_sum / norm;
  return is_finite(direction) ? direction : 0;
}

// Each field is a whole number that adds up over micro-batches and ranks, or else kUnknown.
struct BatchDigest {
  static constexpr double kUnknown = -HUGE_VAL;

  double contents;
  double indices;
  double bytes;
};

// One tensor in a record, as two floats. An absent one has a negative norm.
PM_HOST_DEVICE Word pack_tensor(double norm, double direction, int64_t nonfinite) {
  const float pair[2] = {nonfinite == kAbsent ? -1 : static_cast<float>(norm),
                         static_cast<float>(direction)};
  Word word;
  memcpy(&word, pair, sizeof(Word));
  return word;
}

struct FingerprintInputs {
  double* directions;  // one for each gradient, or null for no fingerprint
  BatchDigest batch;
  // Weights and tensors of the optimizer's state, as this rank holds them.
  int64_t state_tensors;
  const double* state_norms;
  const int64_t* state_nonfinite;
  const double* state_directions;
};

}  // namespace pymonitor
