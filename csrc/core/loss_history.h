// What the loss has done over a run, and the rise that it is in. Nothing here raises an alarm.
//
// Note [The rewind's thresholds]
// They were set on the shaping runs of benchmarks/rewind, and none is derived. The comment on each
// says what it tells apart. A new branch must move the result of such a run, or come with a test
// of an input that those runs lack.
#pragma once

#include "core/recent_losses.h"

namespace pymonitor {

// One judged step.
struct ObservedStep {
  int64_t step;
  double loss;
  bool has_loss;
  double grad_norm;
  double rate;  // the highest that a group really used, or 0 if that is not known
  bool is_nonfinite;
  bool overflowed;      // says the loss scaler
  double earlier_loss;  // the highest mean loss before the run was resumed, or -infinity

  PM_HOST_DEVICE bool has_finite_loss() const { return has_loss && is_finite(loss); }
  PM_HOST_DEVICE bool has_no_gradient() const { return is_nonfinite || overflowed; }
};

// Running averages at one point of the run.
struct Averages {
  double level;  // of a typical batch
  double noise;  // how far one loss is from the next
  double norm;
  double rate;  // it lags an increase, so that it is still the old one when trouble shows
};

// The losses since one that was clearly above the usual level.
struct Rise {
  int64_t losses;  // 0 if there is no rise
  int64_t began;
  Averages before;
  double first;
  double peak;
  double onset;    // the median of its first losses
  double earlier;  // the median when it was last assessed
  int64_t follows_edit;
};

namespace loss_history {

// Noise alone seldom moves a loss by this many times its usual step.
constexpr double kBeyondNoise = 3;
// A smaller fall from the first level can be luck, or the output's bias finding the mean.
constexpr double kLearnedShare = 0.1;
// A rise must be large enough to matter: a share of the progress, kept between two shares of the
// level itself, since the progress can be nothing or many times the level.
constexpr double kMaterialProgress = 0.1;
constexpr double kLeastMaterialLevel = 0.05, kMostMaterialLevel = 0.5;

// Trouble in a young run is put down to its rate, as no rate has been seen to work for long.
constexpr int64_t kYoungRun = 100;
// Up to here, starting again costs a run next to nothing.
constexpr int64_t kEarlyRun = 200;
// A rise that has drawn no alarm in this many losses is the run's new level.
constexpr int64_t kLongestRise = 64;

// Over how many steps each average runs. The rarer a thing is, the longer it takes to measure.
constexpr double kLevelSteps = 16, kNoiseSteps = 32, kRareBatchSteps = 128;
// A peak counts half after 350 steps, so that the untrained model's losses are forgotten.
constexpr double kPeakFading = 0.998;
// The usual rate follows a warm-up, and needs over 20 steps to follow a threefold jump.
constexpr double kRateCatchUp = 1.05;
// Within this much noise of its best level, a run is at its best.
constexpr double kNearBest = 0.5;
// One spike of the gradient must not pass for its usual norm. The second term lets that leave zero.
constexpr double kLargestNormGrowth = 10, kLeastNorm = 1e-12;
// A batch with this many times the loss of both its neighbours holds a rare target.
constexpr double kRareBatch = 10;

// A warm-up multiplies the rate on each of these, and their losses show if the first was corrupt.
constexpr int64_t kFirstLosses = 4;
// No model learns so fast that its first loss is this many times the next few.
constexpr double kCorruptFirstLoss = 100;
// Sums and differences of such losses stay finite.
constexpr double kLargestLoss = 1e300;
// A loss under this share of its gradient's norm is a sum of terms that cancel, as a policy's is.
// The terms themselves are about kTermsPerNorm times that norm, or more.
constexpr double kCancelled = 1e-3;
constexpr double kTermsPerNorm = 0.1;

}  // namespace loss_history

// See Note [State is plain words]. It is saved in checkpoints, so a change to it or to its meaning
// needs a migration in pymonitor/guard/checkpoint.py.
struct LossHistory {
  int64_t losses;
  RecentLosses recent;
  double first_loss;
  double untrained;           // the first loss, or a higher level that was accepted later
  double first_level;         // the same from the first few, which one odd batch cannot move
  double fading_peak;         // the largest magnitude of late, outside the present rise
  double rare_peak;           // the largest loss that was far above both of its neighbours
  double rare_share;          // what such batches add to the mean loss
  int64_t has_negative_loss;  // or one that began at zero, and so can go either way
  double proven_rate;         // the highest at which the run has been at its best
  Averages usual;
  Averages best;
  Rise rise;

