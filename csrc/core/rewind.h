// What to do about a run that diverges. It sees only what all ranks share, so they act alike.
// The host carries out its commands, which is why it has no part on the device.
#pragma once

#include <utility>

#include "core/data_shift.h"
#include "core/inspection_trigger.h"
#include "core/learned_bad_shard.h"
#include "core/required_evidence.h"

namespace pymonitor {

enum class CommandKind : Word {
  kNothing,
  kSnapshot,  // fill `slot`
  kInspect,   // compare the weights and `newer` with `slot`, and call after_inspection()
  kRaise,
  kKeepWeights,  // say that the data is at fault, and not the weights
  kLiftLimit,    // say that the latest rewind has not helped, and that its limit is lifted
  kRewind,       // restore `slot`
  kGiveUp,       // restore `slot`, and raise
};

struct Command {
  CommandKind kind;
  int64_t slot;
  int64_t newer;
};

class Rewinder {
 public:
  // A run that has failed from both snapshots at several rates will not be saved by another.
  static constexpr int64_t kMaxTries = 6;

  RewindState state{};
  DivergenceEvent event{};

  explicit Rewinder(bool may_rewind) : may_rewind_(may_rewind) {}

  // Forgets all snapshots. The present weights go into the slot that this returns.
  int64_t begin(int64_t step) {
    check_ = {};
    review_ = {};
    trigger_ = {};
    dead_units_ = {};
    shift_ = {};
    learned_shard_.restart_calm(step);
    return snapshots_.begin(step, state.history);
  }

  // The snapshot towards which the host must measure the coming step's slope, or -1.
  int64_t checked_slot() const { return check_.is_open ? target().slot : -1; }

  // Whether an inspection must compare the weights with the newer snapshot's.
  bool may_be_wiped() const { return may_be_wiped_; }

  // What to multiply the scheduled rates by on the coming step.
  double rate_factor(double scheduled) {
    if (!may_rewind_) return 1;
    for (RateLimit* limit : {&state.limit, &plan_.limit}) limit->follow(scheduled);
    return state.limit.factor();
  }

  // `next_step` is the host's, which on a device is some steps past the observed one. So the first
  // steps of a check can come with no `slope`.
  Command advance(const ObservedStep& now, const double* slope, int64_t next_step) {
    next_step_ = next_step;
    if (review_.steps_left > 0) return review(now);
    LossHistory& history = state.history;
    trend_.add(now, history);
    Alarm alarm = check_loss(history, now);
    may_be_dead_ = dead_units_.add(history, now);
    norms_.add(now.has_no_gradient() ? HUGE_VAL : now.grad_norm);
    // After an earlier jump, training itself may have replaced what the snapshot holds.
    may_be_wiped_ = may_rewind_ && has_just_jumped(history) &&
                    std::exchange(jumped_at_, now.step) < snapshots_.newer.step;
    may_be_stalled_ = may_rewind_ && now.has_loss && has_stalled_at_start(history, now.rate);
    const bool is_triggered =
        trigger_.add(history, now) || may_be_dead_ || may_be_wiped_ || may_be_stalled_;
    if (check_.is_open) return slope ? follow_check(now, *slope) : Command{};
    if (alarm.cause == Cause::kNone) alarm = other_alarm(now);
    const bool is_alarming = alarm.cause != Cause::kNone && (may_rewind_ || alarm.is_sure);
    if (is_alarming || is_triggered) return inspect(is_alarming ? alarm : Alarm{}, now.step);
    const bool is_calm = !history.is_rising() && !now.has_no_gradient() && !dead_units_.is_waiting;
    if (!is_calm || !snapshots_.note_calm_step(next_step, history)) return {};
    return {CommandKind::kSnapshot, snapshots_.candidate.slot, 0};
  }

  // For when a streak of skips is about to end the run.
  Command inspect_at_halt(int64_t first_skip, int64_t next_step) {
    next_step_ = next_step;
    may_be_dead_ = may_be_wiped_ = may_be_stalled_ = false;
    return inspect({}, first_skip);
  }

  Command after_inspection(const Inspection& found) {
    LossHistory& history = state.history;
    take_cause_from(found);
    const Cause cause = event.alarm.cause;
    if (cause == Cause::kNone || (cause == Cause::kLearnedBadShard && found.was_edited)) return {};
    const bool is_mild = cause == Cause::kRise || cause == Cause::kCreep;
    if (found.was_edited && is_mild && history.is_rising() && !history.rise.follows_edit) {
      history.rise.follows_edit = true;
      return {};
    }
    if (found.has_alternating_optimizer && may_come_from_other_model()) {
      accept_level(history);
      return {};
    }
    const bool is_broken = cause == Cause::kBadWeights || cause == Cause::kSkips;
    event.loss = is_broken ? HUGE_VAL : history.recent.median(steps_showing(cause));
    event.usual_loss = history.is_rising() && cause != Cause::kCreep ? history.rise.before.level
                                                                     : history.best.level;
    event.from_step = next_step_ - 1;
    if (!may_rewind_) {
      accept_level(history);
      return {CommandKind::kRaise, 0, 0};
    }
    plan_ = plan_rewind(state, event, found, snapshots_, trend_);
    return weigh_evidence(found);
  }

