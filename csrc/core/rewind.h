// What to do about a run that diverges. It sees only what all ranks share, so they act alike.
// The host carries out its orders, which is why it has no part on the device.
#pragma once

#include <utility>

#include "core/detour.h"
#include "core/evidence.h"
#include "core/odd_data.h"

namespace pymonitor {

// pymonitor/rewind/guard.py lists these in the same order.
enum class Task : Word {
  kNothing,
  kSnapshot,  // fill `slot`
  kInspect,   // compare the weights and `newer` with `slot`, and call after_inspection()
  kRaise,
  kStay,     // say that the data is at fault, and not the weights
  kRelease,  // say that the latest rewind has not helped, and that its limit is lifted
  kRewind,   // restore `slot`
  kGiveUp,   // restore `slot`, and raise
};

struct Order {
  Task task;
  int64_t slot;
  int64_t newer;
};

class Rewinder {
 public:
  static constexpr int64_t kMaxTries = 6;

  RewindHistory history{};
  Episode episode{};

  explicit Rewinder(bool may_rewind) : may_rewind_(may_rewind) {}

  // Forgets all snapshots. The present weights go into the slot that this returns.
  int64_t begin(int64_t step) {
    check_ = {};
    review_ = {};
    doubts_ = {};
    dead_units_ = {};
    odd_data_ = {};
    detour_.note_upheaval(step);
    return snapshots_.begin(step, history.course);
  }

  // The snapshot towards which the host must measure the coming step's slope, or -1.
  int64_t checked_slot() const { return check_.is_open ? target().slot : -1; }

  // Whether an inspection must compare the weights with the newer snapshot's.
  bool may_be_wiped() const { return may_be_wiped_; }

  // What to multiply the scheduled rates by on the coming step.
  double rate_factor(double scheduled) {
    if (!may_rewind_) return 1;
    for (RateLimit* limit : {&history.limit, &remedy_.limit}) limit->follow(scheduled);
    return history.limit.factor();
  }

  // `next_step` is the host's, which on a device is some steps past the sample's. So the first
  // samples of a check can come with no `slope`.
  Order advance(const Sample& sample, const double* slope, int64_t next_step) {
    next_step_ = next_step;
    if (review_.steps_left > 0) return review(sample);
    Course& course = history.course;
    trend_.add(sample, course);
    Alarm alarm = watch_loss(course, sample);
    may_be_dead_ = dead_units_.add(course, sample);
    norms_.add(sample.is_nonfinite || sample.overflowed ? HUGE_VAL : sample.grad_norm);
    // After an earlier jump, training itself may have replaced what the snapshot holds.
    may_be_wiped_ = may_rewind_ && has_just_jumped(course) &&
                    std::exchange(jumped_at_, sample.step) < snapshots_.newer.step;
    may_be_stalled_ = may_rewind_ && sample.has_loss && has_stalled_at_start(course, sample.rate);
    const bool is_doubtful =
        doubts_.add(course, sample) || may_be_dead_ || may_be_wiped_ || may_be_stalled_;
    if (alarm.trouble == Trouble::kNone) alarm = other_alarm(sample);
    // Only a check on a mere chance gives way to a new alarm.
    if (check_.is_open && (alarm.trouble == Trouble::kNone || !is_check_routine())) {
      return slope ? follow_check(sample, *slope) : Order{};
    }
    const bool is_alarming = alarm.trouble != Trouble::kNone && (may_rewind_ || alarm.is_sure);
    if (is_alarming || is_doubtful) return inspect(is_alarming ? alarm : Alarm{}, sample.step);
    const bool is_calm = course.rise.losses == 0 && !sample.is_nonfinite && !sample.overflowed &&
                         !dead_units_.is_waiting;
    if (!is_calm || !snapshots_.note_calm_step(next_step, course)) return {};
    return {Task::kSnapshot, snapshots_.candidate.slot, 0};
  }

  // For when a streak of skips is about to end the run.
  Order inspect_at_halt(int64_t first_skip, int64_t next_step) {
    next_step_ = next_step;
    may_be_dead_ = may_be_wiped_ = may_be_stalled_ = false;
    return inspect({}, first_skip);
  }