  PM_HOST_DEVICE bool is_rising() const { return rise.losses > 0; }
  PM_HOST_DEVICE bool is_young() const { return losses < loss_history::kYoungRun; }
  PM_HOST_DEVICE bool is_early() const { return losses < loss_history::kEarlyRun; }
  PM_HOST_DEVICE const Averages& before_rise() const { return is_rising() ? rise.before : usual; }

  PM_HOST_DEVICE double progress() const { return untrained - best.level; }
  // The loss at which this share of the progress is gone.
  PM_HOST_DEVICE double having_lost(double share) const { return best.level + share * progress(); }
  // What "many times the untrained loss" is measured in, also if losses can be negative.
  PM_HOST_DEVICE double unit() const { return fmax(fabs(untrained), progress()); }
  PM_HOST_DEVICE double times_untrained(double times) const {
    return untrained + (times - 1) * unit();
  }

  PM_HOST_DEVICE bool has_learned() const {
    using namespace loss_history;
    return first_level - best.level >
           fmax(kLearnedShare * fabs(first_level), kBeyondNoise * best.noise);
  }

  // The least rise from this level that matters, however little noise there is.
  PM_HOST_DEVICE double material_rise(double level) const {
    using namespace loss_history;
    return fmax(kLeastMaterialLevel * fabs(level),
                fmin(kMaterialProgress * progress(), kMostMaterialLevel * fabs(level)));
  }

