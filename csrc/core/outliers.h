// Batches beyond all that the run has accepted. They come alone, in a burst, or densely among sound
// ones. The peak is the largest norm, and the largest loss, that the run has accepted.
//
// - Alone, as a norm of 5,000 among norms of 2. Adam would keep its square in the second moment,
//   and barely move for thousands of steps.
// - In a burst, as 25 batches in a row with their targets in cents. One that lasts is a change of
//   data, and is then accepted.
// - Densely, as when one target in a hundred reads 999. These are held down for as long as they
//   come, unless they are the task: the other batches teach nothing, or whole batches come from a
//   second source.
//
// A corrupt batch that comes now and then has the same loss and gradient as a rare, sound one. No
// rule is right for both, so it gets more room each time, and diagnosis warns of it.
#pragma once

#include "core/instability.h"

namespace pymonitor::rule {

// Adam's second moment averages the squares of about 1,000 steps, so it fades by the root of 0.999
// a step, and a norm of 30 times the largest of them is sure to about double it.
constexpr double kFade = 0.9995;
constexpr double kFar = 30;
// A loss of over 3 times the peak is worse than the untrained model's by more than its noise.
constexpr double kOddLoss = 3;
constexpr double kOddNormBesideIt = 1.5;
constexpr double kOddNorm = 8;  // whatever the loss
constexpr double kVast = 250;   // the loss over its peak, times the norm over its own
// Times the peak. No merely hard batch goes so far, so such a one is held each time that it comes.
constexpr double kAbsurdLoss = 1e4;
constexpr double kAbsurdSgdNorm = 10;
constexpr int64_t kFirstSteps = 2;
// A first norm or loss above this is clipped. Adam's first updates hardly depend on the gradient's
// scale, so a run in large units loses almost nothing.
constexpr double kAbsurdAtFirst = 1e3;

// A bad shard of 50 batches, and the few steps that the model then needs to recover.
constexpr int64_t kLongestBurst = 54;
constexpr int64_t kBurstRecovery = 8;     // what one ordinary step takes back of a burst's length
constexpr double kLoneSpikeShare = 0.15;  // of the weights, which SGD soon makes good
constexpr double kHeldShare = 0.1;        // of the usual norm
constexpr double kCappedGrowth = 1.05;    // of the peak, so that a lasting change is accepted

// Vast steps are held for this long at first, to learn whether they are dense.
constexpr int64_t kProbation = 30;
constexpr int64_t kLongestCredit = 256;
// Batches that are large in every row average out to similar losses. A sentinel gives the very same
// loss or a multiple of it, and other corrupt rows give any.
constexpr double kSameLoss = 0.04, kSimilarLoss = 0.6;  // as logarithms of ratios

// Ordinary batches that are fitted this well, this soon, have nothing to teach.
constexpr double kTrivialLoss = 0.1;
constexpr int64_t kTrivialSteps = 32;
constexpr int64_t kStepsToLearn = 100;

// Where the ordinary batches teach nothing, as when most insurance claims are zero, the outliers
// are the whole task.
PM_HOST_DEVICE bool learns_without_outliers(const Baseline& usual) {
  return !usual.is_trivial && (usual.has_halved || usual.steps < kStepsToLearn);
}

PM_HOST_DEVICE void raise_peak(Peak& peak, double norm, double loss) {
  peak = {fmax(peak.norm, norm), fmax(peak.loss, fabs(loss))};
}

// From here on, steps like this one are the run's own.
PM_HOST_DEVICE void accept_as_usual(Baseline& usual, const Measurement& now) {
  raise_peak(usual.peak, now.grad_norm, now.loss);
  usual.log_norm = {0, log(now.grad_norm), kFirstDeviation};
}

// What was being held back belonged to the run as it was before.
PM_HOST_DEVICE void accept_change(Baseline& usual, const Measurement& now) {
  accept_as_usual(usual, now);
  usual.outliers = {};
  usual.capped_steps = 0;
}

// Parameters that have just been unfrozen bring gradients of their own size.
PM_HOST_DEVICE void note_gradients(Baseline& usual, const Measurement& now) {
  if (now.gradients <= usual.gradients) return;
  if (usual.gradients > 0) accept_change(usual, now);
  usual.gradients = now.gradients;
}

PM_HOST_DEVICE void note_loss(Baseline& usual, const Measurement& now) {
  if (!now.has_loss) return;
  if (usual.steps < kFewSteps && now.loss > 0 && kFar * now.loss < usual.lowest_loss) {
    usual.peak = {};  // the first batches were the outliers
    accept_change(usual, now);
  }
  usual.lowest_loss = usual.loss.count == 0 ? now.loss : fmin(usual.lowest_loss, now.loss);
  if (usual.steps < kTrivialSteps) usual.is_trivial = usual.lowest_loss < kTrivialLoss;
  usual.has_halved |=
      has_lasted(usual.low_losses, now.loss < usual.highest_loss / 2, kLastingSpikes);
}

struct Oddity {
  bool is_odd;   // two in a row are a burst
  bool is_far;   // its norm alone would do damage
  bool is_vast;  // these are counted, to see if they are dense
};

PM_HOST_DEVICE Oddity oddity_of(const Baseline& usual, const Measurement& now, const SgdStep& sgd) {
  if (now.grad_norm <= sgd.safe_norm()) return {};
  const Outliers& recent = usual.outliers;
  const double norm = now.grad_norm / usual.peak.norm, loss = now.loss / loss_scale(usual);
  const bool is_far = norm > (usual.steps < kFewSteps ? kFar * kFar : kFar);
  const bool is_expected = recent.was_odd || recent.credit > kProbation;
  const bool has_odd_loss = loss > (recent.was_odd ? 1 : norm > kOddNormBesideIt ? kOddLoss : kFar);
  const bool has_odd_norm = is_far || (norm > kOddNorm && (is_expected || !now.has_loss));
  const bool is_odd = has_odd_loss || (has_odd_norm && !has_negative_loss(usual));
  // The first update of RMSprop or Adagrad is often a leap, and the next gradient its brake.
  const double vast = usual.steps < kFirstSteps ? kVast * kVast : kVast;
  return {is_odd, is_far, is_odd && now.has_loss && (is_far || loss * norm > vast)};
}

// Returns whether the outliers have shown themselves to be part of the data.
PM_HOST_DEVICE bool count_outliers(Baseline& usual, const Measurement& now, const Oddity& step) {
  Outliers& recent = usual.outliers;
  bool are_whole_batches = false;
  if (recent.credit == 0) recent.similar_losses = 0;
  if (step.is_vast && !recent.was_odd) {
    const double gap = fabs(log(now.loss / recent.vast_loss));
    const bool is_similar = gap > kSameLoss && gap < kSimilarLoss;
    are_whole_batches = has_lasted(recent.similar_losses, is_similar, kLastingSpikes);
    recent.vast_loss = now.loss;
  }
  if (!learns_without_outliers(usual)) recent.credit = 0;
  if (recent.credit > 0)
    recent.credit += step.is_vast ? kFrequent * (recent.credit < kLongestCredit) : -1;
  recent.burst += step.is_odd ? 1 : recent.burst < kBurstRecovery ? -recent.burst : -kBurstRecovery;
  recent.was_odd = step.is_odd;
  return recent.burst > kLongestBurst || are_whole_batches;
}

struct OutlierLimit {
  double ceiling;
  bool is_held;  // so it says nothing of what is usual
};

// `cap` is what the step is limited to anyway.
PM_HOST_DEVICE OutlierLimit limit_outlier(Baseline& usual, const Measurement& now,
                                          const SgdStep& sgd, double cap) {
  Peak& peak = usual.peak;
  Outliers& recent = usual.outliers;
  peak.norm *= kFade;
  usual.widening = fmax(usual.widening * kFade, 1.0);
  // With no history, it takes a few more batches to tell a corrupt one from large units.
  if (peak.norm == 0 && usual.steps < kFewSteps && fmax(now.grad_norm, now.loss) > kAbsurdAtFirst &&
      (sgd.is_drastic() || !sgd.is_known)) {
    return {sgd.is_known ? sgd.safe_norm() : 1, false};
  }
  if (peak.norm == 0) accept_as_usual(usual, now);

  const Oddity step = oddity_of(usual, now, sgd);
  const bool follows_odd = recent.was_odd;
  if (count_outliers(usual, now, step)) {
    accept_change(usual, now);
    return {HUGE_VAL, false};
  }
  if (!step.is_odd) {
    raise_peak(peak, recent.lone.norm, recent.lone.loss);
    recent.lone = {};
  }

  // On a cliff the gradient is sound, and is what brakes the momentum.
  const bool is_on_cliff = now.is_sgd && is_finite(cap) && steepness(usual, now) > kCliffUnderSgd;
  if (step.is_odd && is_on_cliff) return {HUGE_VAL, true};
  const OutlierLimit held{kHeldShare * usual_norm(usual), true};
  const bool is_dense = recent.credit > (step.is_vast ? 0 : kProbation);
  if (step.is_odd && is_dense && recent.burst <= kFrequent) return held;
  if (step.is_odd && follows_odd &&
      (usual.steps >= kWarmUpSteps || now.grad_norm > kOddNorm * peak.norm)) {
    // A burst is one event, so it leaves the peak alone. The further out it is, the less it counts.
    if (recent.lone.norm > 0) usual.widening = fmax(usual.widening / 2, 1.0);
    recent.lone = {};
    return {fmax(peak.norm * (peak.norm / now.grad_norm), usual_norm(usual)), true};
  }

  const bool has_more_to_lose = learns_without_outliers(usual);
  const bool begins_probation = step.is_vast && has_more_to_lose && usual.widening < 1.5;
  if (begins_probation) recent.credit = kProbation;
  if ((has_more_to_lose && now.loss > kAbsurdLoss * loss_scale(usual)) ||
      (sgd.is_drastic() && now.grad_norm > kAbsurdSgdNorm * peak.norm)) {
    usual.widening = fmax(usual.widening, 2.0);
    return held;
  }
  // Only the next step can tell whether an odd one stood alone.
  Peak& raised = step.is_odd ? recent.lone : peak;
  if (step.is_far || begins_probation) {
    // A spike that comes again is likely part of the task, so each gets far more room than the
    // last.
    usual.widening *= 2;
    raise_peak(raised, fmin(now.grad_norm, fmax(peak.norm * usual.widening, sgd.safe_norm())), 0);
    return {fmax(raised.norm, kLoneSpikeShare * sgd.whole_norm), false};
  }
  const bool is_capped = now.grad_norm > cap && !now.is_sgd;
  raise_peak(raised, is_capped ? fmin(now.grad_norm, kCappedGrowth * peak.norm) : now.grad_norm,
             now.loss);
  return {HUGE_VAL, false};
}

}  // namespace pymonitor::rule