  Order after_inspection(const Inspection& found) {
    Course& course = history.course;
    Alarm& alarm = episode.alarm;
    if (found.has_bad_weights) {
      alarm = {Trouble::kBadWeights, true};
    } else if (may_be_wiped_ && is_wiped_by_accident(found)) {
      alarm = {Trouble::kWipedWeights, found.has_wiped_layer};
    } else if (may_be_dead_ && found.has_dead_units && !odd_data_.is_open &&
               alarm.trouble == Trouble::kNone && dead_units_.confirm(next_step_)) {
      alarm = {Trouble::kDeadUnits, true};
      episode.began = dead_units_.began;
    } else if (may_be_stalled_ && found.has_doubled_matrices && alarm.trouble == Trouble::kNone) {
      alarm = {Trouble::kLargeUpdates, false};
    }
    const Trouble trouble = alarm.trouble;
    if (trouble == Trouble::kNone || (trouble == Trouble::kDetour && found.was_edited)) return {};
    const bool is_mild = trouble == Trouble::kRise || trouble == Trouble::kCreep;
    if (found.was_edited && is_mild && course.rise.losses > 0 && !course.rise.follows_edit) {
      course.rise.follows_edit = true;
      return {};
    }
    if (found.has_rival && may_come_from_rival()) {
      accept_level(course);
      return {};
    }
    const bool is_broken = found.has_bad_weights || trouble == Trouble::kSkips;
    const bool is_sudden = trouble == Trouble::kExplosion || trouble == Trouble::kWipedWeights ||
                           is_about_data(trouble);
    episode.loss = is_broken ? HUGE_VAL : course.recent.quantile(0.5, is_sudden ? 3 : 8);
    norm_ = norms_.quantile(0.5, is_sudden ? 3 : 8);
    episode.usual_loss = course.rise.losses > 0 && trouble != Trouble::kCreep
                             ? course.rise.before.level
                             : course.best.level;
    episode.from_step = next_step_ - 1;
    if (!may_rewind_) {
      accept_level(course);
      return {Task::kRaise, 0, 0};
    }
    remedy_ = choose_remedy(history, episode, found, snapshots_, dead_units_, trend_);
    return weigh_evidence(found);
  }

 private:
  // The first losses after a rewind say whether it has helped.
  struct Review {
    static constexpr int64_t kSteps = 3;

    int64_t steps_left;
    double bar;  // halfway between the loss of the restored weights and that of the abandoned
    RecentLosses losses;
    RateLimit limit;  // this and `tries` as they were before the rewind
    int64_t tries;
  };

  const Snapshot& best() const { return snapshots_.best(history.course); }
  const Snapshot& target() const { return remedy_.is_older ? snapshots_.older : snapshots_.newer; }
  bool is_check_routine() const { return episode.alarm.trouble == Trouble::kBadShard; }

  // A program that wipes a layer again after a rewind means it.
  bool is_wiped_by_accident(const Inspection& found) const {
    const bool is_again = history.tries > 0 && next_step_ - history.resumed_at < remedy::kAgain;
    return (found.has_wiped_layer || found.has_wiped_head) && !(found.was_edited && is_again);
  }

  bool may_come_from_rival() const {
    const Trouble trouble = episode.alarm.trouble;
    const bool is_violent = trouble == Trouble::kExplosion || trouble == Trouble::kBadWeights ||
                            trouble == Trouble::kSkips || trouble == Trouble::kWipedWeights;
    return !is_violent && !odd_data_.is_open &&
           !divergence::has_rate_jumped(history.course, trend_.rate);
  }

  bool ends_detour(const Sample& sample) {
    // A schedule that restarts or climbs makes such jumps too.
    const bool may_be_rate = sample.rate == 0 ||
                             sample.step < trend_.leapt_at + RecentLosses::kLength ||
                             divergence::has_rate_grown(history.course, sample.rate);
    if (may_be_rate) detour_.note_upheaval(sample.step);
    const bool ends = !may_be_rate && detour_.add(history.course, sample.step);
    snapshots_.pinned_step = detour_.began;
    if (!detour_.is_open() && snapshots_.older.step == outgrown_step_) {
      snapshots_.older.is_held = false;
    }
    return ends && (snapshots_.is_older_pinned() || snapshots_.newer.step <= detour_.began);
  }

