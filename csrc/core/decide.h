// The rule that judges a step. docs/guard.md gives the reason for each part.
#pragma once

#include "core/verdict.h"

namespace pymonitor {

// A running mean and mean absolute deviation.
struct Level {
  int64_t count;
  double mean;
  double deviation;
};

// What is usual for this run. See Note [State is plain words]. It is saved in checkpoints, so a
// change to it or to its meaning needs a new RULE_VERSION in pymonitor/guard/checkpoint.py.
struct Baseline {
  int64_t steps;
  Level log_norm;
  Level loss;
  double highest_loss;
  // Each goes up by one on such a step and down by one on any other, so only what lasts adds up.
  int64_t spikes;
  int64_t high_norms;
  int64_t statistic_jumps;
  // For the cap on SGD's early steps.
  double first_weight_norm;
  double weight_norm;
  double peak_rate;
  int64_t is_uncapped;
};

namespace rule {

constexpr double kRate = 0.01;
constexpr int64_t kWarmUpSteps = 20;
constexpr double kFirstDeviation = 0.3;
constexpr double kLn1_5 = 0.405465108108164;
constexpr double kLn10 = 2.302585092994046;
constexpr int64_t kLastingSpikes = 8;
constexpr int64_t kLastingHighNorms = 128;
constexpr int64_t kLastingJumps = 10;
constexpr double kFirstCeiling = 10;
constexpr double kSgdStepShare = 0.03;
constexpr double kMaxNormEpsilon = 1e-6;  // as in clip_grad_norm_

// Whether the condition has now lasted. The cap on the count lets it end as quickly.
PM_HOST_DEVICE bool has_lasted(int64_t& count, bool holds, int64_t limit) {
  count += holds ? count < 2 * limit : -(count > 0);
  return count > limit;
}

PM_HOST_DEVICE void learn(Level& level, double innovation) {
  const double rate = fmax(kRate, 1 / static_cast<double>(++level.count));
  level.mean += rate * innovation;
  level.deviation += rate * (fabs(innovation) - level.deviation);
}

PM_HOST_DEVICE double usual_width(const Level& log_norm) {
  return fmax(2 * log_norm.deviation, kLn1_5);
}

// Starts a level at its first value, or again if that value turns out to have been the outlier.
PM_HOST_DEVICE void begin_levels(Baseline& usual, const Measurement& now, double log_norm) {
  const Level& norms = usual.log_norm;
  const Level& losses = usual.loss;
  if (norms.count == 0 || (norms.count < kWarmUpSteps && norms.mean - log_norm > kLn10)) {
    usual.log_norm = {0, log_norm, kFirstDeviation};
  }
  const bool fell_tenfold = now.loss > 0 && losses.mean > 10 * now.loss;
  if (now.has_loss && (losses.count == 0 || (losses.count < kWarmUpSteps && fell_tenfold))) {
    usual.loss = {0, now.loss, fabs(now.loss)};
    usual.highest_loss = now.loss;
  }
}

PM_HOST_DEVICE bool is_loss_spike(const Baseline& usual, double value) {
  const Level& loss = usual.loss;
  const double progress = usual.highest_loss - loss.mean;
  const double limit = fmax(10 * loss.deviation, fmax(fabs(loss.mean), progress / 2));
  const bool has_scale = limit > 0 || loss.count >= kWarmUpSteps;
  return has_scale && value - loss.mean > limit;
}

PM_HOST_DEVICE Reason spike_in(const Baseline& usual, const Measurement& now, double excess) {
  if (excess > fmax(8 * usual.log_norm.deviation, kLn10)) return Reason::kGradSpike;
  return now.has_loss && is_loss_spike(usual, now.loss) ? Reason::kLossSpike : Reason::kNone;
}

// Moves the levels towards an ordinary step, and returns the logarithm of its ceiling.
PM_HOST_DEVICE double follow(Baseline& usual, const Measurement& now, double log_norm) {
  Level& norms = usual.log_norm;
  const double width = usual_width(norms);
  const double ceiling = norms.mean + (now.is_sgd ? 2 * width : width);
  const bool is_high = log_norm - norms.mean > width;
  const bool is_diverging = is_high && !now.is_sgd && norms.count >= kWarmUpSteps && now.has_loss &&
                            now.loss > usual.loss.mean;
  if (has_lasted(usual.high_norms, is_high, kLastingHighNorms)) {
    norms = {1, log_norm, kFirstDeviation};
    usual.high_norms = 0;
  } else if (norms.count == 0) {
    norms.count = 1;
  } else if (!is_diverging) {
    learn(norms, fmax(-width, fmin(width, log_norm - norms.mean)));
  }
  if (now.has_loss && usual.loss.count == 0) {
    usual.loss.count = 1;
  } else if (now.has_loss) {
    // Halved first, since the difference of two finite doubles can overflow.
    learn(usual.loss, 2 * fmax(-1e300, fmin(1e300, now.loss / 2 - usual.loss.mean / 2)));
    usual.highest_loss = fmax(usual.highest_loss, usual.loss.mean);
  }
  return ceiling;
}

// The ceiling on the norm that keeps SGD's steps small beside the weights, until the run has shown
// that it can do without.
PM_HOST_DEVICE double sgd_cap(Baseline& usual, const Measurement& now) {
  if (now.weight_norm > 0 && is_finite(now.weight_norm)) {
    usual.weight_norm = fmax(fmax(usual.weight_norm, now.weight_norm), 1.0);
    if (usual.first_weight_norm == 0) usual.first_weight_norm = usual.weight_norm;
  }
  const bool is_warming_up = now.sgd_rate > usual.peak_rate || usual.steps < kWarmUpSteps;
  usual.peak_rate = fmax(usual.peak_rate, now.sgd_rate);
  if (usual.is_uncapped || usual.weight_norm == 0 || usual.peak_rate == 0) return HUGE_VAL;

  const double cap = kSgdStepShare * usual.weight_norm / usual.peak_rate;
  const bool is_calm = usual.log_norm.mean + 2 * usual.log_norm.deviation < log(cap);
  const bool has_grown = usual.weight_norm > 1.5 * usual.first_weight_norm;
  usual.is_uncapped = has_grown || (is_calm && !is_warming_up);
  return usual.is_uncapped ? HUGE_VAL : cap;
}

// Updates the baseline and says what the adaptive rule alone would do: a spike's reason, if it
// is one, and the coefficient that brings the norm under the run's own ceiling.
PM_HOST_DEVICE Verdict adapt(Baseline& usual, const Measurement& now) {
  if (now.grad_norm == 0) return {Action::kApply, Reason::kNone, 1};
  const double log_norm = log(now.grad_norm);
  begin_levels(usual, now, log_norm);

  double cap = now.is_sgd ? sgd_cap(usual, now) : HUGE_VAL;
  if (usual.steps < kWarmUpSteps) cap = fmin(cap, kFirstCeiling * (int64_t{1} << 2 * usual.steps));
  ++usual.steps;

  Reason spike = spike_in(usual, now, log_norm - usual.log_norm.mean);
  if (has_lasted(usual.spikes, spike != Reason::kNone, kLastingSpikes)) spike = Reason::kNone;
  // A spike's direction is suspect too, so it gets less weight than an ordinary step.
  const double ceiling =
      spike == Reason::kNone ? follow(usual, now, log_norm) : usual.log_norm.mean - kLn1_5;
  return {Action::kClip, spike, fmin(1.0, fmin(exp(ceiling - log_norm), cap / now.grad_norm))};
}

PM_HOST_DEVICE bool distrusts_statistics(Baseline& usual, const Policy& policy, Statistics found) {
  if (found == Statistics::kNonfinite) return true;
  const bool jumped = found == Statistics::kJumped && policy.on_spike != OnSpike::kLog;
  return !has_lasted(usual.statistic_jumps, jumped, kLastingJumps) && jumped;
}

}  // namespace rule

PM_HOST_DEVICE Verdict decide(Baseline& usual, const Policy& policy, const Measurement& now) {
  const auto skip = [](Reason reason) { return Verdict{Action::kSkip, reason, 1}; };
  if (now.has_loss && !is_finite(now.loss)) return skip(Reason::kNonfiniteLoss);
  if (rule::distrusts_statistics(usual, policy, now.running_stats)) {
    return skip(Reason::kRunningStats);
  }
  if (now.overflowed) return skip(Reason::kOverflow);
  if (!is_finite(now.grad_norm)) return skip(Reason::kNonfiniteGrad);

  const Verdict adaptive = rule::adapt(usual, now);
  const bool is_spike = adaptive.reason != Reason::kNone;
  if (is_spike && policy.on_spike == OnSpike::kSkip) return skip(adaptive.reason);
  if (now.running_stats == Statistics::kJumped)
    usual.statistic_jumps = 0;  // the change is accepted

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
