"""What `pymonitor run` adds to the demo's training step."""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pymonitor.cli.bench_timing import Spread

# The first steps include the set-up, and the early ones are searched for empty sequences.
_FIRST_STEPS, _STEPS_A_TURN, _EARLY_TURNS, _TURNS = 16, 40, 6, 86
_MODES = {"pymonitor run": [], "pymonitor run --guard": ["--guard"]}
_PROGRAM = ["-m", "benchmarks.load.demo_program"]


def demo_step() -> Iterator[str]:
    """The patches are global, so each contender is a process. They take short turns."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        jobs = {"bare": stack.enter_context(_start())}
        for name, flags in _MODES.items():
            command = ["-m", "pymonitor", "run", f"--log-dir={folder}/{name}", *flags]
            jobs[name] = stack.enter_context(_start(*command))
        for job in jobs.values():
            _seconds_for(job, 0)  # so that all have finished importing
        first = {name: _seconds_for(job, _FIRST_STEPS) for name, job in jobs.items()}
        order, turns = list(jobs), {name: [] for name in jobs}
        for _ in range(_TURNS):
            for name in order:
                turns[name].append(_seconds_for(jobs[name], _STEPS_A_TURN))
            order.append(order.pop(0))
        for name in _MODES:
            jobs[name].communicate()
            recorded = Path(folder, name, "steps.jsonl").read_text().count('{"step"')
            assert recorded == _FIRST_STEPS + _TURNS * _STEPS_A_TURN, f"{recorded} were recorded"
    yield f"The demo's step, bare: {1e3 * Spread.of(turns['bare']).median / _STEPS_A_TURN:.2f} ms"
    for name in _MODES:
        yield f"  under {name}: {first[name] - first['bare']:.2f} s more for {_FIRST_STEPS} steps"
        ratios = [ours / bare for ours, bare in zip(turns[name], turns["bare"], strict=True)]
        for which, part in (("early", ratios[:_EARLY_TURNS]), ("later", ratios[_EARLY_TURNS:])):
            ratio = Spread.of(part)
            yield f"    {which}: {ratio.median:.3f}x ({ratio.low:.3f} to {ratio.high:.3f})"


def _start(*command: str) -> subprocess.Popen[str]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen([sys.executable, *command, *_PROGRAM], text=True, **pipes)


def _seconds_for(job: subprocess.Popen[str], steps: int) -> float:
    print(steps, file=job.stdin, flush=True)
    return float(job.stdout.readline())
