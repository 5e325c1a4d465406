// When to look at the model itself. On a device that is a wait, so it must be rare.
#pragma once

#include "core/divergence.h"

namespace pymonitor {

// Steps that were not finite, or vast, may come from broken weights.
struct InspectionTrigger {
  static constexpr int64_t kSkipsBeforeAlarm = 16;

  int64_t count = 0;
  int64_t first_step = 0;  // of those that came close together
  int64_t last_step = 0;
  int64_t next_inspection = 0;
  int64_t streak_began = 0;
  double streak = 0;
  double streak_due = kSkipsBeforeAlarm;

  // Returns whether to look now.
  bool add(const LossHistory& history, const ObservedStep& now) {
    // A loss scaler skips a dozen steps to find its scale.
    const double skip = now.is_nonfinite ? 1 : now.overflowed ? 1.0 / 3 : 0;
    if (skip == 0) streak_due = kSkipsBeforeAlarm;
    if (streak == 0) streak_began = now.step;
    streak = skip > 0 ? streak + skip : 0;
    const bool is_vast = now.has_loss && divergence::is_vast(history, now.loss);
    if (!(now.is_nonfinite || is_vast || streak > 4)) return false;
    const bool is_first = count++ == 0;
    if (is_first || now.step > last_step + RecentLosses::kLength) first_step = now.step;
    last_step = now.step;
    return streak == 3 || (!is_first && now.step >= next_inspection);
  }

  bool began_before_streak() const { return count > 0 && first_step < streak_began; }
};

// Whether a layer may have been wiped: three losses in a row have given back much of the progress.
inline bool has_just_jumped(const LossHistory& history) {
  constexpr int64_t kLosses = 3;
  const Averages& before = history.rise.before;
  const double jump = fmax(history.progress() / 10, 3 * before.noise);
  return history.rise.losses == kLosses && history.has_learned() &&
         history.recent.quantile(0, kLosses) > before.level + jump;
}

// Whether the first updates may have been too large to learn from. Normalisation hides that from
// the loss, which stays where it began, or stops halfway down while the rate climbs on.
inline bool has_stalled_at_start(const LossHistory& history, double rate) {
  const bool is_due = history.losses > 0 && history.losses < loss_history::kEarlyRun &&
                      history.losses % divergence::kPatienceAtStart == 0;
  const double level = history.recent.median();
  const bool is_new_data = history.rise.losses > 0 && is_abrupt(history);
  const bool has_turned = level > history.best.level && rate > history.best.rate && !is_new_data;
  const double share = has_turned ? 0.5 : divergence::kStillUntrained;
  return is_due && !history.has_negative_loss && level > share * history.untrained;
}

// A blow-up can kill most units, and leave the modest loss of a constant guess. Rare, large batches
// make the same curve, so only the gradients can tell.
struct DeadUnitTrigger {
  static constexpr int64_t kStepsAfterBlowUp = 20;
  static constexpr int64_t kPause = 256;

  bool is_waiting = false;
  bool is_confirming = false;
  bool had_learned = false;
  int64_t began = 0;  // 0 if there was no blow-up, and the run has only stalled
  int64_t due = 0;
  int64_t quiet_until = 0;
  double jump = 1;  // the blow-up's first loss, in multiples of the untrained one

  // Returns whether to look now.
  bool add(const LossHistory& history, const ObservedStep& now) {
    if (!now.has_loss || !is_finite(now.loss) || !(history.unit() > 0)) return false;
    if (is_waiting) {
      if (now.step < due) return false;
      is_waiting = false;
      return !had_learned || history.recent.quantile(0.25) > history.having_lost(0.1);
    }
    const bool blows_up = now.loss > fmax(history.times_untrained(2), 2 * history.record);
    const bool is_milestone = history.losses >= 64 && (history.losses & (history.losses - 1)) == 0;
    if (blows_up && now.step >= quiet_until) {
      const int64_t step = now.step;
      *this = {true, false, history.has_learned(), step, step + kStepsAfterBlowUp, step + kPause};
      jump = 1 + (now.loss - history.untrained) / history.unit();
    } else if (is_milestone && !history.has_negative_loss &&
               history.recent.quantile(0.25) > 0.75 * history.untrained) {
      *this = {true, false, false, 0, now.step, quiet_until};
    }
    return false;
  }

  // One batch can leave most units idle. Returns whether a second one has agreed.
  bool confirm(int64_t step) {
    is_waiting = is_confirming = !is_confirming;
    due = step + 3;
    return !is_waiting;
  }
};

}  // namespace pymonitor
