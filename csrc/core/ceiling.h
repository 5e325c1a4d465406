// The everyday ceiling of max_norm="auto", for runs whose large gradients are all unwanted.
// It follows the usual norm, since a fixed ceiling suits only one scale of loss.
#pragma once

#include "core/baseline.h"

namespace pymonitor::rule {

// The first batch may be the corrupt one, so the ceiling starts here and grows fourfold a step.
constexpr double kFirstCeiling = 10;

// Keeps SGD's steps small beside the weights, until the run has shown that it can do without.
// An explosion within ten steps leaves no history to go by.
PM_HOST_DEVICE double early_sgd_ceiling(Baseline& usual, const Measurement& now) {
  if (usual.first_weight_norm == 0) usual.first_weight_norm = usual.weight_norm;
  const bool is_warming_up = now.highest_reach > usual.peak_rate || usual.steps < kWarmUpSteps;
  usual.peak_rate = fmax(usual.peak_rate, now.highest_reach);
  if (usual.is_uncapped || usual.weight_norm == 0 || usual.peak_rate == 0) return HUGE_VAL;

  const double cap = kSafeShare * usual.weight_norm / usual.peak_rate;
  const bool is_calm = usual.log_norm.mean + 2 * usual.log_norm.deviation < log(cap);
  const bool has_grown = usual.weight_norm > 1.5 * usual.first_weight_norm;
  usual.is_uncapped = has_grown || (is_calm && !is_warming_up);
  return usual.is_uncapped ? HUGE_VAL : cap;
}

PM_HOST_DEVICE double everyday_ceiling(Baseline& usual, const Measurement& now, bool is_spike) {
  // Under SGD, clipping also lowers the learning rate, so it has more room.
  const double width = usual_width(usual.log_norm) * (now.is_sgd ? 2 : 1);
  // A spike's direction is suspect too, so it gets less weight than an ordinary step.
  double ceiling = exp(usual.log_norm.mean + (is_spike ? -kLn1_5 : width));
  if (now.is_sgd) ceiling = fmin(ceiling, early_sgd_ceiling(usual, now));
  if (usual.steps >= kWarmUpSteps) return ceiling;
  return fmin(ceiling, kFirstCeiling * (int64_t{1} << 2 * usual.steps));
}

}  // namespace pymonitor::rule
