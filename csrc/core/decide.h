// The rule that judges a step. docs/guard.md gives the reason for each part.
#pragma once

#include "core/portability.h"

namespace pymonitor {

// pymonitor/records.py lists the names of these two in the same order.
enum class Action : Word { kApply, kClip, kSkip };
enum class Reason : Word {
  kNone,
  kHalted,
  kNonfiniteLoss,
  kNonfiniteGrad,
  kGradSpike,
  kLossSpike,
  kMaxNorm,
  kAdaptive,
};

enum class OnSpike : Word { kClip, kSkip, kLog };

struct Policy {
  double max_norm;  // infinite for no ceiling
  OnSpike on_spike;
  bool raise_on_nonfinite;
  int64_t max_consecutive_skips;  // 0 for no limit
};

struct Measurement {
  double grad_norm;
  double loss;
  bool has_loss;
};

struct Verdict {
  Action action;
  Reason reason;
  double clip_coef;
};

// What is usual for this run. See Note [State is plain words].
struct Baseline {
  int64_t steps;
  double log_norm;
  double log_norm_deviation;
  int64_t outliers_in_a_row;
  int64_t losses;
  double loss;
  double loss_scale;  // the largest |loss| average so far
};

namespace rule {

constexpr double kRate = 0.01;
constexpr double kFirstDeviation = 0.3;
constexpr double kMinClipWidth = 0.405465108108164;   // ln 1.5
constexpr double kMinSpikeWidth = 2.302585092994046;  // ln 10
constexpr double kClipDeviations = 2;
constexpr double kSpikeDeviations = 8;
constexpr double kLossSpikeScales = 10;
constexpr int64_t kWarmUpSteps = 20;
constexpr int64_t kOutliersBeforeNewLevel = 8;
constexpr double kMaxNormEpsilon = 1e-6;  // as in clip_grad_norm_

PM_HOST_DEVICE double rate_after(int64_t count) {
  return fmax(kRate, 1 / static_cast<double>(count + 1));
}

PM_HOST_DEVICE double clip_width(const Baseline& usual) {
  return fmax(kClipDeviations * usual.log_norm_deviation, kMinClipWidth);
}

PM_HOST_DEVICE Reason spike_in(const Baseline& usual, const Measurement& now, double excess) {
  if (excess > fmax(kSpikeDeviations * usual.log_norm_deviation, kMinSpikeWidth)) {
    return Reason::kGradSpike;
  }
  const bool loss_jumped = now.has_loss && usual.loss_scale > 0 &&
                           now.loss - usual.loss > kLossSpikeScales * usual.loss_scale;
  return loss_jumped ? Reason::kLossSpike : Reason::kNone;
}

PM_HOST_DEVICE void learn(Baseline& usual, const Measurement& now, double excess) {
  const double width = clip_width(usual);
  const double innovation = fmax(-width, fmin(width, excess));
  const double rate = rate_after(usual.steps++);
  usual.log_norm += rate * innovation;
  usual.log_norm_deviation += rate * (fabs(innovation) - usual.log_norm_deviation);
  if (now.has_loss) {
    usual.loss += rate_after(usual.losses++) * (now.loss - usual.loss);
    usual.loss_scale = fmax(usual.loss_scale, fabs(usual.loss));
  }
}

// Updates the baseline and says what the adaptive rule alone would do: a spike's reason, if it
// is one, and the coefficient that brings the norm under the run's own ceiling.
PM_HOST_DEVICE Verdict adapt(Baseline& usual, const Measurement& now) {
  if (now.grad_norm == 0) return {Action::kApply, Reason::kNone, 1};

  const double log_norm = log(now.grad_norm);
  const bool began_with_an_outlier =
      usual.steps < kWarmUpSteps && usual.log_norm - log_norm > kMinSpikeWidth;
  if (usual.steps == 0 || began_with_an_outlier) {
    usual = {1, log_norm, kFirstDeviation, 0, now.has_loss, now.has_loss ? now.loss : 0, 0};
    usual.loss_scale = fabs(usual.loss);
    return {Action::kApply, Reason::kNone, 1};
  }

  const double excess = log_norm - usual.log_norm;
  const Reason spike = spike_in(usual, now, excess);
  usual.outliers_in_a_row = spike == Reason::kNone ? 0 : usual.outliers_in_a_row + 1;
  if (spike != Reason::kNone && usual.outliers_in_a_row <= kOutliersBeforeNewLevel) {
    return {Action::kClip, spike, fmin(1.0, exp(-excess))};
  }
  const double coef = fmin(1.0, exp(clip_width(usual) - excess));
  learn(usual, now, excess);
  return {Action::kClip, Reason::kNone, coef};
}

}  // namespace rule

PM_HOST_DEVICE Verdict decide(Baseline& usual, const Policy& policy, const Measurement& now) {
  if (now.has_loss && !is_finite(now.loss)) return {Action::kSkip, Reason::kNonfiniteLoss, 1};
  if (!is_finite(now.grad_norm)) return {Action::kSkip, Reason::kNonfiniteGrad, 1};

  const Verdict adaptive = rule::adapt(usual, now);
  const bool is_spike = adaptive.reason != Reason::kNone;
  if (is_spike && policy.on_spike == OnSpike::kSkip) return {Action::kSkip, adaptive.reason, 1};

  const double adaptive_coef = policy.on_spike == OnSpike::kLog ? 1 : adaptive.clip_coef;
  const double fixed_coef = fmin(1.0, policy.max_norm / (now.grad_norm + rule::kMaxNormEpsilon));
  const double coef = fmin(adaptive_coef, fixed_coef);
  const Reason reason = is_spike            ? adaptive.reason
                        : fixed_coef < 1    ? Reason::kMaxNorm
                        : adaptive_coef < 1 ? Reason::kAdaptive
                                            : Reason::kNone;
  return {coef < 1 ? Action::kClip : Action::kApply, reason, coef};
}

}  // namespace pymonitor
