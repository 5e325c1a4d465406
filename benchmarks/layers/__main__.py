"""Counts how often the right layer is named, and times the looks at the weights."""

import argparse
import logging

from benchmarks.layers import blame, cost, stalls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["blame", "stalls", "cost"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[4, 5, 6], help="(%(default)s)")
    arguments = parser.parse_args()
    logging.getLogger("pymonitor").setLevel(logging.CRITICAL)
    tables = {"blame": blame.rows, "stalls": stalls.rows, "cost": lambda _: cost.rows()}
    for row in tables[arguments.table](arguments.seeds):
        print(row, flush=True)


if __name__ == "__main__":
    main()
