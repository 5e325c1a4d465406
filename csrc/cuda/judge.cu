#include "cuda/judge.h"

#include <float.h>

#include "cuda/reduce.cuh"

namespace pymonitor::cuda {
namespace {

// Under a loss scaler every step divides, which the optimizer does with no pass of its own.
__device__ DeviceVerdict verdict_for(const GuardState& state, const StepInputs& step) {
  if (state.latest.action == Action::kSkip) return {1, 1, 1, 1, JumpAction::kNone};
  if (step.loss_scale.address && state.divisor <= FLT_MAX) {
    return {0, static_cast<float>(state.divisor), 1, state.restores_statistics, state.jump_action};
  }
  return {0, 1, 1 / state.divisor, state.restores_statistics, state.jump_action};
}

// Only one block ever runs. Saying so keeps the compiler from spilling registers to fit more.
__global__ void __launch_bounds__(kThreads, 1)
    fill_message(const GuardState* state, const __grid_constant__ StepInputs step) {
  const Survey survey = merge_over_block(survey_share(step, threadIdx.x, kThreads));
  Message(step).fill(state->baseline, state->steps(), survey, threadIdx.x, kThreads);
}

// The whole block calls this.
__device__ __forceinline__ void write_record(const GuardState* state, const Record& record,
                                             const StepInputs& step, const Ring& ring,
                                             int64_t ticket) {
  __shared__ int64_t start;
  if (threadIdx.x == 0) start = ring.reserve(record);
  __syncthreads();

  if (start != Ring::kNoRoom) {
    ring.fill(start, record, step, threadIdx.x, kThreads);
    // A fence orders only its own thread's writes, so each writer needs one before the record is
    // published.
    if (threadIdx.x < record.words()) __threadfence_system();
  }
  __syncthreads();

  if (threadIdx.x == 0) {
    if (start != Ring::kNoRoom) ring.publish(start, record);
    if (ticket != 0) ring.finish(ticket, record, state->halted);
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    judge_step(GuardState* state, const __grid_constant__ StepInputs step, const Ring ring,
               int64_t ticket, DeviceVerdict* verdict) {
  __shared__ Record record;

  const Survey survey = merge_over_block(final_survey_share(step, threadIdx.x, kThreads));
  if (threadIdx.x == 0) {
    record = conclude_step(*state, step, survey);
    *verdict = verdict_for(*state, step);
  }
  __syncthreads();
  if (record.weights == 0) write_record(state, record, step, ring, ticket);
}

__global__ void __launch_bounds__(kThreads, 1)
    write_late_record(const GuardState* state, const __grid_constant__ StepInputs step,
                      const Ring ring, int64_t ticket) {
  if (state->latest.weights > 0) write_record(state, state->latest, step, ring, ticket);
}

__global__ void __launch_bounds__(kThreads)
    add_norms(const double* norms, int64_t count, double* total) {
  Survey survey{};
  for (int64_t tensor = threadIdx.x; tensor < count; tensor += kThreads) {
    survey.sum_squares += norms[tensor] * norms[tensor];
  }
  survey = merge_over_block(survey);
  if (threadIdx.x == 0) *total = sqrt(survey.sum_squares);
}

__global__ void __launch_bounds__(kThreads) update_loss_stats(LossStats* stats, Operand loss) {
  if (threadIdx.x == 0) pymonitor::add_loss(*stats, loss.read());
}

}  // namespace

void judge(GuardState* state, const StepInputs& step, Ring ring, int64_t ticket,
           DeviceVerdict* verdict, Stream stream) {
  launch(judge_step, "launch judge_step", 1, stream, state, step, ring, ticket, verdict);
}

void publish(const GuardState* state, const StepInputs& step, Ring ring, int64_t ticket,
             Stream stream) {
  launch(write_late_record, "launch write_late_record", 1, stream, state, step, ring, ticket);
}

void pack(const GuardState* state, const StepInputs& step, Stream stream) {
  launch(fill_message, "launch fill_message", 1, stream, state, step);
}

void total_norm(const double* norms, int64_t count, double* total, Stream stream) {
  launch(add_norms, "launch add_norms", 1, stream, norms, count, total);
}

void add_loss(LossStats* stats, Operand loss, Stream stream) {
  launch(update_loss_stats, "launch update_loss_stats", 1, stream, stats, loss);
}

}  // namespace pymonitor::cuda
