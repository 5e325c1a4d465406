"""`pymonitor run`."""

import argparse
import os
import time
from pathlib import Path

from pymonitor.run.options import Options
from pymonitor.run.program import run_program
from pymonitor.run.session import Session


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--guard] [--trace] [--log-dir DIR] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument(
        "--guard", action="store_true", help="skip or clip bad updates, by the default policy"
    )
    parser.add_argument(
        "--trace", action="store_true", help="name the line that makes a NaN, which is slower"
    )
    parser.add_argument(
        "--log-dir",
        type=_usable_folder,
        metavar="DIR",
        help="default: a new folder in pymonitor-runs",
    )
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="run a module, as python -m does"
    )
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, help="the script or module, then its own arguments"
    )
    parser.set_defaults(refuse=parser.error)


def run(options: argparse.Namespace) -> int:
    words = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not words:
        options.refuse("name a script, or a module after -m")
    target, *arguments = words
    if not (options.is_module or os.access(target, os.R_OK) or Path(target).parent.is_file()):
        is_command = Path(target).name.startswith(("python", "torchrun", "accelerate"))
        hint = ". Name the script itself, as in `pymonitor run train.py`" if is_command else ""
        options.refuse(f"cannot open the script {target}{hint}")
    name = target if options.is_module else Path(target).absolute().stem
    # A sweep starts several in the same second.
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    folder = options.log_dir or Path("pymonitor-runs", f"{name}-{stamp}")
    session = Session(Options(folder.absolute(), options.guard, options.trace, not options.log_dir))
    session.begin()
    run_program(target, arguments, options.is_module, session)
    return 0


def _usable_folder(text: str) -> Path:
    """Now, and not after an hour of loading data. It is made only when there is a step."""
    if not text or "://" in text:
        raise argparse.ArgumentTypeError(f"must be a local folder, not {text!r}")
    folder = Path(text).expanduser().absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))  # noqa: PTH110
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise argparse.ArgumentTypeError(f"{nearest} is not a folder that can be written to")
    return folder
