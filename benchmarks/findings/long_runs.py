"""Scripted runs of 50,000 steps, which are too long to train for a comparison."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pymonitor.formats import steps as steps_format
from pymonitor.records import spell_nonfinite

Columns = dict[str, NDArray[np.float64]]
STEPS = np.arange(50_000.0)
FITTED = 0.5 + 2 * np.exp(-STEPS / 300)


def ramp(start: float, stop: float) -> NDArray[np.float64]:
    return np.clip((STEPS - start) / (stop - start), 0, 1)


def at(*steps: int) -> NDArray[np.bool_]:
    return np.isin(STEPS, steps)


def between(start: int, stop: int) -> NDArray[np.bool_]:
    return (start <= STEPS) & (stop > STEPS)


def at_random(share: float) -> NDArray[np.bool_]:
    return np.random.default_rng(1).random(len(STEPS)) < share


SCRIPTS: dict[str, Callable[[], Columns]] = {
    "healthy": lambda: {"loss": FITTED},
    "healthy_slow_fall": lambda: {"loss": 2 + 8 / (1 + STEPS / 500)},
    "healthy_near_zero": lambda: {"loss": FITTED - 0.499},
    "slow_rise": lambda: {"loss": FITTED + 1.5 * ramp(5000, 40_000)},
    "early_slow_rise": lambda: {"loss": FITTED + 1.5 * ramp(2000, 6000)},
    "late_slow_rise": lambda: {"loss": FITTED + 3 * ramp(40_000, 50_000)},
    "step_up": lambda: {"loss": FITTED + 1.2 * (STEPS >= 30_001)},
    "early_step_up": lambda: {"loss": FITTED + 1.2 * (STEPS >= 3001)},
    "step_up_and_back": lambda: {"loss": FITTED + 3 * between(5001, 42_003)},
    "explosion": lambda: {"loss": FITTED * np.exp(10 * ramp(20_001, 20_300))},
    "rate_jump": lambda: {"loss": FITTED + 3 * (STEPS > 9001), "lr": 1e-3 + (STEPS >= 9001)},
    "spikes": lambda: {"loss": FITTED + 5 * at(2001, 12_290, 13_313, 16_385, 30_001, 49_990)},
    "regular_spikes": lambda: {"loss": FITTED + 5 * (STEPS % 997 == 500)},
    "frequent_spikes": lambda: {"loss": FITTED + 5 * at_random(0.01)},
    "some_nans": lambda: {"loss": np.where(at(77, 15_001, 31_003, 48_005), np.nan, FITTED)},
    "dead": lambda: {"loss": np.where(STEPS >= 7001, np.nan, FITTED)},
    "frozen": lambda: {"loss": FITTED + 2 * (STEPS >= 9001), "grad_norm": 1.0 * (STEPS < 9001)},
    "many_skips": lambda: {"loss": np.where(at_random(0.2) & between(0, 30_000), np.nan, FITTED)},
    "summed_loss": lambda: {"loss": FITTED * (40 + STEPS * 7 % 90), "tokens": 40 + STEPS * 7 % 90},
    "slow_leak": lambda: {"loss": FITTED, "memory": 1e9 + 2000 * STEPS},
    "leak_that_ends": lambda: {"loss": FITTED, "memory": 1e9 + 1e9 * ramp(0, 17_000)},
    "slowdown": lambda: {"loss": FITTED, "seconds": 0.01 * (1 + STEPS / 20_000)},
}


def write(script: Callable[[], Columns], folder: Path) -> None:
    """As the default guard would leave it if it did no more than skip what is not finite."""
    noise, columns = np.random.default_rng(0), script()
    columns.setdefault("grad_norm", np.sqrt(columns["loss"]))
    columns.setdefault("seconds", np.full(len(STEPS), 0.01))
    for name, deviation in (("loss", 0.05), ("grad_norm", 0.1)):
        columns[name] = columns[name] * noise.lognormal(0, deviation, len(STEPS))
    columns["time"] = 1.7e9 + columns["seconds"].cumsum()
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / steps_format.FILE_NAME).open("w") as file:
        file.write(steps_format.header_line())
        for step, values in enumerate(np.stack(list(columns.values()), axis=1).tolist()):
            row = {"step": step, "action": "apply", "reason": None}
            row |= dict(zip(columns, values, strict=True))
            if "lr" in row:
                row["lr"] = [row["lr"]]
            if np.isnan(row["loss"]):
                row |= {"action": "skip", "reason": "nonfinite_loss"}
                row = spell_nonfinite(row)
            file.write(json.dumps(row, separators=(",", ":")) + "\n")
