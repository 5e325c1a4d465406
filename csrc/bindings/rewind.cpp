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
  add("course.record", state.history.fading_peak);
  FIELD(rare_peak), FIELD(rare_share), FIELD(has_negative_loss), FIELD(proven_rate);
  AVERAGES(usual), AVERAGES(best);
  FIELD(rise.losses), FIELD(rise.began), AVERAGES(rise.before);
  FIELD(rise.first), FIELD(rise.peak), FIELD(rise.onset), FIELD(rise.earlier);
  FIELD(rise.follows_edit);
  add("course.since_blow_up", state.unused[0]), add("course.was_rewound", state.unused[1]);
#undef AVERAGES
#undef FIELD
  if (fields.size() != kWordsIn<RewindState>) throw std::logic_error("state_fields() is short");
  return fields;
}

// None spares Python an object on nearly every step.
py::object to_python(const Command& command) {
  return command.kind == CommandKind::kNothing ? py::none() : py::cast(command);
}

void bind_commands(py::module_& module) {
  // These names are a finding's evidence, so they are public.
  py::enum_<Cause>(module, "Cause")
      .value("none", Cause::kNone)
      .value("explosion", Cause::kExplosion)
      .value("rise", Cause::kRise)
      .value("creep", Cause::kCreep)
      .value("dead_units", Cause::kDeadUnits)
      .value("bad_weights", Cause::kBadWeights)
      .value("skips", Cause::kSkips)
      .value("bad_shard", Cause::kBadShard)
      .value("detour", Cause::kLearnedBadShard)
      .value("wiped_weights", Cause::kWipedWeights)
      .value("large_updates", Cause::kLargeUpdates);
  py::enum_<CommandKind>(module, "CommandKind")
      .value("SNAPSHOT", CommandKind::kSnapshot)
      .value("INSPECT", CommandKind::kInspect)
      .value("RAISE", CommandKind::kRaise)
      .value("KEEP_WEIGHTS", CommandKind::kKeepWeights)
      .value("LIFT_LIMIT", CommandKind::kLiftLimit)
      .value("REWIND", CommandKind::kRewind)
      .value("GIVE_UP", CommandKind::kGiveUp);
  py::class_<Command>(module, "Command")
      .def_readonly("kind", &Command::kind)
      .def_readonly("slot", &Command::slot)
      .def_readonly("newer", &Command::newer);
}

py::dict latest_event(const Rewinder& rewinder) {
  using namespace py::literals;
  const DivergenceEvent& event = rewinder.event;
  return py::dict("cause"_a = event.alarm.cause, "began"_a = event.began,
                  "from_step"_a = event.from_step, "to_step"_a = event.to_step,
                  "usual_loss"_a = event.usual_loss, "loss"_a = event.loss);
}

}  // namespace

void bind_rewind(py::module_& module) {
  module.attr("REWIND_FIELDS") = state_fields();
  module.attr("SNAPSHOT_SLOTS") = Snapshots::kSlots;
  module.attr("MAX_REWINDS") = Rewinder::kMaxTries;
  bind_commands(module);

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
             return to_python(rewinder.advance(now, slope.is_none() ? nullptr : &value, next_step));
           })
      .def("inspect_at_halt",
           [](Rewinder& rewinder, int64_t first_skip, int64_t next_step) {
             return to_python(rewinder.inspect_at_halt(first_skip, next_step));
           })
      .def("after_inspection",
           [](Rewinder& rewinder, py::handle found) {
             const auto flag = [&](const char* name) { return found.attr(name).cast<bool>(); };
             return to_python(rewinder.after_inspection(
                 {flag("has_bad_weights"), flag("has_bad_snapshot"), flag("has_dead_units"),
                  flag("was_edited"), flag("has_alternating_optimizer"), flag("has_grown_weights"),
                  flag("has_doubled_matrices"), flag("has_wiped_layer"), flag("has_wiped_head")}));
           })
      .def_property_readonly("checked_slot", &Rewinder::checked_slot)
      .def_property_readonly("may_be_wiped", &Rewinder::may_be_wiped)
      .def_property_readonly("rewinds", [](const Rewinder& r) { return r.state.rewinds; })
      .def_property_readonly("held_to", [](const Rewinder& r) { return r.state.limit.factor(); })
      .def_property_readonly("event", &latest_event)
      .def_property(
          "state",
          [](const Rewinder& rewinder) {
            return py::bytes(reinterpret_cast<const char*>(&rewinder.state), sizeof(RewindState));
          },
          [](Rewinder& rewinder, std::string_view words) {
            if (words.size() != sizeof(RewindState))
              throw py::value_error("not a rewinder's state");
            memcpy(&rewinder.state, words.data(), words.size());
          });
}

}  // namespace pymonitor::bindings
