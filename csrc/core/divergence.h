// When the course of the loss says that a run may have diverged. docs/rewind.md gives the reasons.
#pragma once

#include "core/course.h"

namespace pymonitor {

// pymonitor/rewind/wording.py lists the names of these in the same order.
enum class Trouble : Word {
  kNone,
  kExplosion,     // far beyond what the untrained model scored
  kRise,          // it came at once, and the run is not recovering
  kCreep,         // it built up
  kDeadStart,     // a blow-up, after which the run has learned nothing
  kDeadUnits,     // most gradients have become exactly zero
  kBadWeights,    // they are not finite, or vastly larger than they were
  kSkips,         // a streak of non-finite steps, from sound weights
  kBadShard,      // the data has changed again since it was found at fault
  kDetour,        // it has changed twice, and the model had learned what came between
  kWipedWeights,  // the loss has jumped, and a layer has lost what it had learned
  kLargeUpdates,  // the first updates have doubled most matrices, and nothing has been learned
};

// The loss is the only sign of these.
PM_HOST_DEVICE bool is_about_loss(Trouble trouble) {
  return trouble == Trouble::kExplosion || trouble == Trouble::kRise || trouble == Trouble::kCreep;
}

PM_HOST_DEVICE bool is_about_data(Trouble trouble) {
  return trouble == Trouble::kBadShard || trouble == Trouble::kDetour;
}

struct Alarm {
  Trouble trouble;
  bool is_sure;  // new data would not explain it
};

namespace divergence {

constexpr int64_t kWindow = RecentLosses::kLength;
constexpr int64_t kPatienceAfterEdit = 48;
constexpr int64_t kPatienceAtStart = 32;
// A constant guess scores over this share of an untrained model's loss.
constexpr double kStillUntrained = 0.85;

PM_HOST_DEVICE bool has_rate_grown(const Course& course, double rate) {
  return course.proven_rate > 0 && rate > 1.3 * course.proven_rate;
}

// So far that the rate is the likely cause of whatever came with it.
PM_HOST_DEVICE bool has_rate_soared(const Course& course, double rate) {
  return course.proven_rate > 0 && rate > 4 * course.proven_rate;
}

PM_HOST_DEVICE bool has_rate_jumped(const Course& course, double rate) {
  const Usual& before = course.rise.losses > 0 ? course.rise.before : course.usual;
  return has_rate_grown(course, rate) && rate > 3 * before.rate;
}

// A schedule that goes back to a rate which has worked raises the loss on purpose.
PM_HOST_DEVICE bool has_rate_restarted(const Course& course, double rate) {
  return !has_rate_grown(course, rate) && rate > 2 * course.best.rate;
}

PM_HOST_DEVICE bool is_vast(const Course& course, double loss, double times = 100) {
  return course.unit() > 0 && loss > fmax(course.times_untrained(times), 10 * course.record);
}

// Whether most recent losses are above all that noise and rare batches made usual.
PM_HOST_DEVICE bool stands_out(const Course& course, const Usual& usual) {
  return course.recent.quantile(0.25) > usual.level + 2 * usual.noise + course.rare_share;
}

// A policy gradient's loss swings around zero, or by about as much as its first value. It grows
// with the episodes, so a rise says nothing of the weights.
PM_HOST_DEVICE bool is_erratic(const Course& course) {
  // The usual noise fades during a long rise, since it counts no loss above the record.
  const Usual& usual = course.rise.losses > 0 ? course.rise.before : course.usual;
  const double noise = fmax(usual.noise, course.best.noise);
  const bool stays_negative = course.best.level < -3 * noise;
  // The second term is for new data of a larger scale, whose noise is larger too.
  const bool is_scattered = noise > fmax(course.first_loss / 2, course.untrained / 8);
  return course.has_negative_loss ? !stays_negative : is_scattered;
}

PM_HOST_DEVICE Alarm check_explosion(const Course& course, double rate) {
  const double lowest = course.recent.quantile(0, 3);
  // A policy's loss can grow that much with its episodes, but not so fast.
  const bool is_fast =
      (course.has_learned() && !is_erratic(course)) || course.rise.losses <= kWindow;
  if (course.rise.losses < 3 || !is_vast(course, lowest, is_fast ? 100 : 1e4)) return {};
  return {Trouble::kExplosion, has_rate_grown(course, rate) || is_vast(course, lowest, 1e4)};
}

// With no progress to lose, only a large rise with a likely cause counts.
PM_HOST_DEVICE Alarm check_early_rise(const Course& course, double rate) {
  const double low = course.recent.quantile(0.25), before = course.rise.before.level;
  if (course.has_negative_loss || !(before > 0)) return {};
  if (has_rate_grown(course, rate) && low > 1.5 * before) return {Trouble::kRise, true};
  const bool came_at_once = course.rise.onset > 2 * fmax(course.untrained, before);
  if (!came_at_once || low < fmax(1.25 * course.untrained, course.rise.peak / 1000)) return {};
  return {Trouble::kRise, course.losses - course.rise.losses < kWindow};
}

// New data raises the gradient with the loss. A model that collapses to a constant guess loses it.
PM_HOST_DEVICE bool has_lost_gradient(const Course& course, double rate) {
  const bool may_be_rate = has_rate_grown(course, rate) || course.losses < course::kEarlyRun;
  return may_be_rate && !course.has_negative_loss && course.usual.norm < course.best.norm / 3 &&
         course.recent.quantile(0) > course::bar_over(course, {course.best.level, 0, 0, 0});
}

PM_HOST_DEVICE Alarm check_creep(const Course& course, double rate, double norm) {
  if (has_lost_gradient(course, rate)) return {Trouble::kCreep, true};
  if (!course.has_learned() || !stands_out(course, course.best)) return {};
  const double low = course.recent.quantile(0.25);
  // Most of the progress can be the trivial fall of the first steps.
  const bool has_doubled = course.best.level > 0 && low > 2 * course.best.level;
  const double share = has_doubled && has_rate_soared(course, rate) ? 0.03 : 0.25;
  if (has_rate_grown(course, rate) && low > course.having_lost(share))
    return {Trouble::kCreep, true};
  // Self-made targets and rewards raise a sound run's loss too, so it takes far more.
  if (course.has_negative_loss) return {};
  const bool is_unstable =
      (course.was_rewound || norm > 5 * course.best.norm) && !has_rate_restarted(course, rate);
  const bool had_halved = course.best.level < course.first_level / 2;
  const double limit = is_unstable  ? course.having_lost(0.5)
                       : had_halved ? course.having_lost(0.85)
                                    : HUGE_VAL;
  return {low > limit ? Trouble::kCreep : Trouble::kNone, false};
}

PM_HOST_DEVICE Alarm check_rise(const Course& course, const Sample& sample) {
  const Rise& rise = course.rise;
  if (!stands_out(course, rise.before)) return {};
  if (!course.has_learned()) return check_early_rise(course, sample.rate);
  const double level = course.recent.median(), low = course.recent.quantile(0.25);
  const bool jumped = has_rate_jumped(course, sample.rate);
  const bool blew_up = rise.peak > fmax(course.times_untrained(3), 3 * course.record);
  // After a blow-up from a jump of the rate, the guard's cap alone makes the loss fall again.
  const bool is_recovering = level - rise.before.level < 0.9 * (rise.earlier - rise.before.level);
  if (is_recovering && !(jumped && blew_up)) return {};

  if (!(jumped || blew_up || is_abrupt(course))) {
    return check_creep(course, sample.rate, sample.grad_norm);
  }
  const bool is_meant = rise.follows_edit || has_rate_restarted(course, sample.rate);
  if (is_meant && !blew_up && rise.losses < kPatienceAfterEdit) return {};
  const double share = blew_up ? 0.02 : is_meant ? 0.75 : jumped ? 0.1 : 0.25;
  if (low < rise.before.level + share * course.progress()) return {};
  if (course.has_negative_loss && !jumped && low < course.untrained) return {};
  const bool is_dead = rise.peak > course.times_untrained(10) && rise.losses >= 4 * kWindow &&
                       low > course.having_lost(0.85) && level < course.times_untrained(1.15);
  const bool runs_away = level > fmax(course.times_untrained(10), 10 * rise.onset);
  const bool is_sure = has_rate_grown(course, sample.rate) || runs_away || is_dead;
  return {Trouble::kRise, is_sure};
}

PM_HOST_DEVICE Alarm check_dead_start(const Course& course) {
  const double low = course.recent.quantile(0), high = course.recent.quantile(1);
  const bool is_stuck =
      low > kStillUntrained * course.untrained && high - low < course.untrained / 4;
  const bool is_due = course.since_blow_up > kPatienceAtStart && !course.has_learned();
  return {is_due && is_stuck && !course.has_negative_loss ? Trouble::kDeadStart : Trouble::kNone,
          true};
}

}  // namespace divergence

// Adds the step to the course.
PM_HOST_DEVICE Alarm watch_loss(Course& course, const Sample& sample) {
  using namespace divergence;
  const int64_t losses = course.losses;
  follow_loss(course, sample);
  if (course.losses == losses) return {};
  Rise& rise = course.rise;
  Alarm alarm = check_explosion(course, sample.rate);
  if (alarm.trouble != Trouble::kNone) return alarm;
  const bool counts = !is_erratic(course) || has_rate_grown(course, sample.rate);
  if (rise.losses == 0) {
    if (!counts || course.losses % kWindow != 0) return {};
    alarm = check_creep(course, sample.rate, course.usual.norm);
    return alarm.trouble != Trouble::kNone ? alarm : check_dead_start(course);
  }
  if (rise.losses % kWindow != 0) return {};
  if (counts && rise.losses > kWindow) alarm = check_rise(course, sample);
  rise.earlier = course.recent.median();
  return alarm;
}

}  // namespace pymonitor
