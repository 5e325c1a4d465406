// Each of these queues one kernel. All pointers are device addresses.
#pragma once

#include "core/ring.h"
#include "cuda/runtime.h"

namespace pymonitor::cuda {

// A verdict as the kernels after judge() read it. The first two are for torch's fused optimizers.
struct DeviceVerdict {
  float found_inf;   // exactly 1 to skip: any other value would be applied
  float grad_scale;  // what the optimizer divides by, in steps whose loss scale is on the device
  double factor;     // what scale() multiplies by
  int64_t restores_statistics;
  JumpAction jump_action;
};

// `ticket` is the step's number in `ring`, or 0 if the launch is being captured in a graph.
void judge(GuardState* state, const StepInputs& step, Ring ring, int64_t ticket,
           DeviceVerdict* verdict, Stream stream);

// Writes the step's record if judge() left that until the weights had been checked.
void publish(const GuardState* state, const StepInputs& step, Ring ring, int64_t ticket,
             Stream stream);

// Fills this rank's message, to be added up over the ranks before judge().
void pack(const GuardState* state, const StepInputs& step, Stream stream);

void total_norm(const double* norms, int64_t count, double* total, Stream stream);

void add_loss(LossStats* stats, Operand loss, Stream stream);

}  // namespace pymonitor::cuda
