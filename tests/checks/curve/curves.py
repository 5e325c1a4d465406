"""Curves that are made to order."""

import numpy as np
import pytest

from pymonitor.diagnosis.curve import Curve
from pymonitor.diagnosis.engine import findings_of

STEPS = np.arange(1000)


def noise(deviation, seed=0):
    return np.random.default_rng(seed).normal(0, deviation, len(STEPS))


def healthy():
    return 2 + 6 * np.exp(-STEPS / 100) + noise(0.03)


def findings_for(loss, is_guarded=False, **columns):
    columns = {"step": np.arange(len(loss)), "loss": loss, **columns}
    for name in {"loss", "grad_norm"} & set(columns):
        columns[f"has_{name}"] = np.ones(len(loss))
    floats = {name: np.asarray(values, dtype=float) for name, values in columns.items()}
    return findings_of(Curve(floats, is_guarded=is_guarded))


each_seed = pytest.mark.parametrize("seed", range(3))


def jitter(seed):
    return np.exp(noise(0.1, seed))


def fitted(floor=0.01):
    return floor + 2 * np.exp(-STEPS / 20)


def ramp(start, stop):
    return np.clip((STEPS - start) / (stop - start), 0, 1)


def with_norms(loss, seed=0, **columns):
    """The norm of a squared error follows its root."""
    norms = np.sqrt(np.abs(loss)) * jitter(seed + 100)
    return findings_for(loss * jitter(seed), grad_norm=norms, **columns)


def guarded(loss, action="apply", details=None, **columns):
    rows = [
        {"step": step, "loss": loss[step], "action": action}
        | {name: values[step] for name, values in columns.items()}
        for step in range(len(loss))
    ]
    curve = Curve.of_steps(rows)
    curve.details.update(details or {})
    return findings_of(curve)
