"""Checks pymonitor on this machine's card. Each part stands alone, within eight minutes."""

import argparse
import signal
import sys
from pathlib import Path

from tests.builds import ROOT
from tests.gpu import workspace
from tests.gpu.checks import run_checks, table
from tests.gpu.parts import TITLES, checks_of


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="a to d (default: all)")
    parser.add_argument("--rehearse", action="store_true", help="use the emulator and the CPU")
    parser.add_argument("--patience", type=float, default=1, help="multiplies each time limit")
    parser.add_argument("--logs", type=Path, help="default: logs, in the workspace")
    parser.add_argument(
        "--workspace",
        type=Path,
        default=ROOT / "build" / f"gpu-{sys.implementation.cache_tag}",
        help="where to build and install",
    )
    options = parser.parse_args()
    if not set(options.parts) <= set(TITLES):
        parser.error(f"the parts are {', '.join(TITLES)}")
    # So that a running check is ended too.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))

    folder = options.workspace.resolve() / "checkout"
    workspace.copy_checkout(folder)
    logs, env = options.logs or options.workspace / "logs", workspace.environment(folder)
    place = "REHEARSED on the emulator and the CPU, not a card" if options.rehearse else "on a card"
    has_failed = False
    for part in options.parts or TITLES:
        checks = checks_of(part, options.rehearse)
        outcomes = list(run_checks(checks, logs / part, folder, env, options.patience))
        print(table(f"Part {part}, {TITLES[part]}: {place}", outcomes), flush=True)
        has_failed |= any(outcome.status != "ok" for outcome in outcomes)
        if any(o.name in ("card", "build") and o.status != "ok" for o in outcomes):
            break  # every part needs those
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