  Alarm other_alarm(const Sample& sample) {
    if (doubts_.streak >= doubts_.streak_due) return {Trouble::kSkips, false};
    if (check_.is_open && !is_check_routine()) return {};
    if (ends_detour(sample)) return {Trouble::kDetour, false};
    if (best().step > odd_data_.opened_at) odd_data_.is_open = false;
    const bool is_due =
        odd_data_.is_open && !check_.is_open && odd_data_.is_check_due(history.course, sample.step);
    return {is_due ? Trouble::kBadShard : Trouble::kNone, false};
  }

  Order inspect(Alarm alarm, int64_t step) {
    const Course& course = history.course;
    const bool has_doubts = alarm.trouble == Trouble::kNone || alarm.trouble == Trouble::kSkips;
    check_.is_open = false;
    episode.alarm = alarm;
    episode.began = course.rise.losses > 0            ? course.rise.began
                    : has_doubts && doubts_.count > 0 ? doubts_.first_step
                                                      : step;
    if (alarm.trouble == Trouble::kDetour) {
      episode.began = detour_.began;
      detour_.note_upheaval(step);
    }
    doubts_.next_inspection = step + 64;
    return {Task::kInspect,
            snapshots_.older.is_held ? snapshots_.older.slot : snapshots_.newer.slot,
            snapshots_.newer.slot};
  }

  // Goes back at once if new data could not explain the trouble, and otherwise checks first.
  Order weigh_evidence(const Inspection& found) {
    const Course& course = history.course;
    const Alarm alarm = episode.alarm;
    const Trouble trouble = alarm.trouble;
    const Usual old = {target().level(course), target().course.usual.noise, 0, 0};
    episode.to_step = target().step;
    if (trouble == Trouble::kSkips) {
      // Steps that are not finite have no gradient to check. Bad batches come out of the blue.
      const bool built_up = course.rise.losses > 0 || doubts_.began_before_streak();
      return built_up || found.has_grown_weights ? go_back() : stay();
    }
    // Untrained weights score no better than dead ones, though only they can still learn.
    const bool is_hopeless =
        !target().course.has_learned() && !(episode.loss > old.level + course.unit() / 20);
    if (is_hopeless && !alarm.is_sure && is_about_loss(trouble)) {
      accept_level(history.course);
      return {};
    }
    snapshots_.candidate.is_held = false;
    const bool is_plain = is_hopeless || needs_no_check(course, episode, trend_.rate, norm_);
    if (remedy_.undoes_leap || (alarm.is_sure && is_plain)) return go_back();
    check_.open(proof_needed(course, episode, found, trend_.rate, odd_data_.has_just_changed), old);
    return {};
  }

  Order follow_check(const Sample& sample, double slope) {
    const GradientCheck::Result result = check_.add(sample, slope);
    if (result == GradientCheck::Result::kOpen) return {};
    episode.from_step = next_step_ - 1;
    return result == GradientCheck::Result::kBlamesWeights ? go_back() : stay();
  }

  Order stay() {
    Course& course = history.course;
    const bool is_news = !is_check_routine();
    doubts_.streak_due *= 4;
    if (episode.alarm.trouble == Trouble::kLargeUpdates) return {};
    if (episode.alarm.trouble != Trouble::kSkips) {
      if (!odd_data_.is_open) odd_data_.note_remedy(history.limit, history.tries);
      follow_odd_data(course.recent.quantile(0.5, 3));
      if (is_news) settle_at(course, episode.loss);
    }
    return {is_news ? Task::kStay : Task::kNothing, 0, 0};
  }

