// The rewinder, as pymonitor/rewind/guard.py drives it.
#include "core/rewind.h"

#include "bindings/parts.h"
#include "core/guard.h"

namespace pymonitor::bindings {
namespace {

ObservedStep latest_step(const GuardState& state, double rate, int64_t losses_seen) {
  const Record& record = state.latest;
  const Reason reason = record.reason;
  const bool is_sound =
      is_finite(record.loss) && is_finite(record.grad_norm) && reason != Reason::kRunningStats;
  const bool is_nonfinite =
      record.action == Action::kSkip && reason != Reason::kOverflow && !is_sound;
  const bool has_earlier = state.baseline.loss.count > losses_seen + rule::kWarmUpSteps;
  return {record.step,
          record.loss,
          record.has_loss != 0,
          record.grad_norm,
          rate,
          is_nonfinite,
          reason == Reason::kOverflow,
          has_earlier ? state.baseline.highest_loss : -HUGE_VAL};
}

// The checkpoint's key for each word of a RewindState, in order, and whether it is a double.
py::list state_fields() {
  py::list fields;
  const RewindState state{};
  const auto add = [&](const std::string& name, const auto& word) {
    const auto offset =
        reinterpret_cast<const char*>(&word) - reinterpret_cast<const char*>(&state);
    if (static_cast<size_t>(offset) != fields.size() * sizeof(Word)) {
      throw std::logic_error("a field before " + name + " is missing from state_fields()");
    }
    fields.append(py::make_tuple(name, std::is_floating_point_v<std::decay_t<decltype(word)>>));
  };
#define FIELD(name) add(#name, state.name)
  FIELD(rewinds), FIELD(tries), FIELD(resumed_at);
  FIELD(limit.cut), FIELD(limit.ceiling), FIELD(limit.jump), FIELD(limit.scheduled);
#undef FIELD
// Released checkpoints call the loss's history "course".
#define FIELD(name) add("course." #name, state.history.name)
#define AVERAGES(name) FIELD(name.level), FIELD(name.noise), FIELD(name.norm), FIELD(name.rate)
  FIELD(losses), FIELD(recent.count);
  for (int64_t index = 0; index < RecentLosses::kLength; ++index) {
    add("course.recent." + std::to_string(index), state.history.recent.values[index]);
  }
  FIELD(first_loss), FIELD(untrained), FIELD(first_level);
  FIELD(record), FIELD(rare_peak), FIELD(rare_share), FIELD(has_negative_loss), FIELD(proven_rate);
  AVERAGES(usual), AVERAGES(best);
  FIELD(rise.losses), FIELD(rise.began), AVERAGES(rise.before);
  FIELD(rise.first), FIELD(rise.peak), FIELD(rise.onset), FIELD(rise.earlier);
  FIELD(rise.follows_edit), FIELD(since_blow_up), FIELD(was_rewound);
#undef AVERAGES
#undef FIELD
  if (fields.size() != kWordsIn<RewindState>) throw std::logic_error("state_fields() is short");
  return fields;
}

py::tuple as_tuple(const Command& command) {
  return py::make_tuple(static_cast<Word>(command.kind), command.slot, command.newer);
}

}  // namespace

void bind_rewind(py::module_& module) {
  module.attr("REWIND_FIELDS") = state_fields();
  module.attr("SNAPSHOT_SLOTS") = Snapshots::kSlots;
  module.attr("MAX_REWINDS") = Rewinder::kMaxTries;

  py::class_<Rewinder>(module, "Rewinder")
      .def(py::init<bool>())
      .def("begin", &Rewinder::begin)
      .def("rate_factor", &Rewinder::rate_factor)
      .def("advance",
           [](Rewinder& rewinder, py::handle tensor, double rate, py::object slope,
              int64_t next_step) {
             const Buffer state(tensor, "state", kHost, kWordsIn<GuardState>);
             const int64_t losses = rewinder.state.history.losses;
             const ObservedStep now = latest_step(*state.as<GuardState>(), rate, losses);
             const double value = slope.is_none() ? 0 : slope.cast<double>();
             return as_tuple(rewinder.advance(now, slope.is_none() ? nullptr : &value, next_step));
           })
      .def("inspect_at_halt",
           [](Rewinder& rewinder, int64_t first_skip, int64_t next_step) {
             return as_tuple(rewinder.inspect_at_halt(first_skip, next_step));
           })
      .def("after_inspection",
           [](Rewinder& rewinder, py::handle found) {
             const auto flag = [&](const char* name) { return found.attr(name).cast<bool>(); };
             return as_tuple(rewinder.after_inspection(
                 {flag("has_bad_weights"), flag("has_bad_snapshot"), flag("has_dead_units"),
                  flag("was_edited"), flag("has_rival"), flag("has_grown_weights"),
                  flag("has_doubled_matrices"), flag("has_wiped_layer"), flag("has_wiped_head")}));
           })
      .def_property_readonly("checked_slot", &Rewinder::checked_slot)
      .def_property_readonly("may_be_wiped", &Rewinder::may_be_wiped)
      .def_property_readonly("rewinds", [](const Rewinder& r) { return r.state.rewinds; })
      .def_property_readonly("held_to", [](const Rewinder& r) { return r.state.limit.factor(); })
      .def_property_readonly("episode",
                             [](const Rewinder& rewinder) {
                               const DivergenceEvent& e = rewinder.event;
                               return py::make_tuple(static_cast<Word>(e.alarm.cause), e.began,
                                                     e.from_step, e.to_step, e.usual_loss, e.loss);
                             })
      .def_property(
          "history",
          [](const Rewinder& rewinder) {
            return py::bytes(reinterpret_cast<const char*>(&rewinder.state), sizeof(RewindState));
          },
          [](Rewinder& rewinder, std::string_view words) {
            if (words.size() != sizeof(RewindState)) throw py::value_error("not a history");
            memcpy(&rewinder.state, words.data(), words.size());
          });
}

}  // namespace pymonitor::bindings
