// What the loss has done over a run, and the rise that it is in. Nothing here raises an alarm.
#pragma once

#include "core/portability.h"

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
};

struct RecentLosses {
  static constexpr int64_t kLength = 8;

  int64_t count;
  double values[kLength];  // the newest first

  PM_HOST_DEVICE void add(double loss) {
    for (int64_t index = kLength - 1; index > 0; --index) values[index] = values[index - 1];
    values[0] = loss;
    count += count < kLength;
  }

  // Of the `length` losses before the newest `skipped`, or as many of them as there are.
  PM_HOST_DEVICE double quantile(double share, int64_t length = kLength,
                                 int64_t skipped = 0) const {
    double sorted[kLength] = {};
    int64_t size = 0;
    for (; size < length && skipped + size < count && skipped + size < kLength; ++size) {
      int64_t place = size;
      for (; place > 0 && sorted[place - 1] > values[skipped + size]; --place) {
        sorted[place] = sorted[place - 1];
      }
      sorted[place] = values[skipped + size];
    }
    return sorted[size > 0 ? static_cast<int64_t>(share * (size - 1) + 0.5) : 0];
  }

  PM_HOST_DEVICE double median() const { return quantile(0.5); }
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

// See Note [State is plain words]. It is saved in checkpoints, so a change to it or to its meaning
// needs a migration in pymonitor/guard/checkpoint.py.
struct LossHistory {
  int64_t losses;
  RecentLosses recent;
  double first_loss;
  double untrained;           // the first loss, or a higher level that was accepted later
  double first_level;         // the same from the first few, which one odd batch cannot move
  double record;              // the largest magnitude of late, outside the present rise
  double rare_peak;           // the largest loss that was far above both of its neighbours
  double rare_share;          // what such batches add to the mean loss
  int64_t has_negative_loss;  // or one that began at zero, and so can go either way
  double proven_rate;         // the highest at which the run has been at its best
  Averages usual;
  Averages best;
  Rise rise;
  int64_t since_blow_up;  // how many losses ago one was, if the run had learned nothing by then
  int64_t was_rewound;    // so the run is known to be fragile

