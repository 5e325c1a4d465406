// What the learning rate has done, beside the rates at which the run did well.
#pragma once

#include "core/loss_history.h"

namespace pymonitor {
namespace rate_changes {

// Of the proven rate, which lags a sound warm-up by less than this.
constexpr double kGrown = 1.3;
// Of the proven rate. So far that the rate is the likely cause of whatever came with it.
constexpr double kSoared = 4;
// Of the usual rate just before the rise, which would have followed a mere climb.
constexpr double kJumped = 3;
// Of the rate at the run's best, which a decay only ever lowers.
constexpr double kRestarted = 2;
// Of the rate one step earlier. A linear warm-up from zero at most doubles it, after its first
// step.
constexpr double kLeap = 2.5;

}  // namespace rate_changes

PM_HOST_DEVICE bool has_rate_grown(const LossHistory& history, double rate) {
  return history.proven_rate > 0 && rate > rate_changes::kGrown * history.proven_rate;
}

PM_HOST_DEVICE bool has_rate_soared(const LossHistory& history, double rate) {
  return history.proven_rate > 0 && rate > rate_changes::kSoared * history.proven_rate;
}

PM_HOST_DEVICE bool has_rate_jumped(const LossHistory& history, double rate) {
  return has_rate_grown(history, rate) && rate > rate_changes::kJumped * history.before_rise().rate;
}

// A schedule that goes back to a rate which has worked raises the loss on purpose.
PM_HOST_DEVICE bool has_rate_restarted(const LossHistory& history, double rate) {
  return !has_rate_grown(history, rate) && rate > rate_changes::kRestarted * history.best.rate;
}

// The latest rate, and when it last rose steeply in one step.
struct RateTrend {
  double rate = 0;
  int64_t leapt_at = -RecentLosses::kLength;

  void add(const ObservedStep& now, const LossHistory& history) {
    const bool may_be_warm_up = history.losses < RecentLosses::kFew;
    if (now.rate > rate_changes::kLeap * rate && !may_be_warm_up) leapt_at = now.step;
    rate = now.rate;
  }

  // Then or since, or so shortly before that the recent losses may show it.
  bool has_leapt_around(int64_t step) const { return leapt_at > step - RecentLosses::kLength; }
};

}  // namespace pymonitor
