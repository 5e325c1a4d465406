#include "bindings/weights.h"

#include "bindings/parts.h"
#include "bindings/tensor_list.h"

namespace pymonitor::bindings {
namespace {

constexpr int64_t kWordsPerTile = Sketch::kTile + kWordsIn<SketchTotals>;

int64_t scratch_words(const TensorList& weights) {
  int64_t tiles = 0;
  for (const TensorSpan& weight : weights.spans()) tiles += sketch_of(weight).tiles();
  return tiles * kWordsPerTile;
}

bool is_aligned(const TensorSpan& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.data) % bytes_in(tensor.scalar) == 0;
}

}  // namespace

SketchArguments::SketchArguments(py::handle check, DLDevice device)
    : schedule(check.attr("schedule").cast<WeightSchedule>()),
      phase(check.attr("is_after_update").cast<bool>() ? Phase::kAfterUpdate
                                                       : Phase::kBeforeUpdate) {
  const py::object weight_list = check.attr("weights"), gradient_list = check.attr("gradients");
  const auto& listed = weight_list.cast<const TensorList&>();
  const auto& gradients = gradient_list.cast<const TensorList&>();
  const auto first_tiles = check.attr("first_tiles").cast<py::list>();
  if (!listed.is_all_on(device) || !gradients.is_all_on(device) ||
      gradients.size() != listed.size()) {
    throw py::value_error("each weight needs a gradient or None, all on that device");
  }
  const Buffer memory(check.attr("scratch"), "scratch", device, 0);
  const int64_t capacity = memory.words() / kWordsPerTile;
  scratch = memory.as<double>();
  tiles = reinterpret_cast<SketchTotals*>(scratch + capacity * Sketch::kTile);
  stats = Buffer(check.attr("stats"), "stats", device, listed.size() * kWordsIn<WeightStats>)
              .as<WeightStats>();

  for (int64_t index = 0; index < listed.size(); ++index) {
    TensorSpan weight = listed.spans()[index];
    const TensorSpan& gradient = gradients.spans()[index];
    if (weight.layout) throw py::value_error("the weights must be dense");
    if (device.device_type != kDLCPU && !is_aligned(weight)) {
      weight = {nullptr, 0, nullptr, weight.scalar, false, true};
    }
    const int64_t first_tile = first_tiles[index].cast<uint32_t>();
    if (first_tile + sketch_of(weight).tiles() > capacity) {
      throw py::value_error("the weights do not fit their scratch memory");
    }
    const bool is_alike = !gradient.layout && gradient.scalar == weight.scalar &&
                          gradient.bytes() == weight.bytes() && is_aligned(gradient);
    weights.push_back({weight, is_alike ? gradient.data : nullptr, first_tile});
  }
}

void bind_weights(py::module_& module) {
  module.attr("WEIGHT_STATS_WORDS") = kWordsIn<WeightStats>;
  module.def("is_sampled", &WeightSchedule::is_sampled);
  module.def("scratch_words", &scratch_words);
  module.def("first_tiles", [](const TensorList& weights) {
    py::list firsts;
    int64_t tiles = 0;
    for (const TensorSpan& weight : weights.spans()) {
      firsts.append(tiles);
      tiles += sketch_of(weight).tiles();
    }
    return firsts;
  });
  py::class_<WeightSchedule>(module, "WeightSchedule")
      .def(py::init([](bool has_replicas, bool has_16_bit_weights) {
        return WeightSchedule{has_replicas, has_16_bit_weights};
      }))
      .def_readonly_static("OFTEN", &WeightSchedule::kOften)
      .def("is_due", [](WeightSchedule schedule, int64_t step) { return schedule.at(step).any(); });
}

}  // namespace pymonitor::bindings
