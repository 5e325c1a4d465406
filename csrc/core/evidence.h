// How much the gradient must say against the weights before a run goes back.
#pragma once

#include "core/gradient_check.h"
#include "core/remedy.h"

namespace pymonitor {

// For a sure alarm. `norm` is the gradient's on a typical recent step.
inline bool needs_no_check(const Course& course, const Episode& episode, double rate, double norm) {
  const Trouble trouble = episode.alarm.trouble;
  if (!is_about_loss(trouble) || course.losses < course::kYoungRun) return true;
  // A model that has fallen back to a constant guess has no gradient towards better weights. New
  // data can cost as much, but at once.
  const bool has_collapsed =
      episode.loss > course.having_lost(trouble == Trouble::kCreep ? 0.5 : 0.85) &&
      episode.loss < course.times_untrained(1.15);
  // New data that raises the loss this much at least doubles the gradient.
  const bool has_no_pull = norm < 2 * course.best.norm;
  return has_collapsed || has_no_pull || divergence::has_rate_soared(course, rate);
}

inline Proof proof_needed(const Course& course, const Episode& episode, const Inspection& found,
                          double rate, bool has_data_just_changed) {
  switch (episode.alarm.trouble) {
    case Trouble::kLargeUpdates:
      return proof::kOfNoDirection;
    case Trouble::kWipedWeights:
      return proof::kOfDamage;
    case Trouble::kDetour:
      return proof::kOfReturn;
    case Trouble::kBadShard:
      return has_data_just_changed ? proof::kOfReturn : proof::kOfItself;
    default:
      // New data makes its loss at once, on weights that are still sound.
      const double first = course.rise.first - episode.usual_loss;
      const bool has_built_up = course.rise.losses > 0 &&
                                episode.loss > course.times_untrained(3) &&
                                episode.loss - episode.usual_loss > 3 * first;
      if (has_built_up || found.has_grown_weights) return proof::kOfDamage;
      return divergence::has_rate_grown(course, rate) ? proof::kOfHighRate : proof::kOfItself;
  }
}

}  // namespace pymonitor
