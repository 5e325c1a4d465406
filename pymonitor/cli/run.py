"""`pymonitor run`."""

import argparse
import os
import shlex
import shutil
from pathlib import Path
from typing import get_args

from pymonitor.policy import OnDivergence, OnSpike, Policy, as_flag
from pymonitor.records import CODES
from pymonitor.run.options import POLICY_FIELDS, Options, new_folder, usable_folder
from pymonitor.run.program import run_program
from pymonitor.run.session import Session


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument("--guard", action="store_true", help="skip or clip bad updates")
    parser.add_argument(
        "--max-norm",
        type=_ceiling,
        metavar="N|auto",
        help="with --guard: a ceiling on the gradient norm, fixed or following the run",
    )
    parser.add_argument(
        "--on-spike", choices=get_args(OnSpike), help="with --guard (default: clip)"
    )
    parser.add_argument(
        "--on-divergence", choices=get_args(OnDivergence), help="with --guard (default: log)"
    )
    parser.add_argument(
        "--mute",
        action="append",
        default=[],
        choices=CODES,
        metavar="CODE",
        help="leave out a finding; it can be repeated",
    )
    parser.add_argument(
        "--notify",
        type=_command,
        default=(),
        metavar="COMMAND",
        help="run it for each warning, each error and the ending, with JSON on its standard input",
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
    given = {name: value for name in POLICY_FIELDS if (value := getattr(options, name))}
    if given and not options.guard:
        options.refuse(f"{as_flag(next(iter(given)))} changes the training, so it needs --guard")
    name = target if options.is_module else Path(target).absolute().stem
    session = Session(
        Options(
            options.log_dir or new_folder(name),
            options.guard,
            options.trace,
            is_named_by_clock=not options.log_dir,
            policy=Policy(**given),
            mute=tuple(options.mute),
            notify=options.notify,
        )
    )
    session.begin()
    run_program(target, arguments, options.is_module, session)
    return 0


def _ceiling(text: str) -> float | str:
    if text.lower() == "auto":
        return "auto"
    try:
        Policy(max_norm=(number := float(text)))
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"must be a positive number or auto, not {text!r}"
        ) from None
    return number


def _command(text: str) -> tuple[str, ...]:
    """Now, since a notification that cannot be sent would be missed only in the morning."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"cannot be split into words: {error}") from None
    if not (words and (program := shutil.which(os.path.expanduser(words[0])))):  # noqa: PTH111
        raise argparse.ArgumentTypeError(f"names no program that can be run: {text!r}")
    return str(Path(program).absolute()), *words[1:]


def _usable_folder(text: str) -> Path:
    try:
        return usable_folder(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
