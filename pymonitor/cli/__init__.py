"""The `pymonitor` command."""

import argparse
from collections.abc import Sequence

from pymonitor.cli import bench, demo, info, report


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="pymonitor", description="Skips or clips bad PyTorch updates and names the cause."
    )
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name, module in (("demo", demo), ("report", report), ("bench", bench), ("info", info)):
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    try:
        status: int = options.run(options)
    except (OSError, ValueError) as error:
        parser.exit(2, f"pymonitor: {error}\n")
    return status
