"""`pymonitor report` on a million steps, start-up included.

Run by itself, it reports on a run's folder of each length that it is given, to show the memory.
"""

import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event

from pymonitor.formats import event_framing
from pymonitor.formats import steps as steps_format

_MILLION = 10**6
# What comes before the rows, a row, and what comes after.
_FORMATS = {
    "CSV": ("step,loss,grad_norm,lr\n", "{},{},{},0.001\n", ""),
    "JSON Lines": ("", '{{"step": {}, "loss": {}, "grad_norm": {}, "lr": 0.001}}\n', ""),
    "trainer_state.json": (
        '{"log_history": [',
        '{{\n  "epoch": 0.5,\n  "step": {},\n  "loss": {},\n  "grad_norm": {},\n  "lr": 0.001\n}},',
        "{}]}",
    ),
    "console output": (
        "",
        "step {}/1000000 | loss {:.6f} | norm {:.4f} | lr 6.00e-04 | 42.08 ms\n",
        "",
    ),
}


def million_rows() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log")
        _write_run(Path(folder, "run"), _MILLION)
        yield _time_report("a run's folder under track", Path(folder, "run"))
        yield _time_report("the same, with --html", Path(folder, "run"), "--html", f"{path}.html")
        for name, (before, row, after) in _FORMATS.items():
            with path.open("w") as file:
                file.write(before)
                file.writelines(row.format(*values) for values in _rows())
                file.write(after)
            yield _time_report(name, path)
        with path.open("wb") as file:
            for step, *values in _rows():
                for tag, value in zip(("loss", "grad_norm"), values, strict=True):
                    event = Event(
                        wall_time=1.7e9 + step,
                        step=step,
                        summary={"value": [{"tag": tag, "simple_value": value}]},
                    )
                    file.write(event_framing.frame(event.SerializeToString()))
        yield _time_report("TensorBoard events", path)


def _write_run(folder: Path, steps: int) -> None:
    """As a model of 50 tensors with a decaying rate leaves it."""
    folder.mkdir()
    noise, names = random.Random(1), [f"layers.{index}.weight" for index in range(50)]
    with (folder / steps_format.FILE_NAME).open("w") as file:
        file.write(steps_format.header_line())
        for step, loss, norm in _rows(steps):
            row = {"step": step, "action": "apply", "reason": None, "loss": loss, "grad_norm": norm}
            row["time"] = 1.7e9 + (step + noise.random()) / 100
            if step % steps_format.NORM_INTERVAL == 0:
                for field in ("param_norms", "weight_norms", "update_ratios"):
                    row[field] = {name: noise.random() for name in names}
            row |= {"seconds": noise.uniform(0.009, 0.011), "epoch": 0, "batches": 1}
            row |= {"wait": 1e-5 * noise.random(), "lr": [1e-3 * (1 - step / steps / 2)]}
            row |= {"samples": 16, "length": 4}
            if step % 32 == 0:
                row |= {"hooks": 0, "anomaly": False, "memory": 2**30}
            file.write(json.dumps(row, separators=(",", ":")) + "\n")


def _time_report(name: str, path: Path, *options: str) -> str:
    began = time.perf_counter()
    command = [sys.executable, "-m", "pymonitor", "report", "--json", path, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
        points = json.load(job.stdout)["points"]
        usage = os.wait4(job.pid, 0)[2]
    return (
        f"report on {name}: {points:,} points, {time.perf_counter() - began:.1f} s "
        f"({usage.ru_utime + usage.ru_stime:.1f} s of CPU), {usage.ru_maxrss / 2**10:.0f} MB"
    )


def _rows(steps: int = _MILLION) -> Iterator[tuple[int, float, float]]:
    noise = random.Random(0)
    for step in range(steps):
        loss = 2 + 8 * math.exp(-step / 30_000) + noise.gauss(0, 0.05) + 5 * (step % 99_991 == 500)
        yield step, loss, noise.lognormvariate(0, 0.2)


if __name__ == "__main__":
    for length in map(int, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as scratch:
            _write_run(run := Path(scratch, "run"), length)
            size = (run / steps_format.FILE_NAME).stat().st_size
            page = "--html", f"{scratch}/page.html"
            print(_time_report(f"a run of {size / 2**20:,.0f} MB, with --html", run, *page))
