// What is usual for a run, and which steps stand out from it. Nothing here limits a step.
#pragma once

#include "core/verdict.h"

namespace pymonitor {

// A running mean and mean absolute deviation.
struct Level {
  int64_t count;
  double mean;
  double deviation;
};

struct Peak {
  double norm;  // 0 before there is one
  double loss;  // a magnitude
};

// What core/outliers.h has seen of late.
struct Outliers {
  int64_t was_odd;   // the latest step
  Peak lone;         // of that step, for the peak, if it turns out to have stood alone
  int64_t burst;     // its length so far
  int64_t credit;    // vast steps add to it and others use it up. They are held while it lasts
  double vast_loss;  // the latest
  int64_t similar_losses;  // a count for has_lasted()
};

// What the rule has learned. See Note [State is plain words]. It is saved in checkpoints, so a
// change to it or to its meaning needs a migration in pymonitor/guard/checkpoint.py.
struct Baseline {
  int64_t steps;
  Level log_norm;
  Level loss;
  double highest_loss;
  double weight_norm;  // under SGD, the largest so far
  // Each is a count for has_lasted().
  int64_t spikes;
  int64_t high_norms;
  int64_t statistic_jumps;
  int64_t low_losses;
  // For core/outliers.h and core/instability.h.
  Peak peak;        // of the steps that were accepted. Its norm fades
  double widening;  // what the latest spike multiplied that norm by, fading too
  double lowest_loss;
  int64_t is_trivial;
  int64_t has_halved;
  int64_t gradients;  // the most tensors that have had one
  Outliers outliers;
  int64_t capped_steps;  // how many more are held after a sign of instability
  // For core/ceiling.h.
  double first_weight_norm;
  double peak_rate;  // core/instability.h reads it too
  int64_t is_uncapped;
};

namespace rule {

constexpr double kRate = 0.01;
constexpr int64_t kWarmUpSteps = 20;
constexpr double kFirstDeviation = 0.3;
constexpr double kLn1_5 = 0.405465108108164;
constexpr double kLn10 = 2.302585092994046;
constexpr int64_t kLastingSpikes = 8;
constexpr int64_t kLastingHighNorms = 128;
// What comes on over 1 step in 5 is part of the data. See has_lasted().
constexpr int64_t kFrequent = 4;
// An SGD step that moves the weights by this share of their norm is safe, whatever its direction.
constexpr double kSafeShare = 0.03;

// Whether the condition has now held for more than `limit` steps. A step on which it does not hold
// takes back 1 / `weight` of one, so it adds up if it holds on over 1 step in `weight` + 1. The cap
// on the count lets it end as quickly.
PM_HOST_DEVICE bool has_lasted(int64_t& count, bool holds, int64_t limit, int64_t weight = 1) {
  count += holds ? weight * (count < 2 * limit * weight) : -(count > 0);
  return count > limit * weight;
}

PM_HOST_DEVICE void learn(Level& level, double innovation) {
  const double rate = fmax(kRate, 1 / static_cast<double>(++level.count));
  level.mean += rate * innovation;
  level.deviation += rate * (fabs(innovation) - level.deviation);
}

PM_HOST_DEVICE double usual_width(const Level& log_norm) {
  return fmax(2 * log_norm.deviation, kLn1_5);
}

// Starts a level at its first value, or again if that value turns out to have been the outlier.
PM_HOST_DEVICE void begin_levels(Baseline& usual, const Measurement& now, double log_norm) {
  const Level& norms = usual.log_norm;
  const Level& losses = usual.loss;
  if (norms.count == 0 || (norms.count < kWarmUpSteps && norms.mean - log_norm > kLn10)) {
    usual.log_norm = {0, log_norm, kFirstDeviation};
  }
  const bool fell_tenfold = now.loss > 0 && losses.mean > 10 * now.loss;
  if (now.has_loss && (losses.count == 0 || (losses.count < kWarmUpSteps && fell_tenfold))) {
    usual.loss = {0, now.loss, fabs(now.loss)};
    usual.highest_loss = now.loss;
  }
}

PM_HOST_DEVICE bool is_loss_spike(const Baseline& usual, double value) {
  const Level& loss = usual.loss;
  const double progress = usual.highest_loss - loss.mean;
  const double limit = fmax(10 * loss.deviation, fmax(fabs(loss.mean), progress / 2));
  const bool has_scale = limit > 0 || loss.count >= kWarmUpSteps;
  return has_scale && value - loss.mean > limit;
}

PM_HOST_DEVICE Reason spike_in(const Baseline& usual, const Measurement& now, double excess) {
  if (excess > fmax(8 * usual.log_norm.deviation, kLn10)) return Reason::kGradSpike;
  return now.has_loss && is_loss_spike(usual, now.loss) ? Reason::kLossSpike : Reason::kNone;
}

// Moves the levels towards a step that is no spike.
PM_HOST_DEVICE void follow(Baseline& usual, const Measurement& now, double log_norm) {
  Level& norms = usual.log_norm;
  const double width = usual_width(norms);
  const bool is_high = log_norm - norms.mean > width;
  // Such a norm is left out, or the ceiling would follow a diverging run upwards.
  const bool is_diverging = is_high && !now.is_sgd && norms.count >= kWarmUpSteps && now.has_loss &&
                            now.loss > usual.loss.mean;
  if (has_lasted(usual.high_norms, is_high, kLastingHighNorms)) {
    norms = {1, log_norm, kFirstDeviation};
    usual.high_norms = 0;
  } else if (norms.count == 0) {
    norms.count = 1;
  } else if (!is_diverging) {
    learn(norms, fmax(-width, fmin(width, log_norm - norms.mean)));
  }
  if (now.has_loss && usual.loss.count == 0) {
    usual.loss.count = 1;
  } else if (now.has_loss) {
    // Halved first, since the difference of two finite doubles can overflow.
    learn(usual.loss, 2 * fmax(-1e300, fmin(1e300, now.loss / 2 - usual.loss.mean / 2)));
    usual.highest_loss = fmax(usual.highest_loss, usual.loss.mean);
  }
}

PM_HOST_DEVICE void note_weights(Baseline& usual, const Measurement& now) {
  if (now.weight_norm > 0 && is_finite(now.weight_norm)) {
    // At least 1, since beside weights that start at zero every step is huge.
    usual.weight_norm = fmax(fmax(usual.weight_norm, now.weight_norm), 1.0);
  }
}

}  // namespace rule

// The weights' norm changes slowly after the start, and measuring it is a second pass.
PM_HOST_DEVICE bool weights_are_due(int64_t step) { return step < 100 || step % 100 == 0; }

}  // namespace pymonitor
