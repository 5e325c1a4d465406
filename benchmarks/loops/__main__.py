"""Prints the counts of docs/loop.md. Name a batch, such as "third", to run only that."""

import logging
import sys
from collections import Counter
from collections.abc import Iterator

from benchmarks.loops import cost
from benchmarks.loops.harness import CODES, FIRST, FOURTH, SECOND, THIRD, Program


def count(batch: list[Program]) -> Iterator[str]:
    caught, alarms = Counter[str | None](), Counter[str]()
    for program in batch:
        findings = program.warnings()
        if program.code is None:
            alarms.update({finding.code for finding in findings})
            yield from (f"False alarm in {program.name}: {finding}" for finding in findings)
        elif program.is_caught_by(findings):
            caught[program.code] += 1
        else:
            yield f"Missed: {program.name}, with {list(map(str, findings))}"
    totals = Counter(program.code for program in batch)
    yield f"\n| Finding | Caught | False alarms in {totals[None]} correct programs |\n|---|---|---|"
    for code in CODES:
        yield f"| `{code}` | {caught[code]} of {totals[code]} | {alarms[code]} |"


PARTS = {
    "all": lambda: count(FIRST + SECOND + THIRD + FOURTH),
    "first": lambda: count(FIRST),
    "second": lambda: count(SECOND),
    "third": lambda: count(THIRD),
    "fourth": lambda: count(FOURTH),
    "cost": cost.measure,
}

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for part in sys.argv[1:] or ("all", "cost"):
        for line in PARTS[part]():
            print(line, flush=True)
