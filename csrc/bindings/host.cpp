// Measuring and judging on the host.
#include <pybind11/stl.h>

#include <optional>

#include "bindings/parts.h"
#include "bindings/ring.h"
#include "bindings/step.h"
#include "bindings/tensor_list.h"
#include "cpu/instruction_set.h"
#include "cpu/measure.h"

namespace pymonitor::bindings {
namespace {

Survey survey_of(const double* norms, int64_t count) {
  Survey survey{};
  for (int64_t tensor = 0; tensor < count; ++tensor) survey.add(tensor, norms[tensor]);
  return survey;
}

void measure(const TensorList& tensors, int threads, py::handle norms_out, py::handle nonfinite_out,
             py::handle total_out) {
  if (!tensors.is_all_on(kHost)) throw py::value_error("the tensors are not all on the CPU");
  const Buffer norms(norms_out, "norms", kHost, tensors.size());
  const Buffer nonfinite(nonfinite_out, "nonfinite", kHost, tensors.size());
  {
    // Taking the GIL back can cost more than small work does.
    std::optional<py::gil_scoped_release> unlocked;
    if (tensors.bytes() >= cpu::kParallelBytes) unlocked.emplace();
    cpu::measure(tensors.spans(), threads, norms.as<double>(), nonfinite.as<int64_t>());
  }
  if (!total_out.is_none()) {
    *Buffer(total_out, "total", kHost, 1).as<double>() =
        sqrt(survey_of(norms.as<double>(), tensors.size()).sum_squares);
  }
}

std::tuple<bool, double, bool> judge(py::handle state_tensor, const py::tuple& arguments,
                                     const HostRing& host) {
  GuardState& state = *guard_state_in(state_tensor, kHost);
  const StepInputs step = inputs_from(arguments, kHost);
  const Record record = conclude_step(state, step, survey_of(step.norms, step.tensors));
  const Ring ring = host.ring();
  if (const int64_t start = ring.reserve(record); start != Ring::kNoRoom) {
    ring.fill(start, record, step, 0, 1);
    ring.publish(start, record);
  }
  return verdict_in(state);
}

std::vector<std::string> instruction_set_names() {
  std::vector<std::string> names;
  for (const auto& set : cpu::supported_instruction_sets()) names.emplace_back(set.name);
  return names;
}

}  // namespace

void bind_host(py::module_& module) {
  module.def("measure_on_host", &measure);
  module.def("judge_on_host", &judge);
  module.def("instruction_sets", &instruction_set_names);
  module.def("active_instruction_set", [] { return cpu::active_instruction_set().name; });
  module.def("use_instruction_set", &cpu::use_instruction_set);
#ifdef _OPENMP
  module.attr("HAS_OPENMP") = true;
#else
  module.attr("HAS_OPENMP") = false;
#endif
}

}  // namespace pymonitor::bindings
