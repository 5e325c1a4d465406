// What to do about a run that diverges. It sees only what all ranks share, so they act alike.
// The host carries out its orders, which is why it has no part on the device.
#pragma once

#include "core/detour.h"
#include "core/divergence.h"
#include "core/doubts.h"
#include "core/odd_data.h"
#include "core/rate_limit.h"
#include "core/snapshots.h"

namespace pymonitor {

// pymonitor/guard/rewind/watch.py lists these in the same order.
enum class Task : Word {
  kNothing,
  kSnapshot,  // fill `slot`
  kInspect,   // compare the weights and `spare` with `slot`, and call after_inspection()
  kRaise,
  kTry,      // put the present weights in `spare`, and restore `slot`
  kTryNext,  // restore `slot`, since the first trial has failed
  kKeep,
  kUndo,    // restore `slot`
  kRewind,  // restore `slot`, with no trial
  kGiveUp,  // restore `slot`, and raise
};

struct Order {
  Task task;
  int64_t slot;
  int64_t spare;
};

// What the host has found in the model, on any rank.
struct Inspection {
  bool has_bad_weights;
  bool has_bad_snapshot;  // the newer one
  bool has_dead_units;
  bool was_edited;  // the program itself changed the weights about when the trouble began
  bool has_rival;   // another model is trained in turns with this one, and moves its loss
};

// The latest trouble, and what was done about it.
struct Episode {
  Alarm alarm;
  int64_t began;
  int64_t from_step;  // the last that was taken before going back
  int64_t to_step;
  double usual_loss;  // of the weights that were restored, in their time
  double loss;        // of the abandoned weights; infinite if they gave none
  double trial_loss;  // of the restored weights, on the latest batch
};

// What a checkpoint keeps. See Note [State is plain words].
struct RewindHistory {
  int64_t rewinds;  // those that were kept
  int64_t tries;    // of those, how many came in a row with no long calm between
  int64_t resumed_at;
  RateLimit limit;
  Course course;
};

class Rewinder {
 public:
  static constexpr int64_t kMaxTries = 6;

  RewindHistory history{};
  Episode episode{};

  explicit Rewinder(bool may_rewind) : may_rewind_(may_rewind) {}

  // Forgets all snapshots. The present weights go into the slot that this returns.
  int64_t begin(int64_t step) {
    trial_ = {};
    doubts_ = {};
    dead_units_ = {};
    odd_data_ = {};
    detour_.note_upheaval(step);
    return snapshots_.begin(step, history.course);
  }

  bool is_on_trial() const { return trial_.is_open; }

  // What to multiply the scheduled rates by on the coming step.
  double rate_factor(double scheduled) {
    if (!may_rewind_) return 1;
    history.limit.follow(scheduled);
    if (!trial_.is_open) return history.limit.factor();
    // Nearly still, so that every batch of the trial tests the old weights themselves.
    trial_.limit.follow(scheduled);
    const double old_rate = target().course.usual.rate;
    const double to_old_rate = old_rate > 0 && scheduled > 0 ? old_rate / scheduled : 1;
    return fmin(trial_.limit.factor(), to_old_rate) / 100;
  }

  // `next_step` is the host's, which on a device is some steps past the sample's.
  Order advance(const Sample& sample, int64_t next_step) {
    next_step_ = next_step;
    if (trial_.is_open) return judge_trial(sample);
    Course& course = history.course;
    if (sample.rate > 2.5 * rate_ && course.losses > 2) leapt_at_ = sample.step;
    rate_ = sample.rate;
    Alarm alarm = watch_loss(course, sample);
    may_be_dead_ = dead_units_.add(course, sample);
    const bool is_doubtful = doubts_.add(course, sample) || may_be_dead_;
    if (alarm.trouble == Trouble::kNone) alarm = other_alarm(sample);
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
    may_be_dead_ = false;
    return trial_.is_open ? undo() : inspect({}, first_skip);
  }

