// A step's bookkeeping around decide(): counts, the streak of skips and the decision to halt.
#pragma once

#include "core/decide.h"
#include "core/loss_stats.h"
#include "core/operand.h"
#include "core/record.h"
#include "core/tensor_span.h"

namespace pymonitor {

// The per-tensor results, folded into what a verdict needs. All zeros is the empty survey.
struct Survey {
  double sum_squares;
  int64_t nonfinite_tensors;
  int64_t first_nonfinite;  // its index; meaningless while there is none

  PM_HOST_DEVICE void merge(const Survey& other) {
    sum_squares += other.sum_squares;
    if (other.nonfinite_tensors == 0) return;
    if (nonfinite_tensors == 0 || other.first_nonfinite < first_nonfinite) {
      first_nonfinite = other.first_nonfinite;
    }
    nonfinite_tensors += other.nonfinite_tensors;
  }

  PM_HOST_DEVICE void add(int64_t tensor, double norm) {
    merge({norm * norm, !is_finite(norm), tensor});
  }
};

// The current run of skipped steps and what began it.
struct Streak {
  int64_t length;
  int64_t first_step;
  Reason reason;
  int64_t nonfinite_tensors;
  int64_t tensor;
  int64_t nonfinite_elements;
};

// See Note [State is plain words].
struct GuardState {
  int64_t applied;
  int64_t clipped;
  int64_t skipped;
  int64_t halted;  // latched until the host has raised, which on a device is some steps later
  Streak streak;
  LossStats losses;
  Baseline baseline;
  Record latest;

  PM_HOST_DEVICE int64_t steps() const { return applied + clipped + skipped; }
};

// What the host knows about a step before anything is measured.
struct StepInputs {
  Policy policy;
  Operand loss;
  bool has_loss;
  int64_t note;
  double time;
  int64_t tensors;
  const double* norms;
  const int64_t* nonfinite;
  int64_t metrics;
  const double* metric_values;
};

// Ordinary records carry per-tensor norms this often: on every step they would outweigh the rest.
constexpr int64_t kNormInterval = 100;

PM_HOST_DEVICE void extend_streak(GuardState& state, const StepInputs& step, const Survey& survey,
                                  Reason reason) {
  const bool is_fatal = step.policy.raise_on_nonfinite &&
                        (reason == Reason::kNonfiniteLoss || reason == Reason::kNonfiniteGrad);
  if (state.streak.length == 0 || is_fatal) {
    const int64_t tensor = survey.first_nonfinite;
    const int64_t elements = survey.nonfinite_tensors > 0 ? step.nonfinite[tensor] : 0;
    state.streak = {0, state.steps(), reason, survey.nonfinite_tensors, tensor, elements};
  }
  ++state.streak.length;
  state.halted = is_fatal || state.streak.length == step.policy.max_consecutive_skips;
}

// Judges one step and returns its record, which is also left in `state.latest`.
PM_HOST_DEVICE Record conclude_step(GuardState& state, const StepInputs& step,
                                    const Survey& survey) {
  const Measurement now{sqrt(survey.sum_squares), step.loss.read(), step.has_loss};
  const Verdict verdict = state.halted ? Verdict{Action::kSkip, Reason::kHalted, 1}
                                       : decide(state.baseline, step.policy, now);
  if (step.has_loss) add_loss(state.losses, now.loss);

  Record record{};
  record.step = state.steps();
  record.note = step.note;
  record.time = step.time;
  record.clock = read_clock();
  record.action = verdict.action;
  record.reason = verdict.reason;
  record.has_loss = now.has_loss;
  record.loss = now.loss;
  record.grad_norm = now.grad_norm;
  record.clip_coef = verdict.clip_coef;
  record.metrics = step.metrics;
  if (record.is_notable() || record.step % kNormInterval == 0) record.tensors = step.tensors;

  if (verdict.action == Action::kSkip) {
    if (!state.halted) extend_streak(state, step, survey, verdict.reason);
    ++state.skipped;
  } else {
    state.streak.length = 0;
    ++(verdict.action == Action::kClip ? state.clipped : state.applied);
  }
  return state.latest = record;
}

// Called once the halt has been raised, for programs that catch it and carry on.
PM_HOST_DEVICE void clear_halt(GuardState& state) {
  state.halted = 0;
  state.streak.length = 0;
}

}  // namespace pymonitor
