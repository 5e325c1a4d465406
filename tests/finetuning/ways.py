"""Trains a recipe in this process: unwatched, under `pymonitor run`, or with `MonitoredTrainer`."""

import contextlib
import io
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pymonitor import diagnose
from pymonitor.integrations.transformers import MonitoredTrainer
from tests.run.programs import seeded, watch
from tests.support import read_steps

each_way = pytest.mark.parametrize("way", ["run", "wrapper"])
ABOUT_TIME = ("slowdown", "data_stall")  # which a busy machine can add


class Trained(NamedTuple):
    trainer: Any
    folder: Path
    said: str = ""

    def weights(self):
        return self.trainer.model.state_dict()

    def logged(self, key):
        return [entry[key] for entry in self.trainer.state.log_history if key in entry]

    def recorded(self, field):
        return [float(step[field]) for step in read_steps(self.folder)]

    def findings(self):
        return [finding for finding in diagnose(self.folder) if finding.code not in ABOUT_TIME]

    def warnings(self):
        return [finding for finding in self.findings() if finding.severity != "info"]


def train(way, recipe, base, folder, resume=None, **options):
    """`recipe(make, base, folder)` returns a trainer. `options` are those of the way."""
    logs = folder / "logs"

    def make(kind, **arguments):
        if way != "wrapper":
            return kind(**arguments)
        bases = (MonitoredTrainer,) if kind in MonitoredTrainer.mro() else (MonitoredTrainer, kind)
        return type("Monitored", bases, {})(log_dir=logs, **options, **arguments)

    def program():
        trainer = recipe(make, base, folder / "output")
        trainer.train(resume_from_checkpoint=resume)
        return trainer

    if way == "run":
        watched = watch(program, logs, **options)
        trained = Trained(watched.result, logs, watched.said)
    else:
        with contextlib.redirect_stderr(io.StringIO()) as said:
            trained = Trained(seeded(program), logs, said.getvalue())
    for complaint in ("missed a part", "no longer", "stopped looking", "cannot tell"):
        assert complaint not in trained.said, trained.said
    return trained
