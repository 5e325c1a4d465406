// A factor on the scheduled learning rates, which leaves the schedule its shape.
#pragma once

#include "core/portability.h"

namespace pymonitor {

// See Note [State is plain words]. It is saved in checkpoints.
struct RateLimit {
  double cut;        // what the scheduled rates are divided by, or 0 before there is a limit
  double ceiling;    // on the highest rate that is used, or 0
  double jump;       // the sudden rise of the schedule that `cut` makes up for, or 0
  double scheduled;  // the highest group's, on the latest step

  // No decay drops this far at once, so the user has corrected the rate.
  static constexpr double kCorrection = 20;
  // A drop undoes a jump if it is this share of it, and more than a decay makes in one step.
  static constexpr double kUndoneShare = 0.5, kLeastUndoing = 2;

  PM_HOST_DEVICE double factor() const { return cut > 1 ? 1 / cut : 1; }

  // `rate` is 0 if it is not known.
  PM_HOST_DEVICE void follow(double rate) {
    if (!(rate > 0 && is_finite(rate))) return;
    const double drop = scheduled / rate;
    const bool undoes_jump = jump > 0 && drop >= fmax(kLeastUndoing, kUndoneShare * jump);
    if (drop >= kCorrection || undoes_jump) {
      cut /= drop;
      jump = 0;
    }
    if (ceiling > 0) cut = fmax(cut, rate / ceiling);
    scheduled = rate;
  }

  PM_HOST_DEVICE void divide(double divisor) {
    cut = fmax(cut, 1.0) * divisor;
    ceiling = scheduled / cut;
  }

  PM_HOST_DEVICE void hold_to(double rate) {
    if (rate > 0 && scheduled * factor() > rate) divide(scheduled * factor() / rate);
  }
};

}  // namespace pymonitor
