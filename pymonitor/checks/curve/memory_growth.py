"""Memory grows steadily with the steps."""

from dataclasses import dataclass

from pymonitor.diagnosis import vitals
from pymonitor.diagnosis.evidence import Context, Evidence, Words, brought_up_to_date, words
from pymonitor.diagnosis.registry import Check
from pymonitor.diagnosis.view import RunView

CHECK = Check(
    code="memory_growth",
    reads=("curve",),
    headline="memory keeps growing",
    advice="Look for tensors that are kept from step to step",
    role="symptom",
    precedence=310,
)


@dataclass(frozen=True)
class MemoryLeak(Evidence):
    growth: vitals.MemoryGrowth

    def describe(self, context: Context) -> Words:
        is_on_device, _, steps, total = self.growth
        name = "Device memory" if is_on_device else "The process's memory"
        return words(
            f"{name} has grown by {total / vitals.MEGABYTE:,.0f} MB in {steps:,} steps, and "
            "steadily. Most often a tensor is kept with its graph, such as a metric computed "
            "outside torch.no_grad(): keep its detach() or item() instead.",
            where="device" if is_on_device else "host",
            bytes=int(total),
            bytes_per_step=total / steps,
        )


def detect(run: RunView, earlier: list[MemoryLeak]) -> list[MemoryLeak]:
    growths = filter(None, map(vitals.memory_growth, run.even_curves))
    return brought_up_to_date(earlier, (MemoryLeak(g.first_step, "warning", g) for g in growths))
