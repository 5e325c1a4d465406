#pragma once

#include <vector>

#include "core/sketch.h"

namespace pymonitor::cpu {

// One phase of the checks, which writes `stats` for each weight. See Note [Count sketch].
void sketch(const std::vector<SketchedWeight>& weights, WeightChecks checks, Phase phase,
            int threads, double* scratch, WeightStats* stats);

}  // namespace pymonitor::cpu
