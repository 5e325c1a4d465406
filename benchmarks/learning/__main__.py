"""Counts how often `not_learning` names the right cause, for benchmarks/README.md."""

import argparse
import itertools
import logging
from collections import Counter
from pathlib import Path

import torch

from benchmarks.learning import programs


def outcome_of(findings, cause):
    """For a healthy program, `cause` is `None`."""
    warned = [finding for finding in findings if finding.severity != "info"]
    said = next((f.evidence["cause"] for f in warned if f.code == "not_learning"), None)
    if cause is None:
        return "false alarm" if said else "quiet"
    if said is None:
        return "another finding" if warned else "missed"
    return "right" if said == cause else "unknown" if said == "unknown" else "wrong"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=list(programs.MODELS), default=["held out"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--runs", type=Path, help="where to keep the runs' folders")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("pymonitor").setLevel(logging.CRITICAL)

    def folder(*parts):
        return arguments.runs and arguments.runs / "-".join(map(str, parts))

    for name in arguments.sets:
        print(f"The {name} models")
        for cause in (*programs.CAUSES, None):
            counts = Counter()
            for make, optimizer, seed in itertools.product(
                programs.MODELS[name], programs.OPTIMIZERS, arguments.seeds
            ):
                log_dir = folder(make.__name__, optimizer, cause, seed)
                counts[
                    outcome_of(programs.train(make, optimizer, cause, seed, log_dir), cause)
                ] += 1
            print(f"  {cause or 'healthy'}: {dict(counts.most_common())}", flush=True)
    for program in programs.FLAT_AND_HEALTHY:
        runs = (program(seed, folder(program.__name__, seed)) for seed in arguments.seeds)
        print(f"{program.__name__}: {dict(Counter(outcome_of(run, None) for run in runs))}")


if __name__ == "__main__":
    main()
