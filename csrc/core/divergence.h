// When the history of the loss says that a run may have diverged.
// See Note [The rewind's thresholds].
#pragma once

#include "core/rate_changes.h"

namespace pymonitor {

enum class Cause : Word {
  kNone,
  kExplosion,        // far beyond what the untrained model scored
  kRise,             // it came at once, and the run is not recovering
  kCreep,            // it built up
  kDeadUnits,        // most gradients have become exactly zero
  kBadWeights,       // they are not finite, or vastly larger than they were
  kSkips,            // a streak of non-finite steps, from sound weights
  kBadShard,         // the data has changed again since it was found at fault
  kLearnedBadShard,  // it has changed twice, and the model had learned what came between
  kWipedWeights,     // the loss has jumped, and a layer has lost what it had learned
  kLargeUpdates,     // the first updates have doubled most matrices, and nothing has been learned
};

// The loss is the only sign of these.
PM_HOST_DEVICE bool is_about_loss(Cause cause) {
  return cause == Cause::kExplosion || cause == Cause::kRise || cause == Cause::kCreep;
}

PM_HOST_DEVICE bool is_about_data(Cause cause) {
  return cause == Cause::kBadShard || cause == Cause::kLearnedBadShard;
}

struct Alarm {
  Cause cause;
  bool is_sure;  // new data would not explain it
};

namespace divergence {

constexpr int64_t kWindow = RecentLosses::kLength;

// Times the untrained loss. Targets in other units can reach the first, but seldom the second.
constexpr double kVast = 100, kSurelyVast = 1e4;
// Times the fading peak, so that a run with rare, large losses is not held to its first loss.
constexpr double kVastOverPeak = 10;
// Times the noise. It takes less than one loss does, since most of a window must be above it.
constexpr double kStandsOut = 2;
// Noise of this share of the first loss is a policy's. After new data of a larger scale, whose
// noise is larger too, it must also be this share of the level that was accepted.
constexpr double kErraticNoise = 0.5, kErraticNoiseOfNewData = 0.125;

// Before the run has learned, a rise is measured in multiples of the loss. With a rate that has
// grown, the first is enough. Otherwise it must begin at the second, and stay above the third.
constexpr double kEarlyRiseWithRate = 1.5, kEarlyOnset = 2, kEarlyRise = 1.25;

// Afterwards it is measured by the share of the progress that is gone.
constexpr double kLostShare = 0.25;
// Less is enough after a jump of the rate, which is a likely cause.
constexpr double kLostShareAfterJump = 0.1;
// If the loss has also doubled and the rate has soared. Most of the progress can be the trivial
// fall of the first steps.
constexpr double kLostShareAtSoaringRate = 0.03;
// For a restart or an edit, which is meant to cost something, and is given this many losses.
constexpr double kLostShareOnPurpose = 0.75;
constexpr int64_t kPatienceOnPurpose = 48;
// For a creep with no likely cause. Self-made targets and rewards raise a sound run's loss too.
constexpr double kLostShareWithNoCause = 0.85;
// A rise that shrinks to this share of itself in one window is mending by itself.
constexpr double kRecovering = 0.9;
// Times the untrained loss. A rise that has peaked above this is no creep, however it began.
constexpr double kBlownUpRise = 3;
// By how much the gradient's norm falls when a model collapses to a constant guess.
constexpr double kCollapsedNorm = 3;

PM_HOST_DEVICE bool is_vast(const LossHistory& history, double loss, double times = kVast) {
  return history.unit() > 0 &&
         loss > fmax(history.times_untrained(times), kVastOverPeak * history.fading_peak);
}

// Whether most recent losses are above all that noise and rare batches made usual.
PM_HOST_DEVICE bool stands_out(const LossHistory& history, const Averages& usual) {
  return history.recent.lower_quartile() >
         usual.level + kStandsOut * usual.noise + history.rare_share;
}

// A policy gradient's loss swings around zero, or by about as much as its first value. It grows
// with the episodes, so a rise says nothing of the weights.
PM_HOST_DEVICE bool is_erratic(const LossHistory& history) {
  // The usual noise fades during a long rise, since it counts no loss above the peak.
  const double noise = fmax(history.before_rise().noise, history.best.noise);
  if (history.has_negative_loss) return history.best.level >= -loss_history::kBeyondNoise * noise;
  return noise >
         fmax(kErraticNoise * history.first_loss, kErraticNoiseOfNewData * history.untrained);
}

PM_HOST_DEVICE Alarm check_explosion(const LossHistory& history, double rate) {
  const double lowest = history.recent.lowest(RecentLosses::kFew);
  if (history.rise.losses < RecentLosses::kFew || !is_vast(history, lowest)) return {};
  // A policy's loss can grow that much with its episodes, but not so fast.
  const bool may_be_policy = !history.has_learned() || is_erratic(history);
  if (may_be_policy && history.rise.losses > kWindow) return {};
  return {Cause::kExplosion,
          has_rate_grown(history, rate) || is_vast(history, lowest, kSurelyVast)};
}

// With no progress to lose, only a large rise with a likely cause counts.
PM_HOST_DEVICE Alarm check_early_rise(const LossHistory& history, double rate) {
  const double low = history.recent.lower_quartile(), before = history.rise.before.level;
  if (history.has_negative_loss || !(before > 0)) return {};
  if (has_rate_grown(history, rate) && low > kEarlyRiseWithRate * before) {
    return {Cause::kRise, true};
  }
  const bool came_at_once = history.rise.onset > kEarlyOnset * fmax(history.untrained, before);
  if (!came_at_once || low < kEarlyRise * history.untrained) return {};
  const bool came_with_first_updates = history.losses - history.rise.losses < kWindow;
  return {Cause::kRise, came_with_first_updates};
}

// New data raises the gradient with the loss. A model that collapses to a constant guess loses it.
PM_HOST_DEVICE bool has_collapsed_early(const LossHistory& history) {
  const Averages& best = history.best;
  return history.is_early() && !history.has_negative_loss &&
         history.usual.norm < best.norm / kCollapsedNorm &&
         history.recent.lowest() > best.level + history.material_rise(best.level);
}

PM_HOST_DEVICE Alarm check_creep(const LossHistory& history, double rate) {
  if (has_collapsed_early(history)) return {Cause::kCreep, true};
  if (!history.has_learned() || !stands_out(history, history.best)) return {};
  const double low = history.recent.lower_quartile(), best = history.best.level;
  const bool has_doubled = best > 0 && low > 2 * best;
  const double share =
      has_doubled && has_rate_soared(history, rate) ? kLostShareAtSoaringRate : kLostShare;
  if (has_rate_grown(history, rate) && low > history.having_lost(share)) {
    return {Cause::kCreep, true};
  }
  const bool had_halved = !history.has_negative_loss && best < history.first_level / 2;
  if (had_halved && low > history.having_lost(kLostShareWithNoCause)) return {Cause::kCreep, false};
  return {};
}

PM_HOST_DEVICE Alarm check_rise(const LossHistory& history, double rate) {
  const Rise& rise = history.rise;
  if (!stands_out(history, rise.before)) return {};
  if (!history.has_learned()) return check_early_rise(history, rate);
  const double before = rise.before.level, low = history.recent.lower_quartile();
  const bool jumped = has_rate_jumped(history, rate);
  const bool blew_up = rise.peak > history.times_untrained(kBlownUpRise);
  const bool is_recovering =
      history.recent.median() - before < kRecovering * (rise.earlier - before);
  // After a blow-up from a jump of the rate, the guard's cap alone makes the loss fall again.
  if (is_recovering && !(jumped && blew_up)) return {};
  if (!(jumped || blew_up || history.is_rise_abrupt())) return check_creep(history, rate);

  const bool is_on_purpose = rise.follows_edit || has_rate_restarted(history, rate);
  if (is_on_purpose && rise.losses < kPatienceOnPurpose) return {};
  const double share = is_on_purpose ? kLostShareOnPurpose
                       : jumped      ? kLostShareAfterJump
                                     : kLostShare;
  if (low < before + share * history.progress()) return {};
  if (history.has_negative_loss && !jumped && low < history.untrained) return {};
  return {Cause::kRise, has_rate_grown(history, rate)};
}

}  // namespace divergence

// Adds the step to the history. All but an explosion is judged once in each window of losses.
PM_HOST_DEVICE Alarm check_loss(LossHistory& history, const ObservedStep& now) {
  using namespace divergence;
  if (!now.has_finite_loss()) return {};
  follow_loss(history, now);
  Alarm alarm = check_explosion(history, now.rate);
  if (alarm.cause != Cause::kNone) return alarm;
  const bool counts = !is_erratic(history) || has_rate_grown(history, now.rate);
  if (!history.is_rising()) {
    return counts && history.losses % kWindow == 0 ? check_creep(history, now.rate) : Alarm{};
  }
  Rise& rise = history.rise;
  if (rise.losses % kWindow != 0) return {};
  // It takes a second window to see whether the run is recovering.
  if (counts && rise.losses > kWindow) alarm = check_rise(history, now.rate);
  rise.earlier = history.recent.median();
  return alarm;
}

}  // namespace pymonitor
