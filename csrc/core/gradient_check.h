// Whether the weights of a snapshot would do better on the present batches, told without running
// them. The gradient says what share of the loss's rise going back would undo, to first order: all
// of it or more if the weights are at fault, and none if the data has changed.
#pragma once

#include "core/loss_history.h"

namespace pymonitor {

// What a check must find to blame the weights. The less else speaks against them, the more it is.
struct RequiredEvidence {
  int64_t steps;
  double share;          // the mean over those steps, of which each counts from -1 to 1
  bool is_steady;        // one step against ends it, and so a few in favour can too
  bool counts_sign;      // in place of the share
  bool may_be_infinite;  // a step that is not finite counts in favour
};

namespace required {

// The loss has multiplied since it first jumped, or the weights show a fault.
constexpr RequiredEvidence kOfDamage{3, 0.5, false, false, true};
// The rate has grown past all that had worked. Its noise hides much of the share.
constexpr RequiredEvidence kOfHighRate{8, 0.15, false, false, true};
// The data has just changed again. A model that has unlearned all has little gradient left.
constexpr RequiredEvidence kOfReturn{12, 0.2, true, false, false};
// Weights that are only on their way to large targets are pulled the same way on every step.
constexpr RequiredEvidence kOfNoDirection{8, -0.5, false, true, true};
// Nothing else does. Momentum carries a model past new data for about half as many steps.
constexpr RequiredEvidence kOfItself{12, 0.9, false, false, false};

}  // namespace required

class GradientCheck {
 public:
  enum class Result { kOpen, kBlamesWeights, kClearsWeights };

  bool is_open = false;

  // `old` is the snapshot's own loss, on the batches of its time.
  void open(const RequiredEvidence& needed, const Averages& old) {
    *this = {};
    is_open = true;
    required_ = needed;
    old_ = old;
  }

  // `slope` is the gradient's product with the way from the snapshot to the present weights.
  Result add(const ObservedStep& now, double slope) {
    const double share = share_of(now, slope);
    sum_ += share;
    const auto left = static_cast<double>(required_.steps - ++steps_);
    const double bar = required_.share * static_cast<double>(required_.steps);
    const bool clears = (required_.is_steady && share < 0) || sum_ + left < bar;
    const double at_worst = sum_ - left * (required_.is_steady ? required_.share : 1);
    const bool blames = !clears && at_worst >= bar;
    is_open = !clears && !blames;
    return clears ? Result::kClearsWeights : blames ? Result::kBlamesWeights : Result::kOpen;
  }

 private:
  // A loss that grows with the n-th power of the way gives a share of n. Far more than any
  // network's power means that the loss is near its minimum here, and higher at the snapshot.
  static constexpr double kSteepest = 12;

  double share_of(const ObservedStep& now, double slope) const {
    if (now.is_nonfinite || now.overflowed) return required_.may_be_infinite;
    if (required_.counts_sign) return slope < 0 ? -1 : 1;
    const double rise = now.loss - old_.level, share = slope / rise;
    if (!now.has_loss || !(rise > old_.noise) || share != share) return 0;
    if (share > kSteepest && !required_.may_be_infinite) return 0;
    return fmax(-1.0, fmin(share, 1.0));
  }

  RequiredEvidence required_{};
  Averages old_{};
  int64_t steps_ = 0;
  double sum_ = 0;
};

}  // namespace pymonitor
