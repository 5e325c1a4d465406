// A bad shard that the model can learn, such as one whose labels are off by one, shows only as two
// jumps of the loss: into it, and out of it. So does a task that comes back, and must be kept. This
// takes only a short stretch in a long calm for a shard, and only once.
#pragma once

#include "core/divergence.h"

namespace pymonitor {

class LearnedBadShard {
 public:
  static constexpr int64_t kLongest = 2000;

  int64_t began = -1;  // the first step of the stretch, while there is one
  bool is_spent = false;

  bool is_open() const { return began >= 0; }

  void restart_calm(int64_t step) {
    began = -1;
    calm_since_ = step;
  }

  // Returns whether the earlier data may just have come back.
  bool add(const LossHistory& history, int64_t step) {
    if (is_open() && step > deadline_) began = -1;
    if (!is_open()) {
      // Data that is sorted by class makes smaller jumps all the time.
      const double jump = fmax(history.progress() / 2, 8 * history.best.noise);
      least_jump_ = history.has_learned() && !divergence::is_erratic(history) ? jump : HUGE_VAL;
    }
    if (is_spent || !has_jumped(history.recent)) return false;
    if (is_open()) return step >= began + 2 * RecentLosses::kLength;
    const int64_t longest = (step - calm_since_) / 3;
    least_jump_ /= 2;  // the model may not have learned all of the shard
    began = calm_since_ = step + 1 - kRecent;
    deadline_ = step + (longest < kLongest ? longest : kLongest);
    return false;
  }

 private:
  static constexpr int64_t kRecent = 3;

  bool has_jumped(const RecentLosses& recent) const {
    if (recent.count < RecentLosses::kLength) return false;
    const double low = recent.quantile(0, RecentLosses::kLength, kRecent);
    const double high = recent.quantile(1, RecentLosses::kLength, kRecent);
    return recent.quantile(0, kRecent) - high > fmax(least_jump_, high - low);
  }

  int64_t calm_since_ = 0, deadline_ = 0;
  double least_jump_ = HUGE_VAL;
};

}  // namespace pymonitor
