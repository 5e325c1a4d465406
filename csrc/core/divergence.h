// When the history of the loss says that a run may have diverged. docs/rewind.md gives the reasons.
#pragma once

#include "core/loss_history.h"

namespace pymonitor {

// pymonitor/rewind/wording.py lists the names of these in the same order.
enum class Cause : Word {
  kNone,
  kExplosion,        // far beyond what the untrained model scored
  kRise,             // it came at once, and the run is not recovering
  kCreep,            // it built up
  kDeadStart,        // a blow-up, after which the run has learned nothing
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
constexpr int64_t kPatienceAfterEdit = 48;
constexpr int64_t kPatienceAtStart = 32;
// A constant guess scores over this share of an untrained model's loss.
constexpr double kStillUntrained = 0.85;

PM_HOST_DEVICE bool has_rate_grown(const LossHistory& history, double rate) {
  return history.proven_rate > 0 && rate > 1.3 * history.proven_rate;
}

// So far that the rate is the likely cause of whatever came with it.
PM_HOST_DEVICE bool has_rate_soared(const LossHistory& history, double rate) {
  return history.proven_rate > 0 && rate > 4 * history.proven_rate;
}

PM_HOST_DEVICE bool has_rate_jumped(const LossHistory& history, double rate) {
  const Averages& before = history.rise.losses > 0 ? history.rise.before : history.usual;
  return has_rate_grown(history, rate) && rate > 3 * before.rate;
}

// A schedule that goes back to a rate which has worked raises the loss on purpose.
PM_HOST_DEVICE bool has_rate_restarted(const LossHistory& history, double rate) {
  return !has_rate_grown(history, rate) && rate > 2 * history.best.rate;
}

PM_HOST_DEVICE bool is_vast(const LossHistory& history, double loss, double times = 100) {
  return history.unit() > 0 && loss > fmax(history.times_untrained(times), 10 * history.record);
}

// Whether most recent losses are above all that noise and rare batches made usual.
PM_HOST_DEVICE bool stands_out(const LossHistory& history, const Averages& usual) {
  return history.recent.quantile(0.25) > usual.level + 2 * usual.noise + history.rare_share;
}

// A policy gradient's loss swings around zero, or by about as much as its first value. It grows
// with the episodes, so a rise says nothing of the weights.
PM_HOST_DEVICE bool is_erratic(const LossHistory& history) {
  // The usual noise fades during a long rise, since it counts no loss above the record.
  const Averages& usual = history.rise.losses > 0 ? history.rise.before : history.usual;
  const double noise = fmax(usual.noise, history.best.noise);
  const bool stays_negative = history.best.level < -3 * noise;
  // The second term is for new data of a larger scale, whose noise is larger too.
  const bool is_scattered = noise > fmax(history.first_loss / 2, history.untrained / 8);
  return history.has_negative_loss ? !stays_negative : is_scattered;
}

PM_HOST_DEVICE Alarm check_explosion(const LossHistory& history, double rate) {
  const double lowest = history.recent.quantile(0, 3);
  // A policy's loss can grow that much with its episodes, but not so fast.
  const bool is_fast =
      (history.has_learned() && !is_erratic(history)) || history.rise.losses <= kWindow;
  if (history.rise.losses < 3 || !is_vast(history, lowest, is_fast ? 100 : 1e4)) return {};
  return {Cause::kExplosion, has_rate_grown(history, rate) || is_vast(history, lowest, 1e4)};
}

// With no progress to lose, only a large rise with a likely cause counts.
PM_HOST_DEVICE Alarm check_early_rise(const LossHistory& history, double rate) {
  const double low = history.recent.quantile(0.25), before = history.rise.before.level;
  if (history.has_negative_loss || !(before > 0)) return {};
  if (has_rate_grown(history, rate) && low > 1.5 * before) return {Cause::kRise, true};
  const bool came_at_once = history.rise.onset > 2 * fmax(history.untrained, before);
  if (!came_at_once || low < fmax(1.25 * history.untrained, history.rise.peak / 1000)) return {};
  return {Cause::kRise, history.losses - history.rise.losses < kWindow};
}

// New data raises the gradient with the loss. A model that collapses to a constant guess loses it.
PM_HOST_DEVICE bool has_lost_gradient(const LossHistory& history, double rate) {
  const bool may_be_rate =
      has_rate_grown(history, rate) || history.losses < loss_history::kEarlyRun;
  return may_be_rate && !history.has_negative_loss && history.usual.norm < history.best.norm / 3 &&
         history.recent.quantile(0) >
             loss_history::bar_over(history, {history.best.level, 0, 0, 0});
}

PM_HOST_DEVICE Alarm check_creep(const LossHistory& history, double rate, double norm) {
  if (has_lost_gradient(history, rate)) return {Cause::kCreep, true};
  if (!history.has_learned() || !stands_out(history, history.best)) return {};
  const double low = history.recent.quantile(0.25);
  // Most of the progress can be the trivial fall of the first steps.
  const bool has_doubled = history.best.level > 0 && low > 2 * history.best.level;
  const double share = has_doubled && has_rate_soared(history, rate) ? 0.03 : 0.25;
  if (has_rate_grown(history, rate) && low > history.having_lost(share))
    return {Cause::kCreep, true};
  // Self-made targets and rewards raise a sound run's loss too, so it takes far more.
  if (history.has_negative_loss) return {};
  const bool is_unstable =
      (history.was_rewound || norm > 5 * history.best.norm) && !has_rate_restarted(history, rate);
  const bool had_halved = history.best.level < history.first_level / 2;
  const double limit = is_unstable  ? history.having_lost(0.5)
                       : had_halved ? history.having_lost(0.85)
                                    : HUGE_VAL;
  return {low > limit ? Cause::kCreep : Cause::kNone, false};
}

PM_HOST_DEVICE Alarm check_rise(const LossHistory& history, const ObservedStep& now) {
  const Rise& rise = history.rise;
  if (!stands_out(history, rise.before)) return {};
  if (!history.has_learned()) return check_early_rise(history, now.rate);
  const double level = history.recent.median(), low = history.recent.quantile(0.25);
  const bool jumped = has_rate_jumped(history, now.rate);
  const bool blew_up = rise.peak > fmax(history.times_untrained(3), 3 * history.record);
  // After a blow-up from a jump of the rate, the guard's cap alone makes the loss fall again.
  const bool is_recovering = level - rise.before.level < 0.9 * (rise.earlier - rise.before.level);
  if (is_recovering && !(jumped && blew_up)) return {};

  if (!(jumped || blew_up || is_abrupt(history))) {
    return check_creep(history, now.rate, now.grad_norm);
  }
  const bool is_meant = rise.follows_edit || has_rate_restarted(history, now.rate);
  if (is_meant && !blew_up && rise.losses < kPatienceAfterEdit) return {};
  const double share = blew_up ? 0.02 : is_meant ? 0.75 : jumped ? 0.1 : 0.25;
  if (low < rise.before.level + share * history.progress()) return {};
  if (history.has_negative_loss && !jumped && low < history.untrained) return {};
  const bool is_dead = rise.peak > history.times_untrained(10) && rise.losses >= 4 * kWindow &&
                       low > history.having_lost(0.85) && level < history.times_untrained(1.15);
  const bool runs_away = level > fmax(history.times_untrained(10), 10 * rise.onset);
  const bool is_sure = has_rate_grown(history, now.rate) || runs_away || is_dead;
  return {Cause::kRise, is_sure};
}

PM_HOST_DEVICE Alarm check_dead_start(const LossHistory& history) {
  const double low = history.recent.quantile(0), high = history.recent.quantile(1);
  const bool is_stuck =
      low > kStillUntrained * history.untrained && high - low < history.untrained / 4;
  const bool is_due = history.since_blow_up > kPatienceAtStart && !history.has_learned();
  return {is_due && is_stuck && !history.has_negative_loss ? Cause::kDeadStart : Cause::kNone,
          true};
}

}  // namespace divergence

// Adds the step to the history.
PM_HOST_DEVICE Alarm check_loss(LossHistory& history, const ObservedStep& now) {
  using namespace divergence;
  const int64_t losses = history.losses;
  follow_loss(history, now);
  if (history.losses == losses) return {};
  Rise& rise = history.rise;
  Alarm alarm = check_explosion(history, now.rate);
  if (alarm.cause != Cause::kNone) return alarm;
  const bool counts = !is_erratic(history) || has_rate_grown(history, now.rate);
  if (rise.losses == 0) {
    if (!counts || history.losses % kWindow != 0) return {};
    alarm = check_creep(history, now.rate, history.usual.norm);
    return alarm.cause != Cause::kNone ? alarm : check_dead_start(history);
  }
  if (rise.losses % kWindow != 0) return {};
  if (counts && rise.losses > kWindow) alarm = check_rise(history, now);
  rise.earlier = history.recent.median();
  return alarm;
}

}  // namespace pymonitor
