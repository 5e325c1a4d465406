// Which snapshot a diverged run goes back to, and at what learning rate it goes on.
#pragma once

#include "core/inspection_trigger.h"
#include "core/rate_limit.h"
#include "core/snapshots.h"

namespace pymonitor {

// What the host has found in the model, on any rank.
struct Inspection {
  bool has_bad_weights;
  bool has_bad_snapshot;  // the newer one
  bool has_dead_units;
  bool was_edited;  // the program itself changed the weights about when the trouble began
  bool has_alternating_optimizer;  // another model is trained in turns with this one, and moves its
                                   // loss
  bool has_grown_weights;
  bool has_doubled_matrices;  // since the first step, and past the size of any initialisation
  bool has_wiped_layer;       // a tensor has lost what it held in the newer snapshot
  bool has_wiped_head;        // the same of the last layer, which a program replaces for a new task
};

// The latest trouble, and what was done about it.
struct DivergenceEvent {
  Alarm alarm;
  int64_t began;
  int64_t from_step;  // the last that was taken before going back
  int64_t to_step;
  double usual_loss;  // before the trouble
  double loss;        // of the troubled weights; infinite if they gave none
};

// What a checkpoint keeps. See Note [State is plain words].
struct RewindState {
  int64_t rewinds;
  int64_t tries;  // of those, how many came in a row with no long calm between
  int64_t resumed_at;
  RateLimit limit;
  LossHistory history;
};

struct RateTrend {
  double rate = 0;
  int64_t leapt_at = -RecentLosses::kLength;  // when it last rose steeply in one step

  void add(const ObservedStep& now, const LossHistory& history) {
    if (now.rate > 2.5 * rate && history.losses > 2) leapt_at = now.step;
    rate = now.rate;
  }
};

// It takes effect only if the run goes back.
struct RewindPlan {
  bool is_older;
  bool is_newer_sound;  // it was passed over only because the trouble came back
  bool undoes_leap;     // of the rate, with which the trouble began
  int64_t tries;
  RateLimit limit;
};

namespace rewind_plan {

// Trouble within this many steps of a rewind is the same trouble again.
constexpr int64_t kRelapseSteps = 1000;
// Less for a fault in memory, which a lower rate does not prevent.
constexpr int64_t kRelapseStepsAfterFault = 100;

}  // namespace rewind_plan

inline RewindPlan plan_rewind(const RewindState& state, const DivergenceEvent& event,
                              const Inspection& found, const Snapshots& snapshots,
                              const DeadUnitTrigger& dead_units, const RateTrend& trend) {
  using namespace divergence;
  const LossHistory& history = state.history;
  const Cause cause = event.alarm.cause;
  const double rate = trend.rate;
  const bool is_fault = found.was_edited || cause == Cause::kWipedWeights ||
                        (cause == Cause::kBadWeights && history.rise.losses < 3);
  const int64_t lasted = event.began - state.resumed_at;
  const bool is_again = state.tries > 0 && lasted < (is_fault ? rewind_plan::kRelapseStepsAfterFault
                                                              : rewind_plan::kRelapseSteps);
  const bool is_data = is_about_data(cause);
  const bool is_stalled = cause == Cause::kDeadStart || cause == Cause::kLargeUpdates ||
                          (cause == Cause::kDeadUnits && dead_units.began == 0);
  // Early trouble that builds up is too high a rate, where a later one may be bad luck.
  const bool builds_up = history.rise.first < history.times_untrained(3) && !found.has_bad_weights;
  const bool is_young = history.losses < loss_history::kYoungRun;
  const bool is_early = history.losses < loss_history::kEarlyRun;
  const bool is_at_start =
      !is_fault && is_young && (event.began <= state.resumed_at + kWindow || builds_up);
  // Weights from since the last rewind have not been through this trouble yet.
  const bool has_failed = is_again && snapshots.newer.step <= state.resumed_at;
  // A warm-up triples the rate within a few steps too.
  const bool began_at_leap = trend.leapt_at > event.began - kWindow;
  const bool has_jumped = has_rate_jumped(history, rate) && (!is_young || began_at_leap);
  const bool has_climbed = has_rate_grown(history, rate) && !has_jumped;
  const bool wants_best = cause == Cause::kCreep || has_climbed || is_data || is_again;

  RewindPlan chosen{};
  chosen.is_older =
      snapshots.older.is_held && (has_failed || found.has_bad_snapshot || is_stalled ||
                                  (has_climbed && is_early && snapshots.is_older_first()) ||
                                  (wants_best && &snapshots.best(history) == &snapshots.older));
  if (cause == Cause::kLearnedBadShard) chosen.is_older = snapshots.is_older_pinned();
  chosen.is_newer_sound = has_failed && !found.has_bad_snapshot && !is_data;
  chosen.tries = is_again && !is_data ? state.tries + 1 : 1;
  RateLimit& limit = chosen.limit = state.limit;
  if (is_data) return chosen;

  if (cause == Cause::kLargeUpdates) {
    limit.divide(10);
  } else if (has_jumped && cause != Cause::kCreep) {
    const double before = (history.rise.losses > 0 ? history.rise.before : history.usual).rate;
    chosen.undoes_leap = began_at_leap;
    limit.jump = rate / before;
    limit.hold_to(is_again ? before / 2 : before);
  } else if (found.was_edited) {
    if (is_again) limit.divide(2);
  } else if (has_rate_grown(history, rate) && !is_fault) {
    // An early run was still learning at rates that would soon have killed it.
    const double divisor = is_young && cause != Cause::kCreep ? 25 : 10;
    limit.hold_to(is_early ? rate / divisor : history.best.rate / 2);
  } else if (cause == Cause::kDeadUnits && !dead_units.had_learned) {
    limit.divide(fmin(fmax(cbrt(dead_units.jump), 10.0), 100.0));
  } else if (is_at_start && !is_again) {
    // As in a range test, a good rate is about a tenth of one that diverges.
    limit.divide(10);
  } else if (is_again || is_stalled) {
    const bool is_violent = cause != Cause::kRise && cause != Cause::kCreep;
    const bool is_prompt = is_at_start || lasted < 2 * kWindow;
    limit.divide(is_prompt && is_violent ? 8 : is_prompt || lasted < 100 ? 4 : 2);
  }
  return chosen;
}

}  // namespace pymonitor
