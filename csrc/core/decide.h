// The rule that judges a step. One that is not finite is skipped, since clipping would spread a
// NaN, and zeroed gradients would still move Adam and momentum. A finite one is limited only on
// evidence of damage, so that most healthy runs stay bit-identical: see outliers.h and
// instability.h. ceiling.h is for those who ask for more.
#pragma once

#include "core/ceiling.h"
#include "core/instability.h"
#include "core/jumps.h"
#include "core/outliers.h"

namespace pymonitor {
namespace rule {

constexpr double kMaxNormEpsilon = 1e-6;  // as in clip_grad_norm_

// What each part of the rule would multiply the gradients by.
struct Limits {
  Reason spike = Reason::kNone;  // whether the step stands out, limited or not
  double for_spike = 1;
  double for_overshoot = 1;
  double for_everyday = 1;
};

// Updates the baseline too.
PM_HOST_DEVICE Limits find_limits(Baseline& usual, const Measurement& now, double max_norm) {
  Limits limits;
  if (now.grad_norm == 0) return limits;
  const double log_norm = log(now.grad_norm);
  note_gradients(usual, now);
  begin_levels(usual, now, log_norm);
  note_weights(usual, now);
  limits.spike = spike_in(usual, now, log_norm - usual.log_norm.mean);
  if (has_lasted(usual.spikes, limits.spike != Reason::kNone, kLastingSpikes)) {
    limits.spike = Reason::kNone;
  }

  const bool is_spike = limits.spike != Reason::kNone;
  const SgdStep sgd(usual, now, max_norm);
  note_loss(usual, now);
  const double cap = instability_ceiling(usual, now, sgd);
  const OutlierLimit outlier = limit_outlier(usual, now, sgd, cap);
  limits.for_overshoot = fmin(1.0, cap / now.grad_norm);
  limits.for_spike = fmin(1.0, outlier.ceiling / now.grad_norm);
  limits.for_everyday = fmin(1.0, everyday_ceiling(usual, now, is_spike) / now.grad_norm);
  if (!is_spike && !outlier.is_held) follow(usual, now, log_norm);
  ++usual.steps;
  if (!is_spike && limits.for_spike < 1) limits.spike = Reason::kGradSpike;
  return limits;
}

}  // namespace rule

PM_HOST_DEVICE Verdict skip_for(Reason reason) { return {Action::kSkip, reason, 1, true}; }

PM_HOST_DEVICE Verdict decide(Baseline& usual, const Policy& policy, const Measurement& now) {
  if (now.has_loss && !is_finite(now.loss)) return skip_for(Reason::kNonfiniteLoss);
  if (now.running_stats == Statistics::kNonfinite) return skip_for(Reason::kRunningStats);
  if (policy.is_strict() && rule::distrusts_jump(usual, policy, now.running_stats)) {
    return skip_for(Reason::kRunningStats);
  }
  if (now.overflowed) return skip_for(Reason::kOverflow);
  if (!is_finite(now.grad_norm)) return skip_for(Reason::kNonfiniteGrad);

  const rule::Limits limits = rule::find_limits(usual, now, policy.max_norm);
  const bool is_spike = limits.spike != Reason::kNone;
  if (policy.on_spike == OnSpike::kSkip && is_spike) return skip_for(limits.spike);

  const bool acts = policy.on_spike != OnSpike::kLog;
  const double for_spike = acts ? limits.for_spike : 1;
  const double for_overshoot = acts ? limits.for_overshoot : 1;
  const double for_everyday = policy.has_everyday_ceiling ? limits.for_everyday : 1;
  const double fixed = fmin(1.0, policy.max_norm / (now.grad_norm + rule::kMaxNormEpsilon));
  const double coef = fmin(fmin(for_spike, for_overshoot), fmin(for_everyday, fixed));
  const Reason reason = is_spike            ? limits.spike
                        : for_overshoot < 1 ? Reason::kOvershoot
                        : fixed < 1         ? Reason::kMaxNorm
                        : for_everyday < 1  ? Reason::kAdaptive
                                            : Reason::kNone;
  return {coef < 1 ? Action::kClip : Action::kApply, reason, coef, false};
}

}  // namespace pymonitor