  PM_HOST_DEVICE double progress() const { return untrained - best.level; }
  // What "many times the untrained loss" is measured in, also if losses can be negative.
  PM_HOST_DEVICE double unit() const { return fmax(fabs(untrained), progress()); }
  PM_HOST_DEVICE double times_untrained(double times) const {
    return untrained + (times - 1) * unit();
  }
  PM_HOST_DEVICE bool has_learned() const {
    return first_level - best.level > fmax(0.1 * fabs(first_level), 3 * best.noise);
  }
  // The loss at which this share of the progress is gone.
  PM_HOST_DEVICE double having_lost(double share) const { return best.level + share * progress(); }
};

namespace loss_history {

constexpr int64_t kFirstLosses = 4;
constexpr int64_t kYoungRun = 100;
// Up to here, starting again costs a run next to nothing.
constexpr int64_t kEarlyRun = 200;
constexpr int64_t kLongestRise = 64;
constexpr double kRecordFading = 0.998;
constexpr double kRateCatchUp = 1.05;
// Sums and differences of such losses stay finite.
constexpr double kLargestLoss = 1e300;
// A loss under this share of its gradient's norm is a sum of terms that cancel, as a policy's is.
// The terms themselves are about kTermsPerNorm times that norm, or more.
constexpr double kCancelled = 1e-3;
constexpr double kTermsPerNorm = 0.1;

PM_HOST_DEVICE void approach(double& average, double value, double pace, int64_t count) {
  average += fmax(pace, 1 / static_cast<double>(count)) * (value - average);
}

// A loss above this is not ordinary.
PM_HOST_DEVICE double bar_over(const LossHistory& history, const Averages& usual) {
  const double size = fabs(usual.level);
  const double material = fmax(size / 20, fmin(history.progress() / 10, size / 2));
  return usual.level + fmax(3 * usual.noise, material);
}

PM_HOST_DEVICE void begin(LossHistory& history, const ObservedStep& now, double loss) {
  history.first_loss = history.untrained = history.first_level = loss;
  history.record = fabs(loss);
  history.usual = history.best = {loss, 0, now.grad_norm, now.rate};
}

PM_HOST_DEVICE void follow_calmly(LossHistory& history, const ObservedStep& now, double loss) {
  Averages& usual = history.usual;
  approach(usual.level, history.recent.median(), 1.0 / 16, 1 + history.losses / 8);
  if (is_finite(now.grad_norm)) {
    approach(usual.norm, fmin(now.grad_norm, 10 * usual.norm + 1e-12), 1.0 / 16, history.losses);
  }
  const bool is_free = history.losses <= kFirstLosses || usual.rate == 0;
  usual.rate = is_free ? now.rate : fmin(now.rate, usual.rate * kRateCatchUp);
  history.record = fmax(history.record * kRecordFading, fabs(loss));
  if (usual.level <= history.best.level) history.best = usual;
  if (usual.level <= history.best.level + history.best.noise / 2) {
    history.proven_rate = fmax(history.proven_rate, usual.rate);
  }
}

// Fitting rare, large targets raises the typical batch's loss. In a run that has gone on for a
// while, the first such batch is more likely corrupt, so only those that follow count.
PM_HOST_DEVICE void follow_rare_batches(LossHistory& history) {
  const double* latest = history.recent.values;
  const bool is_rare =
      history.recent.count > 2 && latest[1] > 10 * fmax(fabs(latest[0]), fabs(latest[2]));
  const double peak = is_rare ? latest[1] : 0;
  const double counted = history.losses < kYoungRun ? peak : fmin(peak, history.rare_peak);
  approach(history.rare_share, counted, 1.0 / 128, history.losses);
  history.rare_peak = fmax(history.rare_peak * kRecordFading, peak);
}

PM_HOST_DEVICE void end_rise(LossHistory& history) {
  history.record = fmax(history.record, fabs(history.rise.peak));
  history.rise = {};
}

}  // namespace loss_history

// Takes the present level for the run's own from now on, as after a change of data.
PM_HOST_DEVICE void accept_level(LossHistory& history) {
  const double level = history.recent.median();
  history.untrained = fmax(history.untrained, fmax(level, history.rise.onset));
  history.first_level = fmax(history.first_level, fmax(level, history.rise.onset));
  loss_history::end_rise(history);
  history.usual.level = level;
  const double spread = history.recent.quantile(0.75) - history.recent.quantile(0.25);
  history.usual.noise = fmax(history.usual.noise, spread);
  history.best = history.usual;
  history.since_blow_up = history.was_rewound = 0;
}

// Whether the rise came at once, as from a fault or new data, and did not build up.
PM_HOST_DEVICE bool is_abrupt(const LossHistory& history) {
  const Rise& rise = history.rise;
  const double height = fmin(history.recent.median(), history.untrained) - history.best.level;
  return rise.onset - rise.before.level > fmax(height / 2, 0.0);
}

PM_HOST_DEVICE void follow_loss(LossHistory& history, const ObservedStep& now) {
  using namespace loss_history;
  if (!now.has_loss || !is_finite(now.loss)) return;
  const double loss = fmax(-kLargestLoss, fmin(kLargestLoss, now.loss));
  Rise& rise = history.rise;
  if (rise.losses >= kLongestRise && is_abrupt(history)) {
    accept_level(history);
  } else if (rise.losses >= kLongestRise) {
    history.usual.level = history.recent.median();
    end_rise(history);
  }
  if (history.losses++ == 0) begin(history, now, loss);
  const double previous = history.recent.count > 0 ? history.recent.values[0] : loss;
  history.recent.add(loss);
  const bool cancels = is_finite(now.grad_norm) && fabs(loss) <= kCancelled * now.grad_norm;
  history.has_negative_loss |= loss < 0 || (cancels && history.losses <= RecentLosses::kLength);
  if (cancels && history.has_negative_loss) {
    history.record = fmax(history.record, kTermsPerNorm * now.grad_norm);
  }
  history.since_blow_up += history.since_blow_up > 0;
  if (history.losses == kFirstLosses && loss > 0) {
    // The first batch may have been a corrupt one.
    const double next = history.recent.quantile(1, kFirstLosses - 1);
    if (history.untrained > 100 * next) begin(history, now, next);
  }
  if (history.losses <= RecentLosses::kLength && rise.losses == 0) {
    // The lower median, so that a blow-up on the second step does not pass for the first level.
    history.first_level = fmax(history.recent.quantile(0.49), now.earlier_loss);
    history.untrained = fmax(history.untrained, history.first_level);
  }

  const bool is_calm = rise.losses == 0 && loss <= bar_over(history, history.usual);
  if (is_calm) {
    follow_calmly(history, now, loss);
  } else if (rise.losses == 0) {
    rise = {0, now.step, history.usual, loss, loss, loss, loss, false};
  }
  const auto known = [&](double value) {
    return fmax(-history.record, fmin(history.record, value));
  };
  follow_rare_batches(history);
  approach(history.usual.noise, fabs(known(loss) - known(previous)), 1.0 / 32, history.losses);
  if (is_calm) return;

  ++rise.losses;
  rise.peak = fmax(rise.peak, loss);
  if (rise.losses <= RecentLosses::kLength) rise.onset = history.recent.quantile(0.5, rise.losses);
  const bool blew_up =
      history.recent.quantile(0, 2) > fmax(history.times_untrained(2), history.record);
  // A GAN's generator doubles its first loss too, but gently.
  const bool is_steep = history.recent.quantile(1) > 1.5 * history.recent.quantile(0);
  if (blew_up && is_steep && !history.has_learned() && history.unit() > 0)
    history.since_blow_up = 1;
  if (rise.losses > 2 && history.recent.quantile(1, 2) <= bar_over(history, rise.before)) {
    end_rise(history);
  }
}

}  // namespace pymonitor
