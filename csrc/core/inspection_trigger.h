// When to look at the model itself. On a device that is a wait, so it must be rare.
// See Note [The rewind's thresholds].
#pragma once

#include "core/divergence.h"

namespace pymonitor {

// Steps that were not finite, or vast, may come from broken weights.
struct InspectionTrigger {
  // One or two bad batches in a row are common, and broken weights fail on every batch.
  static constexpr double kSkipsBeforeInspection = 3;
  // Sound weights that keep failing may be too large for their precision.
  static constexpr double kSkipsBeforeAlarm = 16;
  // Times as long a streak must get before it is asked about again.
  static constexpr double kBackOff = 4;
  // A loss scaler skips a dozen steps to find its scale, so each counts for less than a skip.
  static constexpr double kOverflowWeight = 1.0 / 3;
  static constexpr double kScalerSearch = 12 * kOverflowWeight;
  // Steps between inspections, so that a run with many bad batches does not wait at each.
  static constexpr int64_t kPause = 64;

  int64_t count = 0;
  int64_t first_step = 0;  // of those that came close together
  int64_t last_step = 0;
  int64_t next_inspection = 0;
  int64_t streak_began = 0;
  double streak = 0;
  double streak_due = kSkipsBeforeAlarm;

  // Returns whether to look now.
  bool add(const LossHistory& history, const ObservedStep& now) {
    const double skip = now.is_nonfinite ? 1 : now.overflowed ? kOverflowWeight : 0;
    if (skip == 0) streak_due = kSkipsBeforeAlarm;
    if (streak == 0) streak_began = now.step;
    streak = skip > 0 ? streak + skip : 0;
    const bool is_vast = now.has_loss && divergence::is_vast(history, now.loss);
    if (!(now.is_nonfinite || is_vast || streak > kScalerSearch)) return false;
    const bool is_first = count++ == 0;
    if (is_first || now.step > last_step + RecentLosses::kLength) first_step = now.step;
    last_step = now.step;
    return streak == kSkipsBeforeInspection || (!is_first && now.step >= next_inspection);
  }

  bool began_before_streak() const { return count > 0 && first_step < streak_began; }
};

// Whether a layer may have been wiped: a few losses in a row have given back some of the progress.
inline bool has_just_jumped(const LossHistory& history) {
  using namespace loss_history;
  const Averages& before = history.rise.before;
  const double jump = fmax(kMaterialProgress * history.progress(), kBeyondNoise * before.noise);
  return history.rise.losses == RecentLosses::kFew && history.has_learned() &&
         history.recent.lowest(RecentLosses::kFew) > before.level + jump;
}

// Whether the first updates may have been too large to learn from. Normalisation hides that from
// the loss, which stays where it began, or stops halfway down while the rate climbs on.
inline bool has_stalled_at_start(const LossHistory& history, double rate) {
  // Losses from one look to the next, in which a sound run leaves its first level.
  constexpr int64_t kInterval = 32;
  // Shares of the untrained loss. A constant guess scores above the first.
  constexpr double kStillUntrained = 0.85, kHalfway = 0.5;

  const bool is_due = history.losses > 0 && history.is_early() && history.losses % kInterval == 0;
  const double level = history.recent.median();
  const bool is_new_data = history.is_rising() && history.is_rise_abrupt();
  const bool has_turned = level > history.best.level && rate > history.best.rate && !is_new_data;
  const double share = has_turned ? kHalfway : kStillUntrained;
  return is_due && !history.has_negative_loss && level > share * history.untrained;
}

// A blow-up at the start can kill most units, and leave the modest loss of a constant guess. Rare,
// large batches make the same curve, so only the gradients can tell.
struct DeadUnitTrigger {
  // Times both the untrained loss and the fading peak.
  static constexpr double kBlowUp = 2;
  // Time for the blow-up to pass, and its damage to show. No snapshot is taken meanwhile.
  static constexpr int64_t kStepsAfterBlowUp = 20;
  // Steps for which further blow-ups are ignored, since rare batches make many.
  static constexpr int64_t kPause = 256;
  // A run that is still above this share of its untrained loss is looked at after this many losses,
  // and again whenever their number has doubled.
  static constexpr double kStalled = 0.75;
  static constexpr int64_t kFirstMilestone = 64;
  static constexpr int64_t kStepsToConfirm = 3;

  bool is_waiting = false;
  bool is_confirming = false;
  bool had_learned = false;
  int64_t began = 0;  // 0 if there was no blow-up, and the run has only stalled
  int64_t due = 0;
  int64_t quiet_until = 0;

  // Returns whether to look now.
  bool add(const LossHistory& history, const ObservedStep& now) {
    if (!now.has_finite_loss() || !(history.unit() > 0)) return false;
    if (is_waiting) {
      if (now.step < due) return false;
      is_waiting = false;
      return !had_learned;  // a run that had learned shows a rise
    }
    const int64_t step = now.step, losses = history.losses;
    const bool blows_up =
        now.loss > fmax(history.times_untrained(kBlowUp), kBlowUp * history.fading_peak);
    const bool is_milestone = losses >= kFirstMilestone && (losses & (losses - 1)) == 0;
    if (blows_up && step >= quiet_until) {
      *this = {true, false, history.has_learned(), step, step + kStepsAfterBlowUp, step + kPause};
    } else if (is_milestone && !history.has_negative_loss &&
               history.recent.lower_quartile() > kStalled * history.untrained) {
      *this = {true, false, false, 0, step, quiet_until};
    }
    return false;
  }

  // One batch can leave most units idle. Returns whether a second one has agreed.
  bool confirm(int64_t step) {
    is_waiting = is_confirming = !is_confirming;
    due = step + kStepsToConfirm;
    return !is_waiting;
  }
};

}  // namespace pymonitor