  Order after_inspection(const Inspection& found) {
    Course& course = history.course;
    if (found.has_bad_weights) {
      episode.alarm = {Trouble::kBadWeights, true};
    } else if (may_be_dead_ && found.has_dead_units && !odd_data_.is_open &&
               episode.alarm.trouble == Trouble::kNone && dead_units_.confirm(next_step_)) {
      episode.alarm = {Trouble::kDeadUnits, true};
      episode.began = dead_units_.began;
    }
    const Trouble trouble = episode.alarm.trouble;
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
    const bool is_sudden = trouble == Trouble::kExplosion || is_about_data();
    episode.loss = is_broken ? HUGE_VAL : course.recent.quantile(0.5, is_sudden ? 3 : 8);
    episode.from_step = next_step_ - 1;
    episode.trial_loss = NAN;
    if (!may_rewind_) {
      episode.usual_loss = course.rise.losses > 0 ? course.rise.before.level : course.best.level;
      accept_level(course);
      return {Task::kRaise, 0, 0};
    }
    return go_back(found);
  }

  Order undo() {
    Course& course = history.course;
    trial_.is_open = false;
    doubts_.streak_due *= 4;
    if (episode.alarm.trouble != Trouble::kSkips) {
      follow_odd_data(episode.loss);
      settle_at(course, episode.loss);
    }
    return {Task::kUndo, snapshots_.candidate.slot, 0};
  }

 private:
  static constexpr int64_t kTrialSteps = 3;
  // Trouble within this many steps of a rewind is the same trouble again.
  static constexpr int64_t kAgain = 1000;
  // Less for a fault in memory, which a lower rate does not prevent.
  static constexpr int64_t kAgainAfterFault = 100;

  struct Trial {
    bool is_open;
    bool is_older;
    int64_t passed;
    int64_t tries;  // this and the limit take effect if it is kept
    RateLimit limit;
    bool is_newer_sound = false;  // it was passed over only because the trouble came back
  };

  const Snapshot& best() const { return snapshots_.best(history.course); }
  const Snapshot& target() const { return trial_.is_older ? snapshots_.older : snapshots_.newer; }

  bool is_about_data() const {
    return episode.alarm.trouble == Trouble::kBadShard || episode.alarm.trouble == Trouble::kDetour;
  }

  bool may_come_from_rival() const {
    const Trouble trouble = episode.alarm.trouble;
    const bool is_violent = trouble == Trouble::kExplosion || trouble == Trouble::kBadWeights ||
                            trouble == Trouble::kSkips;
    return !is_violent && !odd_data_.is_open && !divergence::has_rate_jumped(history.course, rate_);
  }

  bool ends_detour(const Sample& sample) {
    // A schedule that restarts or climbs makes such jumps too.
    const bool may_be_rate = sample.rate == 0 || sample.step < leapt_at_ + RecentLosses::kLength ||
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
    if (ends_detour(sample)) return {Trouble::kDetour, false};
    if (best().step != odd_data_.anchor_step) odd_data_.is_open = false;
    const bool is_due = odd_data_.is_open && odd_data_.is_trial_due(history.course, sample.step);
    return {is_due ? Trouble::kBadShard : Trouble::kNone, false};
  }

  // At the end of a trial, after which the run has this loss. Returns whether the data is odd.
  bool follow_odd_data(double loss) {
    const Snapshot& anchor = best();
    const bool is_retrial = odd_data_.is_open && is_about_data();
    if (is_retrial && episode.trial_loss < odd_data_.halfway) {
      // The data is back, so it was not the rate.
      odd_data_.limit.follow(history.limit.scheduled);
      history.limit = odd_data_.limit;
      history.tries = odd_data_.tries;
      return odd_data_.is_open = false;
    }
    const double halfway = anchor.course.has_learned() ? anchor.course.having_lost(0.5) : HUGE_VAL;
    if (!(loss > halfway)) {
      // New data that the model has learned is sound, so a task that comes back is no cause.
      if (is_retrial && snapshots_.older.is_held) outgrown_step_ = snapshots_.older.step;
      return odd_data_.is_open = false;
    }
    if (!odd_data_.is_open) {
      odd_data_.limit = limit_before_;
      odd_data_.tries = trial_.tries - 1;
    }
    odd_data_.anchor_step = anchor.step;
    odd_data_.halfway = halfway;
    odd_data_.note_trial(next_step_, loss);
    return true;
  }

