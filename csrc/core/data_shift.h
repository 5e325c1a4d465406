// After a check that has cleared the weights, the data has changed. That may be for good, or a bad
// shard, which the old weights get the better of once it is over. This says when to look again.
#pragma once

#include "core/loss_history.h"
#include "core/rate_limit.h"

namespace pymonitor {

class DataShift {
 public:
  bool is_open = false;
  bool has_just_changed = false;  // which is why the latest check was due
  int64_t opened_at = 0;
  double halfway = 0;  // the loss at which half of the earlier progress is gone
  RateLimit limit{};   // this and `tries` as they were before, for when the data is back
  int64_t tries = 0;

  void note_limit(const RateLimit& earlier_limit, int64_t earlier_tries) {
    limit = earlier_limit;
    tries = earlier_tries;
  }

  void note_check(int64_t step, double loss) {
    if (!is_open) {
      opened_at = step;
      pause_ = 0;
    }
    is_open = true;
    has_just_changed = false;
    checked_at_ = step;
    level_ = loss;
    flat_steps_ = 0;
  }

  // Whether the model has learned the new data, or has recovered by itself.
  bool is_over(const LossHistory& history) const {
    return history.recent.count >= 4 && history.recent.quantile(1, 4) < halfway;
  }

  // A check reads a whole snapshot on each of its steps, so they get rarer.
  bool is_check_due(const LossHistory& history, int64_t step) {
    if (history.recent.count < RecentLosses::kLength) return false;
    has_just_changed |= leaves_plateau(history) || has_stepped(history.recent);
    if (is_over(history)) return true;
    const int64_t waited = step - checked_at_;
    const bool is_overdue = waited >= kLongestPause && 2 * waited >= checked_at_ - opened_at;
    if (!(is_overdue || (has_just_changed && waited >= pause_))) return false;
    pause_ += pause_ < kLongestPause;
    return true;
  }

 private:
  static constexpr int64_t kLongestPause = 96;
  static constexpr int64_t kPlateau = 24;

  static bool has_stepped(const RecentLosses& recent) {
    const double low = recent.quantile(0, 4), high = recent.quantile(1, 4);
    const double old_low = recent.quantile(0, 4, 4), old_high = recent.quantile(1, 4, 4);
    const double gap = fmax(low - old_high, old_low - high);
    return gap > fmax(high - low + old_high - old_low, fmin(fabs(low), fabs(old_low)) / 2);
  }

  // A model that has unlearned all on noise shows no step when sound data is back.
  bool leaves_plateau(const LossHistory& history) {
    const double level = history.recent.median();
    if (fabs(level - level_) <= fmax(2 * history.usual.noise, fabs(level_) / 25)) {
      ++flat_steps_;
      return false;
    }
    const bool was_flat = flat_steps_ >= kPlateau;
    level_ = level;
    flat_steps_ = 0;
    return was_flat;
  }

  int64_t checked_at_ = 0, pause_ = 0, flat_steps_ = 0;
  double level_ = 0;
};

}  // namespace pymonitor
