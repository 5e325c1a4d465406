import copy
import functools
import io
import json
import math
import pickle

import pytest
import torch
from torch import optim
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from pymonitor import MonitoredOptimizer, Policy
from tests.support import (
    Run,
    assert_bit_identical,
    make_batch,
    make_norm_model,
    read_events,
    read_lines,
    train_step,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
MOMENTUM = functools.partial(optim.SGD, lr=0.1, momentum=0.9)
SCRIPT = [(1 + n % 5 / 4, 2 - n / 80) for n in range(40)]
SCRIPT[24:27] = [(math.nan, 1.0), (math.nan, 1.0), (1e3, 1.0)]
SCRIPT[33] = (1, 1e3)


def play(run, start, stop=None):
    run.steps = start
    records = [run.step(*inputs) for inputs in SCRIPT[start:stop]]
    return [(record.step, record.action, record.reason, record.clip_coef) for record in records]


def through_disk(run):
    torch.save((run.model.state_dict(), run.optimizer.state_dict()), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def resumed_from(saved, *arguments, **keywords):
    run = Run(*arguments, **keywords)
    run.model.load_state_dict(saved[0])
    run.optimizer.load_state_dict(saved[1])
    return run


@pytest.mark.parametrize("make", [optim.AdamW, MOMENTUM])
@pytest.mark.parametrize("cut", [0, 3, 25, 30])
def test_resumed_run_is_the_uninterrupted_one_bit_for_bit(make, cut):
    whole, first = Run(make), Run(make)
    expected = play(whole, 0)
    play(first, 0, cut)
    second = resumed_from(through_disk(first), make)
    assert second.optimizer.last_step() is None
    assert play(second, cut) == expected[cut:]
    assert_bit_identical(second.snapshot(), whole.snapshot())
    assert (
        second.optimizer.state_dict()["param_groups"]
        == whole.optimizer.state_dict()["param_groups"]
    )
    assert second.optimizer.summary() == whole.optimizer.summary()


@pytest.mark.parametrize("in_place", [False, True])
def test_logs_continue_and_keep_the_abandoned_steps(tmp_path, in_place):
    run = Run(log_dir=tmp_path).settle(5)
    saved = through_disk(run)
    run.step(loss=77.0)
    if in_place:
        run.optimizer.load_state_dict(saved[1])
    else:
        run.optimizer.close()
        run = resumed_from(saved, log_dir=tmp_path)
    run.settle(2).optimizer.close()
    tail = read_lines(tmp_path)[-4:]
    assert [line.get("step", line) for line in tail] == [
        5,
        {"event": "resume", "from_step": 5},
        5,
        6,
    ]
    assert tail[0]["loss"] == 77
    assert read_events(tmp_path)["pymonitor/loss"] == [(step, 1) for step in range(7)]


def test_loading_its_own_state_is_no_resume(tmp_path):
    run = Run(log_dir=tmp_path).settle(2)
    run.optimizer.load_state_dict(run.optimizer.state_dict())
    assert run.optimizer.last_step().step == 1
    run.settle(1).optimizer.close()
    assert [line["step"] for line in read_lines(tmp_path)[1:]] == [0, 1, 2]


def test_checkpoints_move_between_bare_and_wrapped():
    run = Run().settle(3)
    bare = optim.AdamW(run.model.parameters())
    bare.load_state_dict(through_disk(run)[1])
    assert_bit_identical(bare.state_dict()["state"], run.inner.state_dict()["state"])
    state = bare.state_dict()
    del state["param_groups"][0]["pymonitor"]
    fresh = resumed_from((run.model.state_dict(), state))
    assert_bit_identical(fresh.snapshot(), run.snapshot())
    assert fresh.step().step == 0


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:-9], "corrupt"),
        (lambda text: 7, "corrupt"),
        (lambda text: "[]", "corrupt"),
        (lambda text: text.replace('"version":1', '"version":2'), "newer release"),
        (lambda text: text.replace('"rule_version":3', '"rule_version":4'), "newer release"),
        (lambda text: json.dumps({**json.loads(text), "tracking_version": 2}), "newer release"),
        (lambda text: json.dumps({**json.loads(text), "baseline.steps": -1}), "baseline.steps"),
        (lambda text: json.dumps({**json.loads(text), "baseline.loss.mean": "NaN"}), "loss.mean"),
        (lambda text: json.dumps({**json.loads(text), "halted": 1}), "streak.reason"),
        (lambda text: json.dumps({**json.loads(text), "group_shares": [2.0]}), "group_shares"),
        (lambda text: json.dumps({**json.loads(text), "run": "../elsewhere"}), "run is missing"),
    ],
)
def test_corrupt_or_newer_state_is_refused_before_anything_changes(damage, words):
    state = through_disk(Run().settle(9))[1]
    state["param_groups"][0]["pymonitor"] = damage(state["param_groups"][0]["pymonitor"])
    run = Run().settle(2)
    before = run.snapshot(), run.optimizer.summary()
    with pytest.raises(ValueError, match=words):
        run.optimizer.load_state_dict(state)
    assert_bit_identical((run.snapshot(), run.optimizer.summary()), before)


