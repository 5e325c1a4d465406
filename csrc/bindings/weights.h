#pragma once

#include <vector>

#include "bindings/dlpack_view.h"
#include "core/sketch.h"

namespace pymonitor::bindings {

// Checks a `WeightCheck` of pymonitor/backends/weight_check.py, which must outlive this.
struct SketchArguments {
  SketchArguments(py::handle check, DLDevice device);

  std::vector<SketchedWeight> weights;
  WeightSchedule schedule;
  Phase phase;
  double* scratch;
  SketchTotals* tiles;
  WeightStats* stats;
};

}  // namespace pymonitor::bindings
