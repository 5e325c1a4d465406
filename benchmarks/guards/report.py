"""The tables and totals of the comparison."""

from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.guards import markdown, targets
from benchmarks.guards.catalogue import ScenarioSet
from benchmarks.guards.harness import Outcome, Scenario
from benchmarks.guards.peers import PEERS
from benchmarks.guards.results import Results


def applies_to_healthy(guard: str) -> bool:
    """With finite gradients in float32, GradScaler is the unguarded run."""
    return guard != "GradScaler"


@dataclass(frozen=True)
class Report:
    """Shows every guard that has results. One of them, `judged`, gets the verdicts."""

    results: Results
    members: ScenarioSet
    guards: list[str]
    judged: str
    describes: bool  # whether a row is headed by its description, or by its name

    def tables(self) -> Iterator[str]:
        ending = [self.judged, "Touched", "Clean skips", "Target"]
        if healthy := self.members.healthy:
            others = [guard for guard in self._others(healthy) if applies_to_healthy(guard)]
            rows = [self._healthy_row(scenario, others) for scenario in healthy]
            yield markdown.table(["Healthy", *others, *ending], rows)
        if faulty := tuple(self.members.faulty):
            others = self._others(faulty)
            rows = [self._faulty_row(scenario, others) for scenario in faulty]
            yield markdown.table(["Faulty", "Clean twin", *others, *ending, "Survived"], rows)

    def totals(self) -> Iterator[str]:
        harmed, survived = [], []
        for guard in self.guards:
            pairs, faults = self._healthy_pairs(guard), self._faults(guard)
            if pairs and guard != "none":
                harmed.append(f"{guard} {_count([targets.is_harmed(*pair) for pair in pairs])}")
            if faults:
                survived.append(f"{guard} {_count([self._survives(s, guard) for s in faults])}")
            if guard in PEERS:
                continue
            if pairs:
                met = _count([targets.meets_healthy_target(*pair) for pair in pairs])
                same = _count([targets.is_bit_identical(*pair) for pair in pairs])
                yield f"{guard}: healthy set-ups met {met}, bit-identical on every seed {same}."
            verdicts = [self._faulty_verdict(scenario, guard) for scenario in self.members.faulty]
            if known := [verdict for verdict in verdicts if verdict is not None]:
                yield f"{guard}: faulty runs met {_count(known)}."
        if harmed:
            yield f"Healthy set-ups harmed: {', '.join(harmed)}."
        if survived:
            yield f"Faulty runs survived on every seed: {', '.join(survived)}."

    def _of(self, scenario: Scenario | None, guard: str) -> list[Outcome]:
        return self.results.of(scenario.__name__, guard) if scenario else []

    def _twin(self, scenario: Scenario) -> list[Outcome]:
        return self._of(self.members.faulty[scenario], "none")

    def _reference(self, scenario: Scenario) -> list[Outcome]:
        """What a run must come near to count as survived: its twin, or else the best peer."""
        if self.members.faulty[scenario]:
            return self._twin(scenario)
        peers = [self._of(scenario, peer) for peer in PEERS]
        return min(peers, key=targets.median) if all(peers) else []

    def _others(self, scenarios: tuple[Scenario, ...]) -> list[str]:
        shown = [guard for guard in self.guards if any(self._of(s, guard) for s in scenarios)]
        return [guard for guard in shown if guard != self.judged]

    def _healthy_pairs(self, guard: str) -> list[tuple[list[Outcome], list[Outcome]]]:
        pairs = [(self._of(s, guard), self._of(s, "none")) for s in self.members.healthy]
        return [pair for pair in pairs if all(pair)]

    def _faults(self, guard: str) -> list[Scenario]:
        return [s for s in self.members.faulty if self._of(s, guard) and self._reference(s)]

    def _survives(self, scenario: Scenario, guard: str) -> bool:
        outcomes = self._of(scenario, guard)
        return targets.survivors(outcomes, self._reference(scenario)) == len(outcomes)

    def _faulty_verdict(self, scenario: Scenario, guard: str) -> bool | None:
        ours, clipped = self._of(scenario, guard), self._of(scenario, "clip+skip")
        return targets.meets_faulty_target(ours, clipped) if ours and clipped else None

    def _title(self, scenario: Scenario) -> str:
        return scenario.__doc__ if self.describes else scenario.__name__

    def _healthy_row(self, scenario: Scenario, others: list[str]) -> list[str]:
        ours, unguarded = self._of(scenario, self.judged), self._of(scenario, "none")
        row = [self._title(scenario)]
        for guard in [*others, self.judged]:
            outcomes = self._of(scenario, guard)
            has_spread = guard in ("none", self.judged)
            cell = (markdown.median_and_spread if has_spread else markdown.median)(outcomes)
            is_harmed = outcomes and unguarded and targets.is_harmed(outcomes, unguarded)
            row.append(f"**{cell}**" if is_harmed else cell)
        if ours:
            row += markdown.interventions(ours)
            row.append(_word(targets.meets_healthy_target(ours, unguarded) if unguarded else None))
        return row

    def _faulty_row(self, scenario: Scenario, others: list[str]) -> list[str]:
        ours, twin = self._of(scenario, self.judged), self._twin(scenario)
        row = [self._title(scenario), markdown.median(twin)]
        for guard in [*others, self.judged]:
            has_spread = guard in ("clip+skip", self.judged)
            show = markdown.median_and_spread if has_spread else markdown.median
            row.append(show(self._of(scenario, guard)))
        if ours:
            row += markdown.interventions(ours)
            row.append(_word(self._faulty_verdict(scenario, self.judged)))
            if reference := self._reference(scenario):
                row.append(f"{targets.survivors(ours, reference)} of {len(ours)}")
        return row


def _count(verdicts: list[bool]) -> str:
    return f"{sum(verdicts)} of {len(verdicts)}"


def _word(verdict: bool | None) -> str:
    return {True: "met", False: "**missed**", None: markdown.MISSING}[verdict]