  static void settle_at(Course& course, double loss) {
    course.recent = {1, {loss}};
    accept_level(course);
    course.recent.count = 0;
  }

  Order inspect(Alarm alarm, int64_t step) {
    const Course& course = history.course;
    const bool has_doubts = alarm.trouble == Trouble::kNone || alarm.trouble == Trouble::kSkips;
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

  // Chooses the snapshot and the rate.
  Order go_back(const Inspection& found) {
    using namespace divergence;
    const bool was_edited = found.was_edited;
    const Course& course = history.course;
    const Trouble trouble = episode.alarm.trouble;
    const bool is_fault = was_edited || (trouble == Trouble::kBadWeights && course.rise.losses < 3);
    const int64_t lasted = episode.began - history.resumed_at;
    const bool is_again = history.tries > 0 && lasted < (is_fault ? kAgainAfterFault : kAgain);
    const bool is_data = is_about_data();
    const bool is_stalled = trouble == Trouble::kDeadStart ||
                            (trouble == Trouble::kDeadUnits && dead_units_.began == 0);
    // Early trouble that builds up is too high a rate, where a later one may be bad luck.
    const bool builds_up = course.rise.first < course.times_untrained(3) && !found.has_bad_weights;
    const bool is_young = course.losses < course::kYoungRun;
    const bool is_at_start =
        !is_fault && is_young && (episode.began <= history.resumed_at + kWindow || builds_up);
    limit_before_ = history.limit;

    trial_ = {true, false, 0, is_again && !is_data ? history.tries + 1 : 1, history.limit};
    // Weights from since the last rewind have not been through this trouble yet.
    const bool has_failed = is_again && snapshots_.newer.step <= history.resumed_at;
    // A warm-up triples the rate within a few steps too.
    const bool has_jumped =
        has_rate_jumped(course, rate_) && (!is_young || leapt_at_ > episode.began - kWindow);
    const bool has_climbed = has_rate_grown(course, rate_) && !has_jumped;
    const bool wants_best = trouble == Trouble::kCreep || has_climbed || is_data || is_again;
    trial_.is_older =
        snapshots_.older.is_held && (has_failed || found.has_bad_snapshot || is_stalled ||
                                     (wants_best && &best() == &snapshots_.older));

    trial_.is_newer_sound = has_failed && !found.has_bad_snapshot && !is_data;
    if (trouble == Trouble::kDetour) trial_.is_older = snapshots_.is_older_pinned();

    RateLimit& limit = trial_.limit;
    if (is_data) return open_trial();
    if (has_jumped && trouble != Trouble::kCreep) {
      const double before = (course.rise.losses > 0 ? course.rise.before : course.usual).rate;
      limit.jump = rate_ / before;
      limit.hold_to(is_again ? before / 2 : before);
    } else if (was_edited) {
      if (is_again) limit.divide(2);
    } else if (has_rate_grown(course, rate_) && !is_fault) {
      // A young run was still learning at rates that would soon have killed it.
      limit.hold_to(is_young ? rate_ / 25 : course.best.rate / 2);
    } else if (trouble == Trouble::kDeadUnits && !dead_units_.had_learned) {
      limit.divide(fmin(fmax(cbrt(dead_units_.jump), 10.0), 100.0));
    } else if (is_at_start && !is_again) {
      // As in a range test, a good rate is about a tenth of one that diverges.
      limit.divide(10);
    } else if (is_again || is_stalled) {
      const bool is_violent = trouble != Trouble::kRise && trouble != Trouble::kCreep;
      const bool is_prompt = is_at_start || lasted < 2 * kWindow;
      limit.divide(is_prompt && is_violent ? 8 : is_prompt || lasted < 100 ? 4 : 2);
    }
    return open_trial();
  }

  Order open_trial() {
    const Course& course = history.course;
    const Trouble trouble = episode.alarm.trouble;
    episode.to_step = target().step;
    episode.usual_loss = target().level(course);
    // Untrained weights would lose a trial to dead ones, though only they can still learn.
    const bool can_win = episode.loss > episode.usual_loss + course.unit() / 20;
    const bool is_unfair = !target().course.has_learned() && !can_win;
    if (is_unfair && !episode.alarm.is_sure && !is_about_data()) {
      trial_ = {};
      accept_level(history.course);
      return {};
    }
    snapshots_.candidate.is_held = false;
    const bool is_hopeless = episode.alarm.is_sure && is_unfair;
    if (trouble == Trouble::kBadWeights || trouble == Trouble::kDeadStart || is_hopeless) {
      return keep(Task::kRewind);
    }
    return {Task::kTry, target().slot, snapshots_.candidate.slot};
  }

  Order judge_trial(const Sample& sample) {
    // On a mix of the two kinds of data, the weights from before a detour get about halfway.
    const double share = episode.alarm.trouble == Trouble::kDetour ? 0.2 : 0.5;
    const double bar = (1 - share) * episode.usual_loss + share * episode.loss;
    const bool is_after_skips = episode.alarm.trouble == Trouble::kSkips;
    episode.trial_loss = sample.has_loss ? sample.loss : NAN;
    const bool is_better = !sample.is_nonfinite && !(is_after_skips && sample.overflowed) &&
                           (!sample.has_loss || sample.loss < fmin(bar, episode.loss));
    if (is_better) return ++trial_.passed < kTrialSteps ? Order{} : keep(Task::kKeep);
    if (trial_.is_older || !snapshots_.older.is_held || !episode.alarm.is_sure) return undo();
    // The newer snapshot may already hold the fault.
    trial_.is_older = true;
    trial_.is_newer_sound = false;
    trial_.passed = 0;
    episode.to_step = target().step;
    episode.usual_loss = target().level(history.course);
    return {Task::kTryNext, target().slot, 0};
  }

  Order keep(Task task) {
    const bool gives_up = trial_.tries > kMaxTries;
    const Snapshot kept = gives_up ? snapshots_.best_to_end_on(history.course) : target();
    const int64_t has_negative_loss = history.course.has_negative_loss;
    history.course = kept.course;
    history.course.has_negative_loss = has_negative_loss;
    history.course.recent.count = 0;
    history.course.rise = {};
    history.course.was_rewound = true;
    history.tries = gives_up ? 0 : trial_.tries;
    history.resumed_at = next_step_;
    if (!gives_up) history.limit = trial_.limit;
    history.rewinds += !gives_up;
    episode.to_step = kept.step;
    snapshots_.go_back_to(kept.slot, next_step_, trial_.is_newer_sound);
    if (task == Task::kKeep && follow_odd_data(episode.trial_loss)) {
      settle_at(history.course, episode.trial_loss);
    }
    detour_.is_spent |= episode.alarm.trouble == Trouble::kDetour;
    detour_.note_upheaval(next_step_);
    outgrown_step_ = -1;
    trial_ = {};
    doubts_ = {};
    dead_units_ = {};
    return {gives_up ? Task::kGiveUp : task, kept.slot, 0};
  }

  bool may_rewind_;
  Snapshots snapshots_;
  Trial trial_{};
  Doubts doubts_;
  DeadUnitWatch dead_units_;
  bool may_be_dead_ = false;
  OddData odd_data_;
  Detour detour_;
  int64_t outgrown_step_ = -1;  // of a snapshot to drop once no detour needs it
  RateLimit limit_before_{};
  int64_t next_step_ = 0;
  double rate_ = 0;
  int64_t leapt_at_ = -RecentLosses::kLength;  // when the rate last rose steeply in one step
};

}  // namespace pymonitor
