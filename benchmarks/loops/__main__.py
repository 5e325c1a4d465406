"""Counts the mistakes that the checks of the loop catch, and their false alarms.

Name "all" or "cost" to run only that part, a code such as "eval_mode" for that check's programs, or
"round-0" to "round-3" for the programs that were written for one round of testing.
"""

import functools
import logging
import sys
from collections import Counter
from collections.abc import Iterator

from benchmarks.loops import cost
from benchmarks.loops.harness import CODES, PROGRAMS, Program


def count(programs: list[Program]) -> Iterator[str]:
    caught, alarms = Counter[str | None](), Counter[str]()
    for program in programs:
        findings = program.warnings()
        if program.code is None:
            alarms.update({finding.code for finding in findings})
            yield from (f"False alarm in {program.name}: {finding}" for finding in findings)
        elif program.is_caught_by(findings):
            caught[program.code] += 1
        else:
            yield f"Missed: {program.name}, with {list(map(str, findings))}"
    totals = Counter(program.code for program in programs)
    yield f"\n| Finding | Caught | False alarms in {totals[None]} correct programs |\n|---|---|---|"
    for code in CODES:
        yield f"| `{code}` | {caught[code]} of {totals[code]} | {alarms[code]} |"


SELECTIONS = {
    "all": PROGRAMS,
    **{code: [program for program in PROGRAMS if program.file == code] for code in CODES},
    **{
        f"round-{n}": [program for program in PROGRAMS if program.held_out_in == n]
        for n in range(4)
    },
}
PARTS = {name: functools.partial(count, programs) for name, programs in SELECTIONS.items()}
PARTS["cost"] = cost.measure

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for part in sys.argv[1:] or ("all", "cost"):
        for line in PARTS[part]():
            print(line, flush=True)
