// How much the gradient must say against the weights before a run goes back.
#pragma once

#include "core/gradient_check.h"
#include "core/rewind_plan.h"

namespace pymonitor {

// For a sure alarm. `norm` is the gradient's on a typical recent step.
inline bool needs_no_check(const LossHistory& history, const DivergenceEvent& event, double rate,
                           double norm) {
  const Cause cause = event.alarm.cause;
  if (!is_about_loss(cause) || history.losses < loss_history::kYoungRun) return true;
  // A model that has fallen back to a constant guess has no gradient towards better weights. New
  // data can cost as much, but at once.
  const bool has_collapsed =
      event.loss > history.having_lost(cause == Cause::kCreep ? 0.5 : 0.85) &&
      event.loss < history.times_untrained(1.15);
  // New data that raises the loss this much at least doubles the gradient.
  const bool has_no_pull = norm < 2 * history.best.norm;
  return has_collapsed || has_no_pull || divergence::has_rate_soared(history, rate);
}

inline RequiredEvidence evidence_needed(const LossHistory& history, const DivergenceEvent& event,
                                        const Inspection& found, double rate,
                                        bool has_data_just_changed) {
  switch (event.alarm.cause) {
    case Cause::kLargeUpdates:
      return required::kOfNoDirection;
    case Cause::kWipedWeights:
      return required::kOfDamage;
    case Cause::kLearnedBadShard:
      return required::kOfReturn;
    case Cause::kBadShard:
      return has_data_just_changed ? required::kOfReturn : required::kOfItself;
    default:
      // New data makes its loss at once, on weights that are still sound.
      const double first = history.rise.first - event.usual_loss;
      const bool has_built_up = history.rise.losses > 0 &&
                                event.loss > history.times_untrained(3) &&
                                event.loss - event.usual_loss > 3 * first;
      if (has_built_up || found.has_grown_weights) return required::kOfDamage;
      return divergence::has_rate_grown(history, rate) ? required::kOfHighRate
                                                       : required::kOfItself;
  }
}

}  // namespace pymonitor