  Order go_back() {
    const bool gives_up = remedy_.tries > kMaxTries;
    const Snapshot kept = gives_up ? snapshots_.best_to_end_on(history.course) : target();
    const double old_loss = kept.level(history.course);
    const bool can_be_reviewed =
        is_finite(episode.loss) && episode.loss > old_loss + history.course.unit() / 20 &&
        episode.alarm.trouble != Trouble::kLargeUpdates &&
        (kept.course.has_learned() || episode.loss > history.course.times_untrained(2));
    review_ = {can_be_reviewed && !gives_up ? Review::kSteps : 0,
               (old_loss + episode.loss) / 2,
               {},
               history.limit,
               history.tries};
    const int64_t has_negative_loss = history.course.has_negative_loss;
    history.course = kept.course;
    history.course.has_negative_loss = has_negative_loss;
    history.course.recent.count = 0;
    history.course.rise = {};
    history.course.was_rewound = true;
    history.tries = gives_up ? 0 : remedy_.tries;
    history.resumed_at = next_step_;
    if (!gives_up) history.limit = remedy_.limit;
    history.rewinds += !gives_up;
    episode.to_step = kept.step;
    snapshots_.go_back_to(kept.slot, next_step_, remedy_.is_newer_sound);
    detour_.is_spent |= episode.alarm.trouble == Trouble::kDetour;
    detour_.note_upheaval(next_step_);
    outgrown_step_ = jumped_at_ = -1;
    doubts_ = {};
    dead_units_ = {};
    return {gives_up ? Task::kGiveUp : Task::kRewind, kept.slot, 0};
  }

  Order review(const Sample& sample) {
    if (sample.has_loss && is_finite(sample.loss)) review_.losses.add(sample.loss);
    if (--review_.steps_left > 0 || review_.losses.count == 0) return {};
    const double loss = review_.losses.quantile(0);
    const bool is_data_back =
        odd_data_.is_open && is_about_data(episode.alarm.trouble) && loss < odd_data_.halfway;
    if (is_data_back) {
      odd_data_.is_open = false;
      restore_limit(odd_data_.limit, odd_data_.tries);
      return {};
    }
    if (!odd_data_.is_open) odd_data_.note_remedy(review_.limit, review_.tries);
    const bool has_helped = loss < review_.bar;
    if (follow_odd_data(loss) || !has_helped) settle_at(history.course, loss);
    // A shard that seemed to be over and was not is likely a new task, which must be left alone.
    odd_data_.is_open &= has_helped || !is_about_data(episode.alarm.trouble);
    const bool was_limited = history.limit.factor() < review_.limit.factor();
    if (has_helped || !was_limited) return {};
    restore_limit(review_.limit, review_.tries);
    episode.from_step = next_step_ - 1;
    episode.loss = loss;
    return {Task::kRelease, 0, 0};
  }

  // For when the trouble has turned out to be the data, and not the rate.
  void restore_limit(RateLimit limit, int64_t tries) {
    limit.follow(history.limit.scheduled);
    history.limit = limit;
    history.tries = tries;
  }

  // For a run that goes on at this loss after a check. Returns whether the data is odd.
  bool follow_odd_data(double loss) {
    const Snapshot& anchor = best();
    const double halfway = anchor.course.has_learned() ? anchor.course.having_lost(0.5) : HUGE_VAL;
    if (!(loss > halfway)) {
      // New data that the model has learned is sound, so a task that comes back is no cause.
      const bool is_again = odd_data_.is_open && is_about_data(episode.alarm.trouble);
      if (is_again && snapshots_.older.is_held) outgrown_step_ = snapshots_.older.step;
      return odd_data_.is_open = false;
    }
    odd_data_.halfway = halfway;
    odd_data_.note_check(next_step_, loss);
    return true;
  }

  static void settle_at(Course& course, double loss) {
    course.recent = {1, {loss}};
    accept_level(course);
    course.recent.count = 0;
  }

  bool may_rewind_;
  Snapshots snapshots_;
  Remedy remedy_{};
  GradientCheck check_;
  Review review_{};
  Doubts doubts_;
  DeadUnitWatch dead_units_;
  bool may_be_dead_ = false;
  bool may_be_wiped_ = false;
  bool may_be_stalled_ = false;
  OddData odd_data_;
  Detour detour_;
  int64_t outgrown_step_ = -1;  // of a snapshot to drop once no detour needs it
  int64_t next_step_ = 0;
  int64_t jumped_at_ = -1;
  RecentLosses norms_{};
  double norm_ = 0;  // on the steps that gave the episode its loss
  RateTrend trend_;
};

}  // namespace pymonitor
