// The occasional look at the weights, before and after an update. It gives their norms, the
// updates' sizes, the updates that round to nothing, and the drift between ranks.
#pragma once

#include "core/portability.h"

namespace pymonitor {

struct WeightChecks {
  bool norms;     // reads every weight before the update
  bool ratios;    // and again after it
  bool rounding;  // follows a few elements of each through it

  PM_HOST_DEVICE bool any() const { return norms || rounding; }
};

struct WeightSchedule {
  // Often enough to see a mistake twice within 20 steps.
  static constexpr int64_t kOften = 10;

  bool has_replicas;
  bool has_16_bit_weights;

  PM_HOST_DEVICE static bool is_sampled(int64_t step) { return step < 3 || step % 100 == 0; }

  PM_HOST_DEVICE WeightChecks at(int64_t step) const {
    if (is_sampled(step)) return {true, true, true};
    const bool is_due = step % kOften == 0;
    return {is_due && has_replicas, false, is_due && has_16_bit_weights};
  }
};

// Of one parameter, as pymonitor/backends/weight_stats.py reads it.
struct WeightStats {
  static constexpr double kNotRead = -1;

  double squares;         // over all ranks' shards, or kNotRead
  double own_squares;     // over the elements that were sketched here
  double update_squares;  // over the same, or kNotRead
  // The sum of the sketch. The ranks replace it by how far their sums are apart.
  double fingerprint;
  double gradient;          // the sum of its magnitudes, estimated from the probes
  double unmoved_gradient;  // the part of that on elements which the update left as they were
};

}  // namespace pymonitor
