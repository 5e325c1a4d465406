// Which snapshot a diverged run goes back to, and at what learning rate it goes on.
// See Note [The rewind's thresholds].
#pragma once

#include "core/divergence.h"
#include "core/rate_limit.h"
#include "core/snapshots.h"

namespace pymonitor {

// What the host has found in the model, on any rank.
struct Inspection {
  bool has_bad_weights;
  bool has_bad_snapshot;  // the newer one
  bool has_dead_units;
  bool was_edited;  // the program itself changed the weights about when the trouble began
  bool
      has_alternating_optimizer;  // another model trains in turns with this one, and moves its loss
  bool has_grown_weights;
  bool has_doubled_matrices;  // since the first step, and past the size of any initialisation
  bool has_wiped_layer;       // a tensor has lost what it held in the newer snapshot
  bool has_wiped_head;        // the same of the last layer, which a program replaces for a new task
};

// The latest alarm, and what was done about it.
struct DivergenceEvent {
  Alarm alarm;
  int64_t began;
  int64_t from_step;  // the last that was taken before going back
  int64_t to_step;
  double usual_loss;  // before it began
  double loss;        // of the suspect weights; infinite if they gave none
};

// What a checkpoint keeps. See Note [State is plain words].
struct RewindState {
  int64_t rewinds;
  int64_t tries;  // of those, how many came in a row with no long calm between
  int64_t resumed_at;
  RateLimit limit;
  LossHistory history;
  int64_t unused[2];  // released checkpoints have these words, and they are kept whole
};

// It takes effect only if the run goes back.
struct RewindPlan {
  bool is_older;
  bool is_newer_sound;  // it was passed over only because the trouble came back
  int64_t tries;
  RateLimit limit;
};

namespace rewind_plan {

// Trouble within this many steps of a rewind is the same trouble again.
constexpr int64_t kRelapseSteps = 1000;
// Less for a fault in memory, which a lower rate does not prevent.
constexpr int64_t kRelapseStepsAfterFault = 100;

// What a rate is divided by. As in a range test, a good one is about a tenth of one that diverges.
constexpr double kCutAtStart = 10;
// A warm-up that blows up within a young run has passed the rates that work long before that shows.
constexpr double kCutInSteepWarmUp = 25;
// Of the rate at the run's best. That was already on the way up.
constexpr double kCutAfterClimb = 2;
// Five of these in a row make up for a rate that is a thousand times too high.
constexpr double kCutOnRelapse = 4;

// What led to the alarm, as far as it bears on the plan.
struct Circumstances {
  Circumstances(const RewindState& state, const DivergenceEvent& event, const Inspection& found,
                const RateTrend& trend) {
    const LossHistory& history = state.history;
    const Cause cause = event.alarm.cause;
    const bool broke_at_once =
        cause == Cause::kBadWeights && history.rise.losses < RecentLosses::kFew;
    is_fault = found.was_edited || cause == Cause::kWipedWeights || broke_at_once;
    is_relapse = state.tries > 0 && event.began - state.resumed_at <
                                        (is_fault ? kRelapseStepsAfterFault : kRelapseSteps);
    // A warm-up triples the rate within a few steps too.
    has_jumped = has_rate_jumped(history, trend.rate) &&
                 (!history.is_young() || trend.has_leapt_around(event.began));
    has_climbed = has_rate_grown(history, trend.rate) && !has_jumped;
  }

  bool is_fault;  // something other than training changed the weights
  bool is_relapse;
  bool has_jumped;  // this and the next are of the rate
  bool has_climbed;
};

inline bool needs_older(const LossHistory& history, const DivergenceEvent& event,
                        const Circumstances& seen, const Snapshots& snapshots) {
  const Cause cause = event.alarm.cause;
  const bool never_learned =
      cause == Cause::kLargeUpdates || (cause == Cause::kDeadUnits && event.began == 0);
  const bool warmed_up_too_far =
      seen.has_climbed && history.is_early() && snapshots.is_older_first();
  // The newer snapshot is likely from after these began.
  const bool came_slowly = cause == Cause::kCreep || is_about_data(cause);
  return never_learned || warmed_up_too_far ||
         (came_slowly && &snapshots.best(history) == &snapshots.older);
}

inline void lower_rate(RateLimit& limit, const LossHistory& history, Cause cause,
                       const Circumstances& seen, double rate) {
  const bool diverged_at_start = history.is_young() && !seen.is_fault && !seen.is_relapse;
  if (cause == Cause::kLargeUpdates) {
    limit.divide(kCutAtStart);
  } else if (seen.has_jumped) {
    limit.jump = rate / history.before_rise().rate;
    limit.hold_to(history.before_rise().rate);
  } else if (seen.has_climbed && !seen.is_fault) {
    // An early run was still learning at rates that would soon have killed it.
    const bool is_steep = history.is_young() && cause != Cause::kCreep;
    limit.hold_to(history.is_early() ? rate / (is_steep ? kCutInSteepWarmUp : kCutAtStart)
                                     : history.best.rate / kCutAfterClimb);
  } else if (cause == Cause::kDeadUnits || diverged_at_start) {
    limit.divide(kCutAtStart);
  } else if (seen.is_relapse) {
    limit.divide(kCutOnRelapse);
  }
}

}  // namespace rewind_plan

inline RewindPlan plan_rewind(const RewindState& state, const DivergenceEvent& event,
                              const Inspection& found, const Snapshots& snapshots,
                              const RateTrend& trend) {
  using namespace rewind_plan;
  const Circumstances seen(state, event, found, trend);
  const Cause cause = event.alarm.cause;
  const bool is_data = is_about_data(cause);
  // Weights from since the last rewind have not been through this trouble yet.
  const bool has_newer_failed = seen.is_relapse && snapshots.newer.step <= state.resumed_at;

  RewindPlan plan{};
  plan.is_older = snapshots.older.is_held && (has_newer_failed || found.has_bad_snapshot ||
                                              needs_older(state.history, event, seen, snapshots));
  if (cause == Cause::kLearnedBadShard) plan.is_older = snapshots.is_older_pinned();
  plan.is_newer_sound = has_newer_failed && !found.has_bad_snapshot && !is_data;
  plan.tries = seen.is_relapse && !is_data ? state.tries + 1 : 1;
  plan.limit = state.limit;
  if (!is_data) lower_rate(plan.limit, state.history, cause, seen, trend.rate);
  return plan;
}

}  // namespace pymonitor
