// When to take a snapshot, which to keep, and which to go back to. The host holds their tensors.
#pragma once

#include <algorithm>
#include <utility>

#include "core/loss_history.h"

namespace pymonitor {

struct SnapshotInfo {
  int64_t slot;  // of the host's memory
  int64_t step;  // the first that was taken from these weights
  bool is_held;
  LossHistory history;

  double level(const LossHistory& present) const {
    return history.losses > 0 ? history.usual.level : present.first_loss;
  }
};

struct Snapshots {
  static constexpr int64_t kSlots = 3;
  // The best weights are kept this long, though newer ones are trusted.
  static constexpr int64_t kOldest = 2000;
  // Of the progress. The older one is not kept for a lead that is only noise.
  static constexpr double kLeadToKeep = 0.01;
  // The steps between snapshots grow with the run, so that a rewind gives up a small share
  // of it, until a snapshot's cost no longer matters.
  static constexpr int64_t kShortestInterval = 25, kLongestInterval = 250, kIntervalsPerRun = 8;

  SnapshotInfo older{0, 0, false, {}};
  SnapshotInfo newer{1, 0, false, {}};
  SnapshotInfo candidate{2, 0, false, {}};  // it is not trusted yet
  int64_t calm_steps = 0;                   // since the candidate was taken
  int64_t due = 0;
  // `older` is not held, but still has later weights that were sound in themselves.
  bool has_leftover = false;
  int64_t pinned_step = -1;  // the latest snapshot from before this step is kept

  static int64_t interval(int64_t step) {
    return std::clamp(step / kIntervalsPerRun, kShortestInterval, kLongestInterval);
  }

  // The first weights are trusted at once, since there is nothing better.
  int64_t begin(int64_t step, const LossHistory& history) {
    older.is_held = candidate.is_held = has_leftover = false;
    newer = {newer.slot, step, true, history};
    due = step + interval(step);
    return newer.slot;
  }

  // For each step on which all is well. Returns whether to fill the candidate's slot now. A fault
  // can hide for a while, so the candidate is trusted only after half an interval of calm.
  bool note_calm_step(int64_t step, const LossHistory& history) {
    if (candidate.is_held && ++calm_steps >= interval(step) / 2) trust_candidate(step, history);
    if (candidate.is_held || step < due) return false;
    candidate = {candidate.slot, step, true, history};
    calm_steps = 0;
    due = step + interval(step);
    return true;
  }

  bool is_older_better(const LossHistory& history, double share) const {
    const double progress = older.history.losses > 0 ? older.history.progress() : history.unit();
    return older.is_held && older.level(history) + share * progress < newer.level(history);
  }

  bool is_older_first() const { return older.is_held && older.history.losses == 0; }

  bool is_older_pinned() const {
    return older.is_held && older.step <= pinned_step && newer.step > pinned_step;
  }

  const SnapshotInfo& best(const LossHistory& history) const {
    return is_older_better(history, 0) ? older : newer;
  }

  // For a run that ends here, so it does not matter that training on from them has failed.
  const SnapshotInfo& best_to_end_on(const LossHistory& history) const {
    return has_leftover && older.level(history) < newer.level(history) ? older : best(history);
  }

  // What came after the weights that the run has gone back to is forgotten.
  void go_back_to(int64_t slot, int64_t step, bool is_newer_sound) {
    if (slot == older.slot) {
      std::swap(older, newer);
      has_leftover = older.is_held && is_newer_sound;
      older.is_held = false;
    }
    candidate.is_held = false;
    due = step + interval(step);
  }

 private:
  void trust_candidate(int64_t step, const LossHistory& history) {
    // On a slow climb, every recent snapshot is already on the slope.
    const bool is_warming_up =
        step < loss_history::kEarlyRun && history.usual.rate > newer.history.usual.rate;
    const bool needs_first = is_older_first() && (!history.has_learned() || is_warming_up);
    const bool is_older_spent =
        !(needs_first || is_older_better(history, kLeadToKeep)) || step - older.step > kOldest;
    const bool is_newer_pinned = newer.step <= pinned_step && candidate.step > pinned_step;
    if (is_newer_pinned || (is_older_spent && !is_older_pinned())) std::swap(older, newer);
    std::swap(newer, candidate);
    candidate.is_held = has_leftover = false;
  }
};

}  // namespace pymonitor
