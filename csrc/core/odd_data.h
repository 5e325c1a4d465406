// After a trial in which the old weights too did badly, the data has changed. That may be for good,
// or a bad shard, which the old weights get the better of once it is over. This says when to look.
#pragma once

#include "core/course.h"
#include "core/rate_limit.h"

namespace pymonitor {

class OddData {
 public:
  bool is_open = false;
  int64_t anchor_step = 0;  // of the best snapshot from before
  double halfway = 0;       // the loss at which half of that snapshot's progress is gone
  RateLimit limit{};        // this and `tries` as they were before, for when the data is back
  int64_t tries = 0;

  void note_trial(int64_t step, double loss) {
    if (!is_open) {
      opened_at_ = step;
      pause_ = RecentLosses::kLength;
    }
    is_open = true;
    is_wanted_ = false;
    tried_at_ = step;
    tried_loss_ = level_ = loss;
    flat_steps_ = 0;
  }

  // Whether the model has learned the new data, or has recovered by itself.
  bool is_over(const Course& course) const {
    return course.recent.count >= 4 && course.recent.quantile(1, 4) < halfway;
  }

  // A trial that fails costs a batch, so they get rarer.
  bool is_trial_due(const Course& course, int64_t step) {
    if (course.recent.count < RecentLosses::kLength) return false;
    if (is_over(course)) return true;
    const int64_t waited = step - tried_at_;
    is_wanted_ |= leaves_plateau(course) || has_stepped(course.recent) ||
                  (tried_loss_ > 0 && course.recent.median() < tried_loss_ / 4);
    const bool is_overdue = waited >= kLongestPause && 2 * waited >= tried_at_ - opened_at_;
    if (!(is_overdue || (is_wanted_ && waited >= pause_))) return false;
    pause_ = pause_ < kLongestPause ? pause_ + RecentLosses::kLength : pause_;
    return true;
  }

 private:
  static constexpr int64_t kLongestPause = 96;
  static constexpr int64_t kPlateau = 24;

  static bool has_stepped(const RecentLosses& recent) {
    const double low = recent.quantile(0, 4), high = recent.quantile(1, 4);
    const double old_low = recent.quantile(0, 4, 4), old_high = recent.quantile(1, 4, 4);
    const double gap = fmax(low - old_high, old_low - high);
    return gap > fmax(high - low + old_high - old_low, fabs(old_low) / 10);
  }

  // A model that has unlearned all on noise shows no step when sound data is back.
  bool leaves_plateau(const Course& course) {
    const double level = course.recent.median();
    if (fabs(level - level_) <= fmax(2 * course.usual.noise, fabs(level_) / 25)) {
      ++flat_steps_;
      return false;
    }
    const bool was_flat = flat_steps_ >= kPlateau;
    level_ = level;
    flat_steps_ = 0;
    return was_flat;
  }

  bool is_wanted_ = false;
  int64_t opened_at_ = 0, tried_at_ = 0, pause_ = 0, flat_steps_ = 0;
  double tried_loss_ = 0, level_ = 0;
};

}  // namespace pymonitor
