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

class GradientCheck {
 public:
  enum class Result { kOpen, kBlamesWeights, kClearsWeights };

  bool is_open = false;

  // `old_loss` and `old_noise` are the snapshot's own, on the batches of its time.
  void open(const RequiredEvidence& needed, double old_loss, double old_noise) {
    *this = {};
    is_open = true;
    required_ = needed;
    old_loss_ = old_loss;
    old_noise_ = old_noise;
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
    if (now.has_no_gradient()) return required_.may_be_infinite;
    if (required_.counts_sign) return slope < 0 ? -1 : 1;
    const double rise = now.loss - old_loss_, share = slope / rise;
    if (!now.has_loss || !(rise > old_noise_) || share != share) return 0;
    if (share > kSteepest) return 0;
    return fmax(-1.0, fmin(share, 1.0));
  }

  RequiredEvidence required_{};
  double old_loss_ = 0, old_noise_ = 0;
  int64_t steps_ = 0;
  double sum_ = 0;
};

}  // namespace pymonitor
