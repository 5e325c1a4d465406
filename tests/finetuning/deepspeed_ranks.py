"""Runs the cases of test_deepspeed.py on one of two ranks, and saves what each gave.

They share one launch, since that takes longer than all of them.
"""

import contextlib
import functools
import gc
import os
import shutil
import sys
import traceback
import warnings
from pathlib import Path
from unittest import mock

import deepspeed
import torch
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from torch import distributed as dist

import pymonitor
from pymonitor import MonitoredOptimizer
from tests.finetuning import deepspeed_programs as programs
from tests.finetuning.deepspeed_cases import (
    DIRECT,
    RESUMED,
    THROUGH_ACCELERATE,
    THROUGH_TRANSFORMERS,
    Setup,
)
from tests.run.programs import seeded, watch


def compare(program, folder, **options):
    """The reference is a run of its own, since a probe must not do any of the watcher's work."""
    plain = seeded(functools.partial(program, probes=True))
    run = watch(program, folder, **options)
    weights = zip(plain["weights"].values(), run.result["weights"].values(), strict=True)
    is_identical = all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in weights)
    return {"figures": plain.get("figures"), "is_identical": is_identical, "said": run.said}


def direct(setup, folder, **options):
    if not setup.zero.get("round_robin_gradients"):
        return compare(functools.partial(programs.train, setup), folder, **options)
    # It changes only the layout, but safe_get_full_grad then raises.
    in_order = setup._replace(zero=setup.zero | {"round_robin_gradients": False})
    figures = seeded(lambda: programs.train(in_order, probes=True))["figures"]
    return compare(lambda probes=False: programs.train(setup), folder) | {"figures": figures}


def through_accelerate(setup, folder):
    return compare(functools.partial(programs.train_accelerate, setup), folder)


def through_transformers(setup, has_lora, folder):
    program = functools.partial(programs.train_transformers, setup, f"{folder}-saves", has_lora)
    result = compare(program, folder)
    if dist.get_rank() == 0:
        shutil.copytree(folder, f"{folder}-resumed")
    dist.barrier()
    said = watch(functools.partial(program, resumes=True), Path(f"{folder}-resumed")).said
    return result | {"said": f"{result['said']} {said}"}


def resumed(setup, loading, folder):
    def first():
        programs.train(
            setup, engine=(engine := programs.make_engine(setup)), until=setup.steps // 2
        )
        engine.save_checkpoint(f"{folder}-saves")

    def second():
        (engine := programs.make_engine(setup)).load_checkpoint(f"{folder}-saves", **loading)
        programs.train(setup, engine=engine)

    said = watch(first, folder).said
    dist.barrier()
    return {"said": f"{said} {watch(second, folder).said}"}


def two_engines(folder):
    def program(probes=False):
        setups = Setup(2), Setup(3, lr=0.02)
        engines, figures = list(map(programs.make_engine, setups)), [[], []]
        for step in range(1, 4):
            for setup, engine, own in zip(setups, engines, figures, strict=True):
                own += (result := programs.train(setup, probes, engine, step))["figures"]
        return result | {"figures": figures}

    return compare(program, folder)


def made_before_a_block(folder):
    figures = seeded(lambda: programs.train(Setup(3), probes=True))["figures"]
    engine = seeded(lambda: programs.make_engine(Setup(3)))
    for until in (4, None):
        with pymonitor.watch(log_dir=folder / str(until)):
            programs.train(Setup(3), engine=engine, until=until)
    return {"figures": figures}


def renamed_step(folder):
    engine = deepspeed.DeepSpeedEngine
    step = engine._take_model_step
    try:
        del engine._take_model_step
        with mock.patch.object(torch.nn.Module, "_take_model_step", step, create=True):
            return direct(Setup(2), folder)
    finally:
        engine._take_model_step = step


@contextlib.contextmanager
def attribute_read_by_us_alone(name, change):
    """DeepSpeed goes on seeing its optimizer's attribute as it is."""

    def read(optimizer):
        value, caller = vars(optimizer)[name], sys._getframe(1).f_globals["__name__"]
        return change(value) if caller.startswith("pymonitor") else value

    def write(optimizer, value):
        vars(optimizer)[name] = value

    with mock.patch.object(DeepSpeedZeroOptimizer, name, property(read, write), create=True):
        yield


def moved_gradients(folder):
    with attribute_read_by_us_alone("averaged_gradients", lambda _: {}):
        return direct(Setup(2), folder)


def other_gradients(folder):
    def doubled(lists):
        return {number: [2 * part for part in parts] for number, parts in lists.items()}

    with attribute_read_by_us_alone("averaged_gradients", doubled):
        return direct(Setup(2), folder)


def failure_on_one_rank(folder):
    def program(probes=False):
        programs.train(Setup(2), engine=(engine := programs.make_engine(Setup(2))), until=3)
        with attribute_read_by_us_alone(
            "averaged_gradients", lambda v: {} if dist.get_rank() else v
        ):
            return programs.train(Setup(2), engine=engine)

    return compare(program, folder)


def one_rank_watched(folder):
    """No later case may be recorded, since the ranks then count their meetings differently."""
    program = functools.partial(programs.train, Setup(2))
    with mock.patch("pymonitor.run.ranks._PATIENCE_SECONDS", 0.5):
        if dist.get_rank():
            seeded(program)
            return {"said": ""}
        return {"said": watch(program, folder).said}


def wrapped(stage, folder):
    setup, errors = Setup(stage), []
    engine = programs.make_engine(setup)
    for attempt in (
        lambda: programs.train(setup, engine=programs.make_engine(setup, MonitoredOptimizer)),
        lambda: MonitoredOptimizer(engine.optimizer, engine),
        lambda: MonitoredOptimizer(engine.basic_optimizer, engine.module if stage else engine),
    ):
        try:
            attempt()
        except NotImplementedError as error:
            errors.append(str(error))
    return {"errors": errors}


CASES = {
    **{name: functools.partial(direct, setup) for name, setup in DIRECT.items()},
    **{name: functools.partial(resumed, *case) for name, case in RESUMED.items()},
    **{f"wrapped-{stage}": functools.partial(wrapped, stage) for stage in range(4)},
    "guarded": functools.partial(direct, Setup(2, "bf16", bad_sample=27), guards=True),
    "huge_gradient": functools.partial(direct, Setup(2, huge_gradient=3)),
    "traced": functools.partial(direct, Setup(3, bad_gradient=(3, 0)), traces=True),
    **{
        case.__name__: case
        for case in (two_engines, made_before_a_block, renamed_step, moved_gradients)
    },
    **{case.__name__: case for case in (other_gradients, failure_on_one_rank)},
    **{name: functools.partial(through_accelerate, s) for name, s in THROUGH_ACCELERATE.items()},
    **{
        name: functools.partial(through_transformers, *c)
        for name, c in THROUGH_TRANSFORMERS.items()
    },
    "one_rank_watched": one_rank_watched,
    "pipeline": functools.partial(compare, programs.train_pipeline),  # it changes the groups
}

if __name__ == "__main__":
    root, *chosen = sys.argv[1:]
    warnings.simplefilter("ignore", FutureWarning)  # torch gives DeepSpeed several a step
    deepspeed.init_distributed("gloo")
    for name in chosen or CASES:
        gc.collect()
        gc.freeze()  # models are found by a search of the heap
        try:
            result = CASES[name](Path(root, name))
        except Exception:
            result = {"error": traceback.format_exc()}
        torch.save(result, Path(root, f"{name}.{os.environ['RANK']}.pt"))
        dist.barrier()
    dist.destroy_process_group()
