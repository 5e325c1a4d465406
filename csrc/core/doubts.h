// When to look at the model itself. On a device that is a wait, so it must be rare.
#pragma once

#include "core/divergence.h"

namespace pymonitor {

// Steps that were not finite, or vast, may come from broken weights.
struct Doubts {
  static constexpr int64_t kSkipsBeforeAlarm = 16;

  int64_t count = 0;
  int64_t first_step = 0;  // of those that came close together
  int64_t last_step = 0;
  int64_t next_inspection = 0;
  int64_t streak_began = 0;
  double streak = 0;
  double streak_due = kSkipsBeforeAlarm;

  // Returns whether to look now.
  bool add(const Course& course, const Sample& sample) {
    // A loss scaler skips a dozen steps to find its scale.
    const double skip = sample.is_nonfinite ? 1 : sample.overflowed ? 1.0 / 3 : 0;
    if (skip == 0) streak_due = kSkipsBeforeAlarm;
    if (streak == 0) streak_began = sample.step;
    streak = skip > 0 ? streak + skip : 0;
    const bool is_vast = sample.has_loss && divergence::is_vast(course, sample.loss);
    if (!(sample.is_nonfinite || is_vast || streak > 4)) return false;
    const bool is_first = count++ == 0;
    if (is_first || sample.step > last_step + RecentLosses::kLength) first_step = sample.step;
    last_step = sample.step;
    return streak == 3 || (!is_first && sample.step >= next_inspection);
  }

  bool began_before_streak() const { return count > 0 && first_step < streak_began; }
};

// Whether a layer may have been wiped: three losses in a row have given back much of the progress.
inline bool has_just_jumped(const Course& course) {
  constexpr int64_t kLosses = 3;
  const Usual& before = course.rise.before;
  const double jump = fmax(course.progress() / 10, 3 * before.noise);
  return course.rise.losses == kLosses && course.has_learned() &&
         course.recent.quantile(0, kLosses) > before.level + jump;
}

// Whether the first updates may have been too large to learn from. Normalisation hides that from
// the loss, which stays where it began, or stops halfway down while the rate climbs on.
inline bool has_stalled_at_start(const Course& course, double rate) {
  const bool is_due = course.losses > 0 && course.losses < course::kEarlyRun &&
                      course.losses % divergence::kPatienceAtStart == 0;
  const double level = course.recent.median();
  const bool is_new_data = course.rise.losses > 0 && is_abrupt(course);
  const bool has_turned = level > course.best.level && rate > course.best.rate && !is_new_data;
  const double share = has_turned ? 0.5 : divergence::kStillUntrained;
  return is_due && !course.has_negative_loss && level > share * course.untrained;
}

// A blow-up can kill most units, and leave the modest loss of a constant guess. Rare, large batches
// make the same curve, so only the gradients can tell.
struct DeadUnitWatch {
  static constexpr int64_t kSettling = 20;
  static constexpr int64_t kPause = 256;

  bool is_waiting = false;
  bool is_confirming = false;
  bool had_learned = false;
  int64_t began = 0;  // 0 if there was no blow-up, and the run has only stalled
  int64_t due = 0;
  int64_t quiet_until = 0;
  double jump = 1;  // the blow-up's first loss, in multiples of the untrained one

  // Returns whether to look now.
  bool add(const Course& course, const Sample& sample) {
    if (!sample.has_loss || !is_finite(sample.loss) || !(course.unit() > 0)) return false;
    if (is_waiting) {
      if (sample.step < due) return false;
      is_waiting = false;
      return !had_learned || course.recent.quantile(0.25) > course.having_lost(0.1);
    }
    const bool blows_up = sample.loss > fmax(course.times_untrained(2), 2 * course.record);
    const bool is_milestone = course.losses >= 64 && (course.losses & (course.losses - 1)) == 0;
    if (blows_up && sample.step >= quiet_until) {
      const int64_t step = sample.step;
      *this = {true, false, course.has_learned(), step, step + kSettling, step + kPause};
      jump = 1 + (sample.loss - course.untrained) / course.unit();
    } else if (is_milestone && !course.has_negative_loss &&
               course.recent.quantile(0.25) > 0.75 * course.untrained) {
      *this = {true, false, false, 0, sample.step, quiet_until};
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
