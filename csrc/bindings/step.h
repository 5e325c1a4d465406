#pragma once

#include "bindings/dlpack_view.h"
#include "core/guard.h"

namespace pymonitor::bindings {

// A Python number, or a one-element float32 or float64 tensor on `device`.
Operand operand_from(py::handle number, const char* name, DLDevice device);

// Checks a `Measurement` of pymonitor/backends/measurement.py, which must outlive the use of the
// result.
StepInputs inputs_from(py::handle measured, DLDevice device);

// The same, for a step that must have an exchange.
inline StepInputs shared_inputs_from(py::handle measured, DLDevice device) {
  const StepInputs inputs = inputs_from(measured, device);
  if (!inputs.exchange.message) throw py::value_error("the step has no message");
  return inputs;
}

inline GuardState* guard_state_in(py::handle tensor, DLDevice device) {
  return Buffer(tensor, "state", device, kWordsIn<GuardState>).as<GuardState>();
}

// A `HostVerdict` of pymonitor/backends/verdict.py, on the latest step.
inline std::tuple<bool, double, bool, bool, bool, Word> verdict_in(const GuardState& state) {
  return {state.latest.action == Action::kSkip,
          state.divisor,
          state.restores_statistics,
          state.halted,
          state.latest.is_notable(),
          static_cast<Word>(state.jump_action)};
}

}  // namespace pymonitor::bindings
