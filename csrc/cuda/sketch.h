#pragma once

#include <vector>

#include "core/guard.h"
#include "core/sketch.h"
#include "cuda/runtime.h"

namespace pymonitor::cuda {

// Queues one phase of the checks that are due at the step which `state` is at. If none is, the
// kernels leave at once. `tiles` has room for each tile of `scratch`. See Note [Count sketch].
void sketch(const std::vector<SketchedWeight>& weights, const GuardState* state,
            WeightSchedule schedule, Phase phase, double* scratch, SketchTotals* tiles,
            WeightStats* stats, Stream stream);

}  // namespace pymonitor::cuda
