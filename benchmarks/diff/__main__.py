"""Counts how often `pymonitor diff` names the right step and kind, for benchmarks/README.md."""

import argparse
import logging
import tempfile
from collections import Counter
from pathlib import Path

import torch

from benchmarks.diff import held_out, shaping
from pymonitor.diff import compare

SETS = {"shaping": shaping.PAIRS, "held-out": held_out.PAIRS}


def is_right(pair, difference):
    if pair.step is None:
        return difference.result != "different"
    return (difference.result, difference.step, difference.first) == (
        "different",
        pair.step,
        pair.first,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=list(SETS), default=list(SETS))
    parser.add_argument("--runs", type=Path, help="where to keep the runs. Those there are reused")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("pymonitor").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as temporary:
        for name in arguments.sets:
            right, total = Counter(), Counter()
            for pair in SETS[name]:
                home = (arguments.runs or Path(temporary)) / name / pair.name
                for folder, record in ((home / "a", pair.a), (home / "b", pair.b)):
                    if not folder.exists():
                        folder.parent.mkdir(parents=True, exist_ok=True)
                        record(folder)
                difference = compare(home / "a", home / "b", ("A", "B"))
                kind = "are equivalent" if pair.step is None else "differ"
                total[kind] += 1
                right[kind] += (verdict := is_right(pair, difference))
                print(
                    f"{'right' if verdict else 'WRONG'}  {pair.name}: {difference.sentence}",
                    flush=True,
                )
            for kind, count in total.items():
                print(f"Of {count} {name} pairs that {kind}, {right[kind]} are right.")


if __name__ == "__main__":
    main()