  // Whether the rise came at once, as from a fault or new data, and did not build up.
  PM_HOST_DEVICE bool is_rise_abrupt() const {
    return rise.onset - rise.before.level > (recent.median() - best.level) / 2;
  }
};

namespace loss_history {

// A plain mean until there are more values than `steps`.
PM_HOST_DEVICE void approach(double& average, double value, double steps, int64_t count) {
  average += 1 / fmin(steps, static_cast<double>(count)) * (value - average);
}

PM_HOST_DEVICE bool is_ordinary(const LossHistory& history, double loss, const Averages& usual) {
  return loss <= usual.level + fmax(kBeyondNoise * usual.noise, history.material_rise(usual.level));
}

PM_HOST_DEVICE void begin(LossHistory& history, const ObservedStep& now, double loss) {
  history.first_loss = history.untrained = history.first_level = loss;
  history.fading_peak = fabs(loss);
  history.usual = history.best = {loss, 0, now.grad_norm, now.rate};
}

PM_HOST_DEVICE void follow_sign(LossHistory& history, const ObservedStep& now, double loss) {
  const bool cancels = is_finite(now.grad_norm) && fabs(loss) <= kCancelled * now.grad_norm;
  history.has_negative_loss |= loss < 0 || (cancels && history.losses <= RecentLosses::kLength);
  if (cancels && history.has_negative_loss) {
    history.fading_peak = fmax(history.fading_peak, kTermsPerNorm * now.grad_norm);
  }
}

PM_HOST_DEVICE void follow_first_losses(LossHistory& history, const ObservedStep& now) {
  if (history.losses == kFirstLosses && now.loss > 0) {
    const double next = history.recent.highest(kFirstLosses - 1);
    if (history.untrained > kCorruptFirstLoss * next) begin(history, now, next);
  }
  if (history.is_rising()) return;
  // The lower median, so that a blow-up on the second step does not pass for the first level.
  history.first_level = fmax(history.recent.lower_median(), now.earlier_loss);
  history.untrained = fmax(history.untrained, history.first_level);
}

PM_HOST_DEVICE void follow_calm_step(LossHistory& history, const ObservedStep& now, double loss) {
  Averages& usual = history.usual;
  // The medians overlap, so only one in each window is a new value.
  const int64_t medians = 1 + history.losses / RecentLosses::kLength;
  approach(usual.level, history.recent.median(), kLevelSteps, medians);
  if (is_finite(now.grad_norm)) {
    const double norm = fmin(now.grad_norm, kLargestNormGrowth * usual.norm + kLeastNorm);
    approach(usual.norm, norm, kLevelSteps, history.losses);
  }
  const bool is_rate_new = history.losses <= kFirstLosses || usual.rate == 0;
  usual.rate = is_rate_new ? now.rate : fmin(now.rate, usual.rate * kRateCatchUp);
  history.fading_peak = fmax(history.fading_peak * kPeakFading, fabs(loss));
  if (usual.level <= history.best.level) history.best = usual;
  if (usual.level <= history.best.level + kNearBest * history.best.noise) {
    history.proven_rate = fmax(history.proven_rate, usual.rate);
  }
}

// Fitting rare, large targets raises the typical batch's loss. The first such batch may be corrupt,
// so each counts only as far as an earlier one went.
PM_HOST_DEVICE void follow_rare_batches(LossHistory& history) {
  const double* latest = history.recent.values;
  const bool is_rare =
      history.recent.count > 2 && latest[1] > kRareBatch * fmax(fabs(latest[0]), fabs(latest[2]));
  const double peak = is_rare ? latest[1] : 0;
  approach(history.rare_share, fmin(peak, history.rare_peak), kRareBatchSteps, history.losses);
  history.rare_peak = fmax(history.rare_peak * kPeakFading, peak);
}

// What is beyond the peak does not count, or a blow-up would hide in its own noise.
PM_HOST_DEVICE void follow_noise(LossHistory& history, double loss, double previous) {
  const double peak = history.fading_peak;
  const double change = fmax(-peak, fmin(peak, loss)) - fmax(-peak, fmin(peak, previous));
  approach(history.usual.noise, fabs(change), kNoiseSteps, history.losses);
}

PM_HOST_DEVICE void end_rise(LossHistory& history) {
  history.fading_peak = fmax(history.fading_peak, fabs(history.rise.peak));
  history.rise = {};
}

// It ends with two ordinary losses in a row.
PM_HOST_DEVICE void follow_rise(LossHistory& history, double loss) {
  Rise& rise = history.rise;
  ++rise.losses;
  rise.peak = fmax(rise.peak, loss);
  if (rise.losses <= RecentLosses::kLength) rise.onset = history.recent.median(rise.losses);
  if (rise.losses > 2 && is_ordinary(history, history.recent.highest(2), rise.before)) {
    end_rise(history);
  }
}

}  // namespace loss_history

// Takes the present level for the run's own from now on, as after a change of data.
PM_HOST_DEVICE void accept_level(LossHistory& history) {
  const double level = history.recent.median();
  history.untrained = fmax(history.untrained, fmax(level, history.rise.onset));
  history.first_level = fmax(history.first_level, fmax(level, history.rise.onset));
  loss_history::end_rise(history);
  history.usual.level = level;
  history.best = history.usual;
}

// The same for a level that the recent losses do not show, so they are forgotten.
PM_HOST_DEVICE void accept_loss(LossHistory& history, double loss) {
  history.recent = {1, {loss}};
  accept_level(history);
  history.recent.count = 0;
}

// For a step with a finite loss.
PM_HOST_DEVICE void follow_loss(LossHistory& history, const ObservedStep& now) {
  using namespace loss_history;
  const double loss = fmax(-kLargestLoss, fmin(kLargestLoss, now.loss));
  if (history.rise.losses >= kLongestRise && history.is_rise_abrupt()) {
    accept_level(history);
  } else if (history.rise.losses >= kLongestRise) {  // the best level stays, as it may creep on
    history.usual.level = history.recent.median();
    end_rise(history);
  }
  if (history.losses++ == 0) begin(history, now, loss);
  const double previous = history.recent.count > 0 ? history.recent.values[0] : loss;
  history.recent.add(loss);
  follow_sign(history, now, loss);
  if (history.losses <= RecentLosses::kLength) follow_first_losses(history, now);
  const bool is_calm = !history.is_rising() && is_ordinary(history, loss, history.usual);
  if (is_calm) {
    follow_calm_step(history, now, loss);
  } else if (!history.is_rising()) {
    history.rise = {0, now.step, history.usual, loss, loss, loss, loss, false};
  }
  follow_rare_batches(history);
  follow_noise(history, loss, previous);
  if (!is_calm) follow_rise(history, loss);
}

}  // namespace pymonitor
