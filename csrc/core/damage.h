// What a step would do to the weights, as far as its norm and its loss can show.
#pragma once

#include "core/baseline.h"

namespace pymonitor::rule {

// A few steps say little about how large the largest are.
constexpr int64_t kFewSteps = 10;

// A step as SGD would take it, after any fixed ceiling. Nothing is known of its size under other
// optimizers, or at a rate of zero, where momentum keeps the gradient for a rate still to come.
struct SgdStep {
  PM_HOST_DEVICE SgdStep(const Baseline& usual, const Measurement& now, double max_norm)
      : is_known(now.is_sgd && now.highest_reach > 0) {
    if (!is_known) return;
    const double norm = fmin(now.grad_norm, max_norm);
    const double weight_norm = fmax(usual.weight_norm, 1.0);
    share_moved = now.lowest_reach * norm / weight_norm;
    whole_norm = weight_norm / now.highest_reach;
    predicted_fall = now.lowest_rate * norm * now.grad_norm;
  }

  PM_HOST_DEVICE bool is_drastic() const { return share_moved > 1; }
  PM_HOST_DEVICE double safe_norm() const { return kSafeShare * whole_norm; }

  bool is_known;
  double share_moved = 0;  // of the weights' norm
  double whole_norm = 0;   // of a gradient that moves them by all of it
  double predicted_fall = 0;
};

PM_HOST_DEVICE double usual_norm(const Baseline& usual) { return exp(usual.log_norm.mean); }

// At least 1, since a run's first losses can be near zero by chance.
PM_HOST_DEVICE double loss_scale(const Baseline& usual) { return fmax(usual.peak.loss, 1.0); }

// Such a loss, as a policy gradient's, need not grow with its gradient.
PM_HOST_DEVICE bool has_negative_loss(const Baseline& usual) { return usual.lowest_loss < 0; }

}  // namespace pymonitor::rule
