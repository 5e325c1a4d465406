// The structs of core/, as Python reads them.
#include "bindings/parts.h"
#include "bindings/step.h"
#include "core/tensor_span.h"

namespace pymonitor::bindings {
namespace {

template <typename State>
State& state_in(py::handle tensor) {
  return *Buffer(tensor, "state", kHost, kWordsIn<State>).as<State>();
}

// The name, position and type of each word that a checkpoint keeps.
py::list saved_fields() {
  py::list fields;
  const GuardState state{};
#define SAVED_AS(key, name)                                                    \
  fields.append(py::make_tuple(key, offsetof(GuardState, name) / sizeof(Word), \
                               std::is_floating_point_v<decltype(state.name)>))
#define FIELD(name) SAVED_AS(#name, name)
  FIELD(applied);
  FIELD(clipped);
  FIELD(skipped);
  FIELD(halted);
  FIELD(streak.length);
  FIELD(streak.first_step);
  FIELD(streak.reason);
  FIELD(streak.nonfinite_tensors);
  FIELD(streak.tensor);
  FIELD(streak.nonfinite_elements);
  FIELD(streak.layer);
  FIELD(losses.count);
  FIELD(losses.mean);
  FIELD(losses.squared_deviations);
  FIELD(losses.min);
  FIELD(losses.max);
  FIELD(losses.ema);
  FIELD(baseline.steps);
  FIELD(baseline.log_norm.count);
  FIELD(baseline.log_norm.mean);
  FIELD(baseline.log_norm.deviation);
  FIELD(baseline.loss.count);
  FIELD(baseline.loss.mean);
  FIELD(baseline.loss.deviation);
  FIELD(baseline.highest_loss);
  FIELD(baseline.weight_norm);
  FIELD(baseline.spikes);
  FIELD(baseline.high_norms);
  FIELD(baseline.statistic_jumps);
  FIELD(baseline.low_losses);
  SAVED_AS("baseline.norm_record", baseline.peak.norm);
  SAVED_AS("baseline.loss_record", baseline.peak.loss);
  FIELD(baseline.widening);
  FIELD(baseline.lowest_loss);
  FIELD(baseline.is_trivial);
  FIELD(baseline.has_halved);
  FIELD(baseline.gradients);
  FIELD(baseline.outliers.was_odd);
  FIELD(baseline.outliers.lone.norm);
  FIELD(baseline.outliers.lone.loss);
  FIELD(baseline.outliers.burst);
  FIELD(baseline.outliers.credit);
  FIELD(baseline.outliers.vast_loss);
  FIELD(baseline.outliers.similar_losses);
  FIELD(baseline.capped_steps);
  FIELD(baseline.first_weight_norm);
  FIELD(baseline.peak_rate);
  FIELD(baseline.is_uncapped);
#undef FIELD
#undef SAVED_AS
  if (fields.size() != offsetof(GuardState, latest) / sizeof(Word)) {
    throw std::logic_error("a field of GuardState is missing from saved_fields()");
  }
  return fields;
}

}  // namespace

void bind_state(py::module_& module) {
  module.attr("ABSENT") = kAbsent;
  module.attr("VAST_BUFFER_GROWTH") = kVastBufferGrowth;
  module.attr("GUARD_STATE_WORDS") = kWordsIn<GuardState>;
  module.attr("LOSS_STATS_WORDS") = kWordsIn<LossStats>;
  module.attr("RECORD_WORDS") = kWordsIn<Record>;
  module.attr("SAVED_FIELDS") = saved_fields();
  module.attr("RANK_MASKS") = Message::kMasks;
  module.attr("RANKS_PER_WORD") = Message::kRanksPerWord;
  module.def("weights_are_due", &weights_are_due);
  module.def("mask_words", &Message::mask_words);
  module.def("message_words", &Message::words);

  py::class_<Policy>(module, "Policy")
      .def(py::init([](double max_norm, bool has_everyday_ceiling, int on_spike,
                       bool raise_on_nonfinite, int64_t max_skips, bool enforces) {
        return Policy{max_norm,
                      has_everyday_ceiling,
                      static_cast<OnSpike>(on_spike),
                      raise_on_nonfinite,
                      max_skips,
                      !enforces};
      }));

  py::class_<LossStats>(module, "LossStats")
      .def(py::init([](py::handle tensor) { return state_in<LossStats>(tensor); }))
      .def_readonly("count", &LossStats::count)
      .def_readonly("mean", &LossStats::mean)
      .def_readonly("squared_deviations", &LossStats::squared_deviations)
      .def_readonly("min", &LossStats::min)
      .def_readonly("max", &LossStats::max)
      .def_readonly("ema", &LossStats::ema);

  py::class_<Streak>(module, "Streak")
      .def_readonly("length", &Streak::length)
      .def_readonly("first_step", &Streak::first_step)
      .def_property_readonly("reason",
                             [](const Streak& streak) { return static_cast<Word>(streak.reason); })
      .def_readonly("nonfinite_tensors", &Streak::nonfinite_tensors)
      .def_readonly("tensor", &Streak::tensor)
      .def_readonly("nonfinite_elements", &Streak::nonfinite_elements)
      .def_readonly("layer", &Streak::layer);

  py::class_<GuardState>(module, "GuardState")
      .def(py::init([](py::handle tensor) { return state_in<GuardState>(tensor); }))
      .def_property_readonly("steps", &GuardState::steps)
      .def_readonly("applied", &GuardState::applied)
      .def_readonly("clipped", &GuardState::clipped)
      .def_readonly("skipped", &GuardState::skipped)
      .def_readonly("halted", &GuardState::halted)
      .def_readonly("streak", &GuardState::streak)
      .def_readonly("losses", &GuardState::losses)
      .def_property_readonly("verdict", &verdict_in)
      .def_property_readonly("latest_context_id",
                             [](const GuardState& state) { return state.latest.context; })
      .def_property_readonly("latest", [](const GuardState& state) {
        return py::bytes(reinterpret_cast<const char*>(&state.latest), sizeof(Record));
      });

  module.def("add_loss",
             [](py::handle state, double loss) { add_loss(state_in<LossStats>(state), loss); });
  module.def("clear_halt", [](py::handle state) { clear_halt(state_in<GuardState>(state)); });
}

}  // namespace pymonitor::bindings