def test_state_that_torch_refuses_leaves_the_history():
    run = Run(model=torch.nn.Linear(2, 2)).settle(2)
    with pytest.raises(ValueError, match="doesn't match"):
        run.optimizer.load_state_dict(Run().settle(5).optimizer.state_dict())
    assert run.optimizer.summary()["steps"] == 2


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copy_is_whole_and_steps_its_own_model(clone, tmp_path):
    model = make_norm_model()
    optimizer = MonitoredOptimizer(
        optim.AdamW(model.parameters()),
        model,
        policy=Policy(max_norm=0.1),
        log_dir=tmp_path,
        sinks=[lambda record: None],
    )
    optim.lr_scheduler.StepLR(optimizer, 1)
    train_step(model, optimizer, make_batch(0))
    before = copy.deepcopy(model.state_dict())
    twin, twin_optimizer = clone((model, optimizer))
    assert not (tmp_path / "1").exists()

    train_step(twin, twin_optimizer, make_batch(1, math.nan))
    assert "0.weight" in twin_optimizer.last_step().nonfinite
    assert_bit_identical(twin.state_dict(), before)
    train_step(twin, twin_optimizer, make_batch(1))
    assert_bit_identical(model.state_dict(), before)
    train_step(model, optimizer, make_batch(1))
    assert_bit_identical(twin.state_dict(), model.state_dict())
    assert (optimizer.summary()["steps"], twin_optimizer.summary()["steps"]) == (2, 3)


def test_model_that_cannot_be_pickled_is_left_behind():
    run = Run().settle(2)
    run.model.transform = lambda x: x
    assert pickle.loads(pickle.dumps(run.optimizer)).summary() == run.optimizer.summary()


@pytest.mark.parametrize("make", [optim.AdamW, optim.SGD])
@pytest.mark.parametrize("flatten", [False, True])
def test_distributed_checkpoint_keeps_its_dummy_step_out_of_the_history(tmp_path, make, flatten):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)

    def state_of(run):
        model, optimizer = get_state_dict(run.model, run.optimizer, options=options)
        return {"model_state_dict": model, "optim_state_dict": optimizer}

    first, second = Run(make), Run(make)
    play(first, 0, 30)
    first.optimizer.zero_grad()
    dcp.save(state_of(first), checkpoint_id=tmp_path)
    state = state_of(second)
    assert second.optimizer.summary()["steps"] == 0
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(second.model, second.optimizer, **state, options=options)
    assert play(second, 30) == play(first, 30)
    assert second.optimizer.summary()["steps"] == len(SCRIPT)
    assert_bit_identical(second.model.state_dict(), first.model.state_dict())


def test_bare_distributed_checkpoint_loads_with_allow_partial_load(tmp_path):
    first, second = Run().settle(3), Run()
    del first.inner.param_groups[0]["pymonitor"]
    dcp.save({"optimizer": get_state_dict(first.model, first.inner)[1]}, checkpoint_id=tmp_path)
    state = {"optimizer": get_state_dict(second.model, second.optimizer)[1]}
    dcp.load(state, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    set_state_dict(
        second.model,
        second.optimizer,
        model_state_dict=first.model.state_dict(),
        optim_state_dict=state["optimizer"],
    )
    assert_bit_identical(second.snapshot(), first.snapshot())


def test_real_step_with_no_rate_and_no_gradient_counts():
    run = Run(functools.partial(optim.AdamW, lr=0))
    assert run.step(norm=0, loss=None).step == 0
