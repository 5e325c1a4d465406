#pragma once

#include "bindings/dlpack_view.h"
#include "core/guard.h"

namespace pymonitor::bindings {

// A Python number, or a one-element float32 or float64 tensor on `device`.
Operand operand_from(py::handle number, const char* name, DLDevice device);

// Checks a `Step` of pymonitor/step.py, which must outlive the use of the result.
StepInputs inputs_from(const py::tuple& step, DLDevice device);

inline GuardState* guard_state_in(py::handle tensor, DLDevice device) {
  return Buffer(tensor, "state", device, kWordsIn<GuardState>).as<GuardState>();
}

// Whether to skip the latest step, its clip coefficient, and whether the run must halt.
inline std::tuple<bool, double, bool> verdict_in(const GuardState& state) {
  return {state.latest.action == Action::kSkip, state.latest.clip_coef, state.halted};
}

}  // namespace pymonitor::bindings
