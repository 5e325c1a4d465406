// A bad shard that the model can learn, such as one whose labels are off by one, shows only as two
// jumps of the loss: into it, and out of it. So does a task that comes back, and must be kept. This
// takes only a short stretch in a long calm for a shard, and only once.
// See Note [The rewind's thresholds].
#pragma once

#include <algorithm>

#include "core/divergence.h"

namespace pymonitor {

class LearnedBadShard {
 public:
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
      const double jump = fmax(kJumpShare * history.progress(), kJumpNoise * history.best.noise);
      least_jump_ = history.has_learned() && !divergence::is_erratic(history) ? jump : HUGE_VAL;
    }
    if (is_spent || !has_jumped(history.recent)) return false;
    if (is_open()) return step >= began + kShortest;
    deadline_ = step + std::min((step - calm_since_) / kCalmPerStep, kLongest);
    began = calm_since_ = step + 1 - RecentLosses::kFew;
    return false;
  }

 private:
  // Of the progress, and times the noise. Data that is sorted by class makes smaller jumps.
  static constexpr double kJumpShare = 0.5, kJumpNoise = 8;
  // In steps. Any sooner, and the second jump is still part of the first.
  static constexpr int64_t kShortest = 2 * RecentLosses::kLength;
  // A rewind would give up too much after a longer one.
  static constexpr int64_t kLongest = 2000;
  // Steps of calm before it, for each of its own. Tasks that take turns get more even shares.
  static constexpr int64_t kCalmPerStep = 3;

  bool has_jumped(const RecentLosses& recent) const {
    if (recent.count < RecentLosses::kLength) return false;
    const double low = recent.lowest(RecentLosses::kLength, RecentLosses::kFew);
    const double high = recent.highest(RecentLosses::kLength, RecentLosses::kFew);
    return recent.lowest(RecentLosses::kFew) - high > fmax(least_jump_, high - low);
  }

  int64_t calm_since_ = 0, deadline_ = 0;
  double least_jump_ = HUGE_VAL;
};

}  // namespace pymonitor
