// What the loss has done over a run, and the rise that it is in. Nothing here raises an alarm.
#pragma once

#include "core/portability.h"

namespace pymonitor {

// One judged step.
struct Sample {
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
struct Usual {
  double level;  // of a typical batch
  double noise;  // how far one loss is from the next
  double norm;
  double rate;  // it lags an increase, so that it is still the old one when trouble shows
};

// The losses since one that was clearly above the usual level.
struct Rise {
  int64_t losses;  // 0 if there is no rise
  int64_t began;
  Usual before;
  double first;
  double peak;
  double onset;    // the median of its first losses
  double earlier;  // the median when it was last assessed
  int64_t follows_edit;
};

// See Note [State is plain words]. It is saved in checkpoints, so a change to it or to its meaning
// needs a migration in pymonitor/guard/checkpoint.py.
struct Course {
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
  Usual usual;
  Usual best;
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

namespace course {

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
PM_HOST_DEVICE double bar_over(const Course& course, const Usual& usual) {
  const double size = fabs(usual.level);
  const double material = fmax(size / 20, fmin(course.progress() / 10, size / 2));
  return usual.level + fmax(3 * usual.noise, material);
}

PM_HOST_DEVICE void begin(Course& course, const Sample& sample, double loss) {
  course.first_loss = course.untrained = course.first_level = loss;
  course.record = fabs(loss);
  course.usual = course.best = {loss, 0, sample.grad_norm, sample.rate};
}

PM_HOST_DEVICE void follow_calmly(Course& course, const Sample& sample, double loss) {
  Usual& usual = course.usual;
  approach(usual.level, course.recent.median(), 1.0 / 16, 1 + course.losses / 8);
  if (is_finite(sample.grad_norm)) {
    approach(usual.norm, fmin(sample.grad_norm, 10 * usual.norm + 1e-12), 1.0 / 16, course.losses);
  }
  const bool is_free = course.losses <= kFirstLosses || usual.rate == 0;
  usual.rate = is_free ? sample.rate : fmin(sample.rate, usual.rate * kRateCatchUp);
  course.record = fmax(course.record * kRecordFading, fabs(loss));
  if (usual.level <= course.best.level) course.best = usual;
  if (usual.level <= course.best.level + course.best.noise / 2) {
    course.proven_rate = fmax(course.proven_rate, usual.rate);
  }
}

// Fitting rare, large targets raises the typical batch's loss. In a run that has gone on for a
// while, the first such batch is more likely corrupt, so only those that follow count.
PM_HOST_DEVICE void follow_rare_batches(Course& course) {
  const double* latest = course.recent.values;
  const bool is_rare =
      course.recent.count > 2 && latest[1] > 10 * fmax(fabs(latest[0]), fabs(latest[2]));
  const double peak = is_rare ? latest[1] : 0;
  const double counted = course.losses < kYoungRun ? peak : fmin(peak, course.rare_peak);
  approach(course.rare_share, counted, 1.0 / 128, course.losses);
  course.rare_peak = fmax(course.rare_peak * kRecordFading, peak);
}

PM_HOST_DEVICE void end_rise(Course& course) {
  course.record = fmax(course.record, fabs(course.rise.peak));
  course.rise = {};
}

}  // namespace course

// Takes the present level for the run's own from now on, as after a change of data.
PM_HOST_DEVICE void accept_level(Course& course) {
  const double level = course.recent.median();
  course.untrained = fmax(course.untrained, fmax(level, course.rise.onset));
  course.first_level = fmax(course.first_level, fmax(level, course.rise.onset));
  course::end_rise(course);
  course.usual.level = level;
  const double spread = course.recent.quantile(0.75) - course.recent.quantile(0.25);
  course.usual.noise = fmax(course.usual.noise, spread);
  course.best = course.usual;
  course.since_blow_up = course.was_rewound = 0;
}

// Whether the rise came at once, as from a fault or new data, and did not build up.
PM_HOST_DEVICE bool is_abrupt(const Course& course) {
  const Rise& rise = course.rise;
  const double height = fmin(course.recent.median(), course.untrained) - course.best.level;
  return rise.onset - rise.before.level > fmax(height / 2, 0.0);
}

PM_HOST_DEVICE void follow_loss(Course& course, const Sample& sample) {
  using namespace course;
  if (!sample.has_loss || !is_finite(sample.loss)) return;
  const double loss = fmax(-kLargestLoss, fmin(kLargestLoss, sample.loss));
  Rise& rise = course.rise;
  if (rise.losses >= kLongestRise && is_abrupt(course)) {
    accept_level(course);
  } else if (rise.losses >= kLongestRise) {
    course.usual.level = course.recent.median();
    end_rise(course);
  }
  if (course.losses++ == 0) begin(course, sample, loss);
  const double previous = course.recent.count > 0 ? course.recent.values[0] : loss;
  course.recent.add(loss);
  const bool cancels = is_finite(sample.grad_norm) && fabs(loss) <= kCancelled * sample.grad_norm;
  course.has_negative_loss |= loss < 0 || (cancels && course.losses <= RecentLosses::kLength);
  if (cancels && course.has_negative_loss) {
    course.record = fmax(course.record, kTermsPerNorm * sample.grad_norm);
  }
  course.since_blow_up += course.since_blow_up > 0;
  if (course.losses == kFirstLosses && loss > 0) {
    // The first batch may have been a corrupt one.
    const double next = course.recent.quantile(1, kFirstLosses - 1);
    if (course.untrained > 100 * next) begin(course, sample, next);
  }
  if (course.losses <= RecentLosses::kLength && rise.losses == 0) {
    // The lower median, so that a blow-up on the second step does not pass for the first level.
    course.first_level = fmax(course.recent.quantile(0.49), sample.earlier_loss);
    course.untrained = fmax(course.untrained, course.first_level);
  }

  const bool is_calm = rise.losses == 0 && loss <= bar_over(course, course.usual);
  if (is_calm) {
    follow_calmly(course, sample, loss);
  } else if (rise.losses == 0) {
    rise = {0, sample.step, course.usual, loss, loss, loss, loss, false};
  }
  const auto known = [&](double value) { return fmax(-course.record, fmin(course.record, value)); };
  follow_rare_batches(course);
  approach(course.usual.noise, fabs(known(loss) - known(previous)), 1.0 / 32, course.losses);
  if (is_calm) return;

  ++rise.losses;
  rise.peak = fmax(rise.peak, loss);
  if (rise.losses <= RecentLosses::kLength) rise.onset = course.recent.quantile(0.5, rise.losses);
  const bool blew_up =
      course.recent.quantile(0, 2) > fmax(course.times_untrained(2), course.record);
  // A GAN's generator doubles its first loss too, but gently.
  const bool is_steep = course.recent.quantile(1) > 1.5 * course.recent.quantile(0);
  if (blew_up && is_steep && !course.has_learned() && course.unit() > 0) course.since_blow_up = 1;
  if (rise.losses > 2 && course.recent.quantile(1, 2) <= bar_over(course, rise.before)) {
    end_rise(course);
  }
}

}  // namespace pymonitor
