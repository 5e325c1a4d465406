"""Reports skips and spikes through `logging`: the first of each kind, and a count at the end."""

import logging
from collections import Counter
from collections.abc import Sequence

from pymonitor.messages import say
from pymonitor.records import StepRecord, describe_nonfinite, describe_ranks, is_notable
from pymonitor.telemetry.output import Output

_VERBS = {"skip": "skipped", "clip": "clipped", "apply": "applied"}


class Alerts(Output):
    name = "the log"

    def __init__(self, label: str | None) -> None:
        self._speaker = "pymonitor" if label is None else f"pymonitor ({label})"
        self._counts: Counter[tuple[str, str | None]] = Counter()
        self._untold: dict[tuple[str, str | None], StepRecord] = {}  # the latest of each kind

    def write(self, records: Sequence[StepRecord]) -> None:
        for record in filter(is_notable, records):
            self._counts[kind := (record.action, record.reason)] += 1
            if self._counts[kind] == 1:
                self._say(record, f"step {record.step} ({record.reason}): {_cause(record)}.")
            else:
                self._untold[kind] = record

    def close(self) -> None:
        untold, self._untold = self._untold, {}
        for kind, record in untold.items():
            count = f"{self._counts[kind]} steps in all ({record.reason})"
            self._say(record, f"{count}. The last was step {record.step}: {_cause(record)}.")

    def _say(self, record: StepRecord, text: str) -> None:
        # A loss scaler finds its scale by overflowing, so that is no cause for alarm.
        is_undone = record.action == "skip" or record.reason == "running_stats"
        is_alarming = is_undone and record.reason != "overflow"
        level = logging.WARNING if is_alarming else logging.INFO
        say(f"{self._speaker} {_VERBS[record.action]} {text}", level)


def _cause(record: StepRecord) -> str:
    if record.reason == "halted":
        return "an earlier step ended the run"
    facts = []
    if record.reason in ("nonfinite_loss", "loss_spike"):
        facts.append(f"the loss is {record.loss:.4g}")
    if record.reason == "running_stats" and record.action != "skip":
        outcome = "were restored, or will be if the next batches are ordinary"
        facts.append(f"the running statistics of {record.layer} jumped, and {outcome}")
    elif record.layer is not None:
        facts.append(f"corrupt running statistics in the layer {record.layer}")
    if record.nonfinite:
        name, elements = next(iter(record.nonfinite.items()))
        facts.append(describe_nonfinite(name, elements, len(record.nonfinite)))
    elif record.grad_norms:
        largest = max(record.grad_norms, key=record.grad_norms.__getitem__)
        facts.append(f"a gradient norm of {record.grad_norm:.4g}, largest in {largest}")
    where = f", on {describe_ranks(record.ranks)}" if record.ranks else ""
    return ", with ".join(facts) + where
