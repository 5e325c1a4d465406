// How much the gradient must say against the weights before a run goes back.
// See Note [The rewind's thresholds].
#pragma once

#include "core/gradient_check.h"
#include "core/rewind_plan.h"

namespace pymonitor {
namespace required {

// Each is the steps, the share, is_steady, counts_sign and may_be_infinite.
// The loss has multiplied since it first jumped, or the weights show a fault.
constexpr RequiredEvidence kOfDamage{3, 0.5, false, false, true};
// The rate has grown past all that had worked. Its noise hides much of the share.
constexpr RequiredEvidence kOfHighRate{8, 0.15, false, false, true};
// The data has just changed again. A model that has unlearned all has little gradient left.
constexpr RequiredEvidence kOfReturn{12, 0.2, true, false, false};
// Weights that are only on their way to large targets are pulled the same way on every step.
constexpr RequiredEvidence kOfNoDirection{8, -0.5, false, true, true};
// Nothing else speaks against them. Momentum carries a model past new data for half as many steps.
constexpr RequiredEvidence kOfItself{12, 0.9, false, false, false};

// New data that raises the loss enough for an alarm multiplies the gradient by this at least.
constexpr double kNormOnNewData = 2;
// New data makes its loss at once. Damage builds up to this many times both the first jump and
// the untrained loss.
constexpr double kBuiltUp = 3;

}  // namespace required

// For a sure alarm. `norm` is the gradient's on a typical recent step.
inline bool needs_no_check(const LossHistory& history, Cause cause, double rate, double norm) {
  // A model that has fallen back to a constant guess has no gradient towards better weights.
  const bool has_collapsed = norm < required::kNormOnNewData * history.best.norm;
  return !is_about_loss(cause) || history.is_young() || has_collapsed ||
         has_rate_soared(history, rate);
}

inline RequiredEvidence evidence_needed(const LossHistory& history, const DivergenceEvent& event,
                                        double rate, bool has_data_just_changed) {
  using namespace required;
  switch (event.alarm.cause) {
    case Cause::kLargeUpdates:
      return kOfNoDirection;
    case Cause::kWipedWeights:
      return kOfDamage;
    case Cause::kLearnedBadShard:
      return kOfReturn;
    case Cause::kBadShard:
      return has_data_just_changed ? kOfReturn : kOfItself;
    default:
      const double first_jump = history.rise.first - event.usual_loss;
      const bool has_built_up = history.is_rising() &&
                                event.loss > history.times_untrained(kBuiltUp) &&
                                event.loss - event.usual_loss > kBuiltUp * first_jump;
      if (has_built_up) return kOfDamage;
      return has_rate_grown(history, rate) ? kOfHighRate : kOfItself;
  }
}

}  // namespace pymonitor
