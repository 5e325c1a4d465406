"""`pymonitor report` on a million steps, start-up included."""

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

# What comes before the rows, a row, and what comes after.
_FORMATS = {
    "steps.jsonl under track": (
        steps_format.header_line(),
        '{{"step":{},"action":"apply","reason":null,"loss":{},"grad_norm":{},"time":1.7e9,'
        '"epoch":0,"batches":1,"wait":4e-06,"lr":[0.001],"samples":16,'
        '"length":4,"seconds":0.01}}\n',
        "",
    ),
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


def _time_report(name: str, path: Path) -> str:
    began = time.perf_counter()
    command = [sys.executable, "-m", "pymonitor", "report", "--json", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
        points = json.load(job.stdout)["points"]
        peak = os.wait4(job.pid, 0)[2].ru_maxrss / 2**10
    return (
        f"report on {name}: {points:,} points, {time.perf_counter() - began:.1f} s, {peak:.0f} MB"
    )


def _rows() -> Iterator[tuple[int, float, float]]:
    noise = random.Random(0)
    for step in range(10**6):
        loss = 2 + 8 * math.exp(-step / 30_000) + noise.gauss(0, 0.05) + 5 * (step % 99_991 == 500)
        yield step, loss, noise.lognormvariate(0, 0.2)
