#include "bindings/step.h"

#include <string>

namespace pymonitor::bindings {
namespace {

// In the order of `Step`. Positions, because looking up names costs more than the verdict does.
enum Field { kPolicy, kNorms, kNonfinite, kLoss, kMetrics, kNote, kTime };

}  // namespace

Operand operand_from(py::handle number, const char* name, DLDevice device) {
  if (!is_tensor(number)) return {number.cast<double>(), nullptr, false};
  DLTensor view;
  const bool fits = try_view(number, view) && view.device == device && elements_in(view) == 1 &&
                    view.dtype.code == kDLFloat && view.dtype.bits >= 32;
  if (!fits) {
    throw py::value_error(std::string(name) +
                          " must be one float32 or float64 element on the device in use");
  }
  return {0, data_of(view), view.dtype.bits == 32};
}

StepInputs inputs_from(const py::tuple& step, DLDevice device) {
  const auto field = [&](Field index) { return py::object(step[static_cast<size_t>(index)]); };
  StepInputs inputs{};
  inputs.policy = field(kPolicy).cast<Policy>();
  inputs.note = field(kNote).cast<int64_t>();
  inputs.time = field(kTime).cast<double>();

  const Buffer norms(field(kNorms), "norms", device, 0);
  inputs.tensors = norms.words();
  inputs.norms = norms.as<double>();
  inputs.nonfinite = Buffer(field(kNonfinite), "nonfinite", device, norms.words()).as<int64_t>();

  inputs.has_loss = !field(kLoss).is_none();
  if (inputs.has_loss) inputs.loss = operand_from(field(kLoss), "loss", device);
  if (!field(kMetrics).is_none()) {
    const Buffer metrics(field(kMetrics), "metrics", device, 0);
    inputs.metrics = metrics.words();
    inputs.metric_values = metrics.as<double>();
  }
  return inputs;
}

}  // namespace pymonitor::bindings