 private:
  // In units of the untrained loss. Two sets of weights that are closer than this score alike.
  static constexpr double kClearGap = 0.05;

  // The first few losses after a rewind say whether it has helped.
  struct Review {
    int64_t steps_left;
    double bar;  // halfway between the loss of the restored weights and that of the abandoned
    RecentLosses losses;
    RateLimit limit;  // this and `tries` as they were before the rewind
    int64_t tries;
  };

  const SnapshotInfo& best() const { return snapshots_.best(state.history); }
  const SnapshotInfo& target() const {
    return plan_.is_older ? snapshots_.older : snapshots_.newer;
  }

  bool is_clearly_worse_than(const SnapshotInfo& snapshot) const {
    return event.loss > snapshot.level(state.history) + kClearGap * state.history.unit();
  }

  // How many of the latest steps are from after the trouble began.
  static int64_t steps_showing(Cause cause) {
    const bool is_sudden =
        cause == Cause::kExplosion || cause == Cause::kWipedWeights || is_about_data(cause);
    return is_sudden ? RecentLosses::kFew : RecentLosses::kLength;
  }

  void take_cause_from(const Inspection& found) {
    Alarm& alarm = event.alarm;
    if (found.has_bad_weights) {
      alarm = {Cause::kBadWeights, true};
    } else if (may_be_wiped_ && is_wiped_by_accident(found)) {
      alarm = {Cause::kWipedWeights, found.has_wiped_layer};
    } else if (alarm.cause != Cause::kNone) {
      return;
    } else if (may_be_dead_ && found.has_dead_units && !shift_.is_open &&
               dead_units_.confirm(next_step_)) {
      alarm = {Cause::kDeadUnits, true};
      event.began = dead_units_.began;
    } else if (may_be_stalled_ && found.has_doubled_matrices) {
      alarm = {Cause::kLargeUpdates, false};
    }
  }

  // A program that wipes a layer again after a rewind means it.
  bool is_wiped_by_accident(const Inspection& found) const {
    const bool is_again =
        state.tries > 0 && next_step_ - state.resumed_at < rewind_plan::kRelapseSteps;
    return (found.has_wiped_layer || found.has_wiped_head) && !(found.was_edited && is_again);
  }

  bool may_come_from_other_model() const {
    const Cause cause = event.alarm.cause;
    const bool is_violent = cause == Cause::kExplosion || cause == Cause::kBadWeights ||
                            cause == Cause::kSkips || cause == Cause::kWipedWeights;
    return !is_violent && !shift_.is_open && !has_rate_jumped(state.history, trend_.rate);
  }

  bool ends_learned_shard(const ObservedStep& now) {
    // A schedule that restarts or climbs makes such jumps too.
    const bool may_be_rate = now.rate == 0 || trend_.has_leapt_around(now.step) ||
                             has_rate_grown(state.history, now.rate);
    if (may_be_rate) learned_shard_.restart_calm(now.step);
    const bool ends = !may_be_rate && learned_shard_.add(state.history, now.step);
    snapshots_.pinned_step = learned_shard_.began;
    return ends && (snapshots_.is_older_pinned() || snapshots_.newer.step <= learned_shard_.began);
  }

  Alarm other_alarm(const ObservedStep& now) {
    if (trigger_.streak >= trigger_.streak_due) return {Cause::kSkips, false};
    if (ends_learned_shard(now)) return {Cause::kLearnedBadShard, false};
    if (best().step > shift_.opened_at) shift_.is_open = false;
    const bool is_due = shift_.is_open && shift_.is_check_due(state.history, now.step);
    return {is_due ? Cause::kBadShard : Cause::kNone, false};
  }

  Command inspect(Alarm alarm, int64_t step) {
    const LossHistory& history = state.history;
    const bool is_from_trigger = alarm.cause == Cause::kNone || alarm.cause == Cause::kSkips;
    check_.is_open = false;
    event.alarm = alarm;
    event.began = history.is_rising()                     ? history.rise.began
                  : is_from_trigger && trigger_.count > 0 ? trigger_.first_step
                                                          : step;
    if (alarm.cause == Cause::kLearnedBadShard) {
      event.began = learned_shard_.began;
      learned_shard_.restart_calm(step);
    }
    trigger_.next_inspection = step + InspectionTrigger::kPause;
    return {CommandKind::kInspect,
            snapshots_.older.is_held ? snapshots_.older.slot : snapshots_.newer.slot,
            snapshots_.newer.slot};
  }

