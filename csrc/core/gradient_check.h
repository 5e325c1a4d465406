// Whether the weights of a snapshot would do better on the present batches, told without running
// them. The gradient says what share of the loss's rise going back would undo, to first order: all
// of it or more if the weights are at fault, and none if the data has changed.
#pragma once

#include "core/course.h"

namespace pymonitor {

// What a check must find to blame the weights. The less else speaks against them, the more it is.
struct Proof {
  int64_t steps;
  double share;          // the mean over those steps, of which each counts from -1 to 1
  bool is_steady;        // one step against ends it, and so a few in favour can too
  bool counts_sign;      // in place of the share
  bool may_be_infinite;  // a step that is not finite counts in favour
};

namespace proof {

// The loss has multiplied since it first jumped, or the weights show a fault.
constexpr Proof kOfDamage{3, 0.5, false, false, true};
// The rate has grown past all that had worked. Its noise hides much of the share.
constexpr Proof kOfHighRate{8, 0.15, false, false, true};
// The data has just changed again. A model that has unlearned all has little gradient left.
constexpr Proof kOfReturn{12, 0.2, true, false, false};
// Weights that are only on their way to large targets are pulled the same way on every step.
constexpr Proof kOfNoDirection{8, -0.5, false, true, true};
// Nothing else does. Momentum carries a model past new data for about half as many steps.
constexpr Proof kOfItself{12, 0.9, false, false, false};

}  // namespace proof

class GradientCheck {
 public:
  enum class Result { kOpen, kBlamesWeights, kClearsWeights };

  bool is_open = false;

  // `old` is the snapshot's own loss, on the batches of its time.
  void open(const Proof& proof, const Usual& old) {
    *this = {};
    is_open = true;
    proof_ = proof;
    old_ = old;
  }

  // `slope` is the gradient's product with the way from the snapshot to the present weights.
  Result add(const Sample& sample, double slope) {
    const double share = share_of(sample, slope);
    sum_ += share;
    const auto left = static_cast<double>(proof_.steps - ++steps_);
    const double bar = proof_.share * static_cast<double>(proof_.steps);
    const bool clears = (proof_.is_steady && share < 0) || sum_ + left < bar;
    const double at_worst = sum_ - left * (proof_.is_steady ? proof_.share : 1);
    const bool blames = !clears && at_worst >= bar;
    is_open = !clears && !blames;
    return clears ? Result::kClearsWeights : blames ? Result::kBlamesWeights : Result::kOpen;
  }

 private:
  // A loss that grows with the n-th power of the way gives a share of n. Far more than any
  // network's power means that the loss is near its minimum here, and higher at the snapshot.
  static constexpr double kSteepest = 12;

  double share_of(const Sample& sample, double slope) const {
    if (sample.is_nonfinite || sample.overflowed) return proof_.may_be_infinite;
    if (proof_.counts_sign) return slope < 0 ? -1 : 1;
    const double rise = sample.loss - old_.level, share = slope / rise;
    if (!sample.has_loss || !(rise > old_.noise) || share != share) return 0;
    if (share > kSteepest && !proof_.may_be_infinite) return 0;
    return fmax(-1.0, fmin(share, 1.0));
  }

  Proof proof_{};
  Usual old_{};
  int64_t steps_ = 0;
  double sum_ = 0;
};

}  // namespace pymonitor
