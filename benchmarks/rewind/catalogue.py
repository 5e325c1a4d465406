"""The dying and the healthy runs, by set. See Note [Held-out cases]."""

from benchmarks.guards.case import IS_HELD_OUT, cases_in, modules_in
from benchmarks.guards.catalogue import SETS
from benchmarks.guards.harness import Scenario
from benchmarks.rewind import dying, healthy
from benchmarks.rewind.mishaps import Dying

DYING: dict[str, dict[str, Dying]] = {
    members: {
        name: run
        for module in modules_in(dying)
        for name, run in module.DYING.items()
        if run.is_held_out == is_held_out
    }
    for members, is_held_out in IS_HELD_OUT.items()
}

HEALTHY: dict[str, list[Scenario]] = {
    members: [case.scenario for case in cases_in(healthy, is_held_out=is_held_out)]
    for members, is_held_out in IS_HELD_OUT.items()
}
# The rule's runs count as shaping runs here, since their tag is about the rule alone.
HEALTHY["shaping"] += [scenario for members in SETS.values() for scenario in members.healthy]