  // Goes back at once if new data could not explain the trouble, and otherwise checks first.
  Command weigh_evidence(const Inspection& found) {
    const LossHistory& history = state.history;
    const Alarm alarm = event.alarm;
    const Cause cause = alarm.cause;
    event.to_step = target().step;
    if (cause == Cause::kSkips) {
      // Steps that are not finite have no gradient to check. Bad batches come out of the blue.
      const bool built_up = history.is_rising() || trigger_.began_before_streak();
      return built_up || found.has_grown_weights ? go_back() : keep_weights();
    }
    const bool has_nothing_to_gain =
        !target().history.has_learned() && !is_clearly_worse_than(target());
    if (has_nothing_to_gain && !alarm.is_sure && is_about_loss(cause)) {
      accept_level(state.history);
      return {};
    }
    snapshots_.candidate.is_held = false;
    const double norm = norms_.median(steps_showing(cause));
    if (alarm.is_sure && needs_no_check(history, cause, trend_.rate, norm)) return go_back();
    check_.open(evidence_needed(history, event, trend_.rate, shift_.has_just_changed),
                target().level(history), target().history.usual.noise);
    return {};
  }

  Command follow_check(const ObservedStep& now, double slope) {
    const GradientCheck::Result result = check_.add(now, slope);
    if (result == GradientCheck::Result::kOpen) return {};
    event.from_step = next_step_ - 1;
    return result == GradientCheck::Result::kBlamesWeights ? go_back() : keep_weights();
  }

  Command keep_weights() {
    LossHistory& history = state.history;
    const Cause cause = event.alarm.cause;
    trigger_.streak_due *= InspectionTrigger::kBackOff;
    if (cause == Cause::kLargeUpdates) return {};
    if (cause != Cause::kSkips) {
      shift_.note_check(next_step_, history.recent.median(RecentLosses::kFew), best().history);
      if (cause == Cause::kBadShard) return {};  // the shift has been accepted and told already
      accept_loss(history, event.loss);
    }
    return {CommandKind::kKeepWeights, 0, 0};
  }

  // Whether the restored weights should score clearly better at once. Untrained ones do so only
  // after a blow-up.
  bool can_be_reviewed(const SnapshotInfo& kept) const {
    const bool blew_up = event.loss > state.history.times_untrained(DeadUnitTrigger::kBlowUp);
    return is_finite(event.loss) && is_clearly_worse_than(kept) &&
           event.alarm.cause != Cause::kLargeUpdates && (kept.history.has_learned() || blew_up);
  }

  Command go_back() {
    const bool gives_up = plan_.tries > kMaxTries;
    const SnapshotInfo kept = gives_up ? snapshots_.best_to_end_on(state.history) : target();
    review_ = {can_be_reviewed(kept) && !gives_up ? RecentLosses::kFew : 0,
               (kept.level(state.history) + event.loss) / 2,
               {},
               state.limit,
               state.tries};
    state.history = kept.history;
    state.history.recent.count = 0;
    state.history.rise = {};
    state.tries = gives_up ? 0 : plan_.tries;
    state.resumed_at = next_step_;
    if (!gives_up) state.limit = plan_.limit;
    state.rewinds += !gives_up;
    event.to_step = kept.step;
    snapshots_.go_back_to(kept.slot, next_step_, plan_.is_newer_sound);
    learned_shard_.is_spent |= event.alarm.cause == Cause::kLearnedBadShard;
    learned_shard_.restart_calm(next_step_);
    jumped_at_ = -1;
    trigger_ = {};
    dead_units_ = {};
    return {gives_up ? CommandKind::kGiveUp : CommandKind::kRewind, kept.slot, 0};
  }

  Command review(const ObservedStep& now) {
    if (now.has_finite_loss()) review_.losses.add(now.loss);
    if (--review_.steps_left > 0 || review_.losses.count == 0) return {};
    const double loss = review_.losses.lowest();
    const bool has_helped = loss < review_.bar;
    const bool has_shifted = shift_.note_check(next_step_, loss, best().history);
    if (has_shifted || !has_helped) accept_loss(state.history, loss);
    // A shard that seemed to be over and was not is likely a new task, which must be left alone.
    shift_.is_open &= has_helped || !is_about_data(event.alarm.cause);
    const bool was_limited = state.limit.factor() < review_.limit.factor();
    if (has_helped || !was_limited) return {};
    // The trouble has turned out to be the data, and not the rate.
    review_.limit.follow(state.limit.scheduled);
    state.limit = review_.limit;
    state.tries = review_.tries;
    event.from_step = next_step_ - 1;
    event.loss = loss;
    return {CommandKind::kLiftLimit, 0, 0};
  }

  bool may_rewind_;
  Snapshots snapshots_;
  RewindPlan plan_{};
  GradientCheck check_;
  Review review_{};
  InspectionTrigger trigger_;
  DeadUnitTrigger dead_units_;
  bool may_be_dead_ = false;
  bool may_be_wiped_ = false;
  bool may_be_stalled_ = false;
  DataShift shift_;
  LearnedBadShard learned_shard_;
  int64_t next_step_ = 0;
  int64_t jumped_at_ = -1;
  RecentLosses norms_{};
  RateTrend trend_;
};

}  // namespace pymonitor
