"""What needs no DeepSpeed. tests/finetuning has the real one."""

import sys
import types

import pytest
import torch
from torch import nn

from pymonitor import MonitoredOptimizer
from tests.run.programs import loss_on, make_loader, watch_unchanged
from tests.support import run_python

UNKNOWN_ENGINE = """
class Engine:
    def step(self, optimizer):
        optimizer.step()
"""


@pytest.fixture
def engine(monkeypatch):
    """That of a version whose every class and method has another name."""
    module = types.ModuleType("deepspeed.runtime.other")
    exec(UNKNOWN_ENGINE, vars(module))
    monkeypatch.setitem(sys.modules, "deepspeed", types.ModuleType("deepspeed"))
    return module.Engine()


def train(step, wrap=lambda optimizer: optimizer):
    model = nn.Linear(4, 1)
    optimizer = wrap(torch.optim.AdamW(model.parameters()))
    for batch in make_loader():
        optimizer.zero_grad()
        loss_on(model, batch).backward()
        step(optimizer)
    return model


def test_optimizer_that_an_unknown_engine_steps_is_not_recorded(tmp_path, engine):
    run = watch_unchanged(lambda: train(engine.step), tmp_path, guards=True)
    assert run.said.count("does not know how this version of DeepSpeed steps AdamW") == 1
    assert "saw no step" not in run.said
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("engine")
def test_optimizer_that_the_program_steps_is_recorded_though_deepspeed_is_imported(tmp_path):
    run = watch_unchanged(lambda: train(lambda optimizer: optimizer.step()), tmp_path)
    assert len(run.steps()) == 10


def test_wrapper_refuses_to_be_stepped_by_deepspeed(engine):
    with pytest.raises(NotImplementedError, match="cannot guard DeepSpeed"):
        train(engine.step, MonitoredOptimizer)


@pytest.mark.slow
def test_run_without_deepspeed_loads_nothing_for_its_engines(tmp_path):
    source = """
        import pathlib, sys
        from tests.run.programs import plain, watch
        assert watch(plain, pathlib.Path(sys.argv[1])).steps()
        assert {"deepspeed", "pymonitor.run.engines"}.isdisjoint(sys.modules)
    """
    run_python(source, str(tmp_path))
