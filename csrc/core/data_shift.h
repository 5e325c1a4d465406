// After a check that has cleared the weights, the data has changed. That may be for good, or a bad
// shard, which the old weights get the better of once it is over. This says when to look again.
// See Note [The rewind's thresholds].
#pragma once

#include "core/loss_history.h"

namespace pymonitor {

class DataShift {
 public:
  bool is_open = false;
  bool has_just_changed = false;  // which is why the latest check was due
  int64_t opened_at = 0;

  // For a run that goes on at this loss after a check. `best` is the history of the best snapshot.
  // Returns whether the data is still far from what that had learned.
  bool note_check(int64_t step, double loss, const LossHistory& best) {
    shifted_above_ = best.has_learned() ? best.having_lost(kLostShare) : HUGE_VAL;
    if (!(loss > shifted_above_)) return is_open = false;
    if (!is_open) {
      opened_at = step;
      pause_ = 0;
    }
    has_just_changed = false;
    checked_at_ = step;
    level_ = loss;
    flat_steps_ = 0;
    return is_open = true;
  }

  // A check reads a whole snapshot on each of its steps, so they get rarer.
  bool is_check_due(const LossHistory& history, int64_t step) {
    if (history.recent.count < RecentLosses::kLength) return false;
    has_just_changed |= leaves_plateau(history) || has_stepped(history.recent);
    // The model has learned the new data, or has recovered by itself.
    if (history.recent.highest(kHalfWindow) < shifted_above_) return true;
    const int64_t waited = step - checked_at_;
    const bool is_overdue = waited >= kLongestPause && 2 * waited >= checked_at_ - opened_at;
    if (!(is_overdue || (has_just_changed && waited >= pause_))) return false;
    pause_ += pause_ < kLongestPause;
    return true;
  }

 private:
  static constexpr int64_t kHalfWindow = RecentLosses::kLength / 2;
  // Of the progress. Data that costs less than this is not worth going back for.
  static constexpr double kLostShare = 0.5;
  // Steps, so that checks of a dozen steps take up little of a long shift.
  static constexpr int64_t kLongestPause = 96;
  // A plateau lasts this many steps, within this much noise or this share of its level.
  static constexpr int64_t kPlateauSteps = 3 * RecentLosses::kLength;
  static constexpr double kPlateauNoise = 2, kPlateauShare = 0.04;

  // Whether the halves of the window are further apart than they are wide, and than half the lower.
  static bool has_stepped(const RecentLosses& recent) {
    const double low = recent.lowest(kHalfWindow), high = recent.highest(kHalfWindow);
    const double old_low = recent.lowest(kHalfWindow, kHalfWindow);
    const double old_high = recent.highest(kHalfWindow, kHalfWindow);
    const double gap = fmax(low - old_high, old_low - high);
    return gap > fmax(high - low + old_high - old_low, fmin(fabs(low), fabs(old_low)) / 2);
  }

  // A model that has unlearned all on noise shows no step when sound data is back.
  bool leaves_plateau(const LossHistory& history) {
    const double level = history.recent.median();
    const double width = fmax(kPlateauNoise * history.usual.noise, kPlateauShare * fabs(level_));
    if (fabs(level - level_) <= width) {
      ++flat_steps_;
      return false;
    }
    const bool was_flat = flat_steps_ >= kPlateauSteps;
    level_ = level;
    flat_steps_ = 0;
    return was_flat;
  }

  int64_t checked_at_ = 0, pause_ = 0, flat_steps_ = 0;
  double level_ = 0, shifted_above_ = 0;
};

}  // namespace pymonitor
