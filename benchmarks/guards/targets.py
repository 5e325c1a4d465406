"""What a guard must achieve. Each list holds the outcomes of one scenario, one a seed."""

import math
import statistics

from benchmarks.guards.harness import Outcome

HEALTHY_MARGIN = 0.05
FAULTY_MARGIN = 0.25  # over clipping at 1 with a skip, which is the line that the guard replaces
SURVIVAL_MARGIN = 0.25


def metrics(outcomes: list[Outcome]) -> list[float]:
    """A run that was lost ranks last."""
    return [run.metric if math.isfinite(run.metric) else math.inf for run in outcomes]


def median(outcomes: list[Outcome]) -> float:
    return statistics.median(metrics(outcomes))


def _is_within(value: float, reference: float, margin: float) -> bool:
    return math.isfinite(value) and value <= reference + margin * abs(reference)


def is_harmed(guarded: list[Outcome], unguarded: list[Outcome]) -> bool:
    return not _is_within(median(guarded), median(unguarded), HEALTHY_MARGIN)


def meets_healthy_target(guarded: list[Outcome], unguarded: list[Outcome]) -> bool:
    return not is_harmed(guarded, unguarded) and not clean_steps_skipped(guarded)


def meets_faulty_target(guarded: list[Outcome], clipped: list[Outcome]) -> bool:
    return _is_within(median(guarded), median(clipped), FAULTY_MARGIN)


def survivors(guarded: list[Outcome], sound: list[Outcome]) -> int:
    """How many seeds end finite, and near the worst seed of a run that went well."""
    reference = max(metrics(sound))
    return sum(
        run.is_finite and _is_within(run.metric, reference, SURVIVAL_MARGIN) for run in guarded
    )


def is_bit_identical(guarded: list[Outcome], unguarded: list[Outcome]) -> bool:
    return [run.digest for run in guarded] == [run.digest for run in unguarded]


def clean_steps_skipped(outcomes: list[Outcome]) -> int:
    return sum(run.clean_steps_skipped for run in outcomes)


def share_touched(outcomes: list[Outcome]) -> float:
    return sum(run.steps_touched for run in outcomes) / sum(run.steps for run in outcomes)
