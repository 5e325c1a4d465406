// Sound data on a model that has become too sharp for its rate. Once that shows, every step is
// held down for a while, since the blow-up comes from the steps before the large one.
#pragma once

#include "core/damage.h"

namespace pymonitor::rule {

// A loss that cannot go below its floor has a curvature of at least norm^2 / (2 height). So the
// fall that a step of SGD predicts, over the height, is at most twice the rate times the curvature.
// Beyond 2 the step passes the minimum, and beyond 4 it diverges unless momentum carries it.
constexpr double kOvershoots = 2;
constexpr double kDiverges = 4;
constexpr double kHarmfulShare = 0.5;  // of the weights' norm
constexpr double kRuinousShare = 3;    // nothing learned would outlast it, whatever the batch
constexpr double kCappedShare = 0.075;
// A hard or heavily weighted batch raises its loss at least as much as its norm. A cliff does not.
// SGD has the overshoot for proof, and needs less of this.
constexpr double kCliffUnderSgd = 3;
constexpr double kCliff = 8;
constexpr double kCliffOverPeak = 1.5;
constexpr double kLeastCap = 1.5;  // of the usual norm, so that a steady run is not clipped
constexpr double kClearFall = 2;   // in deviations of the loss
constexpr int64_t kCappedSteps = 200;

// Above the lowest loss. If that is negative it is no true floor, so there is some room below it.
PM_HOST_DEVICE double height_of(const Baseline& usual, double loss) {
  return has_negative_loss(usual) ? loss - usual.lowest_loss + 1 : loss;
}

// How much further above the usual one the norm is than the loss.
PM_HOST_DEVICE double steepness(const Baseline& usual, const Measurement& now) {
  const double loss_rise = height_of(usual, now.loss) / height_of(usual, usual.loss.mean);
  return now.grad_norm / usual_norm(usual) / fmax(loss_rise, 1.0);
}

// A likelihood falls through zero by more than its noise. A policy gradient's loss only swings.
PM_HOST_DEVICE bool is_objective(const Baseline& usual) {
  return !has_negative_loss(usual) ||
         usual.highest_loss - usual.loss.mean > kClearFall * usual.loss.deviation;
}

PM_HOST_DEVICE bool shows_instability(const Baseline& usual, const Measurement& now,
                                      const SgdStep& sgd) {
  if (!now.is_sgd) {
    return usual.peak.norm > 0 && now.grad_norm > kCliffOverPeak * usual.peak.norm &&
           is_objective(usual) && steepness(usual, now) > kCliff;
  }
  // Behind BatchNorm an overshoot cures itself: the weights grow, which lowers the curvature.
  const double height = fmax(loss_scale(usual), now.loss) - fmin(usual.lowest_loss, 0.0);
  const bool is_ruinous = usual.steps >= kWarmUpSteps && sgd.share_moved > kRuinousShare;
  return !now.is_normalized && sgd.share_moved > kHarmfulShare &&
         sgd.predicted_fall > kDiverges * height &&
         (usual.steps < kFewSteps || is_ruinous || steepness(usual, now) > kCliffUnderSgd);
}

PM_HOST_DEVICE double instability_ceiling(Baseline& usual, const Measurement& now,
                                          const SgdStep& sgd) {
  if (now.has_loss && shows_instability(usual, now, sgd)) {
    usual.capped_steps = kCappedSteps;
  } else if (now.has_loss && usual.capped_steps > 0 && usual.capped_steps < kCappedSteps &&
             sgd.predicted_fall > kOvershoots * height_of(usual, now.loss)) {
    // Healthy runs overshoot now and then, so only frequent overshoots keep the cap on.
    usual.capped_steps += kFrequent + 1;
  }
  if (usual.capped_steps == 0 || (now.is_sgd && !sgd.is_known)) return HUGE_VAL;
  --usual.capped_steps;
  // At the highest rate so far, or the cap would rise as the rate falls and undo the schedule.
  if (now.is_sgd)
    return kCappedShare * sgd.whole_norm * fmin(now.highest_reach / usual.peak_rate, 1.0);
  return fmax(sqrt(usual_norm(usual) * usual.peak.norm), kLeastCap * usual_norm(usual));
}

}  // namespace pymonitor::rule
