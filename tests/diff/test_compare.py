"""Pairs of unchanged programs under `pymonitor run`, and pairs under the wrapper."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.diff import programs
from benchmarks.diff.__main__ import SETS, is_right
from benchmarks.diff.pairs import resumed, straight
from pymonitor import MonitoredOptimizer, Policy, track
from pymonitor.backends import fingerprint
from pymonitor.diff import compare
from tests.run.programs import watch
from tests.support import Run, loss_on, make_batch, make_norm_model

CLASSIFIER = ["0.weight", "0.bias", "3.weight", "3.bias", "5.weight", "5.bias"]


@pytest.fixture
def diff(tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "EPOCHS", 1)

    def record_and_compare(first, second):
        for name, record in (("a", first), ("b", second)):
            record(tmp_path / name)
        found, mirrored = (compare(tmp_path / x, tmp_path / y, (x, y)) for x, y in ("ab", "ba"))
        assert (mirrored.result, mirrored.step, mirrored.first) == outcome(found)
        return found

    return record_and_compare


def outcome(difference):
    return difference.result, difference.step, difference.first


def plain(**arguments):
    return straight(programs.train, **arguments)


def losing(*lost, **arguments):
    return resumed(programs.train, 6, {"loses": lost}, **arguments)


def wrapped(edit=None, optimizer=torch.optim.AdamW, make=make_norm_model, steps=8, **arguments):
    """`edit(step, model, optimizer)` comes after each backward pass."""

    def record(folder):
        model = make()
        with MonitoredOptimizer(
            optimizer(model.parameters()), model, log_dir=folder, **arguments
        ) as wrapper:
            for step, batch in enumerate(
                track(map(make_batch, range(steps)), wrapper, progress=False)
            ):
                wrapper.zero_grad()
                (loss := loss_on(model, batch)).backward()
                if edit:
                    with torch.no_grad():
                        edit(step, model, wrapper)
                wrapper.step(loss=loss)

    return record


@pytest.mark.parametrize(
    ("change", "step", "first"),
    [
        ({"seed": 1}, 0, "weights"),
        ({"layers": {"width": 48}}, 0, "weights"),
        ({"order_seed": 5}, 0, "data"),
        ({"edited": programs.batches_of(0, 0)[7][0]}, 7, "data"),
        ({"layers": {"dropout": 0.1}}, 0, "random_state"),
        ({"drop_rate_at": 4}, 4, "settings"),
        ({"decay": 0.011}, 0, "settings"),
        ({"layers": {"activation": "gelu"}}, 0, "gradients"),
    ],
)
def test_first_difference_is_named(diff, change, step, first):
    found = diff(plain(), plain(**change))
    assert outcome(found) == ("different", step, first)
    assert f"step {step}" in found.sentence
    assert set() < set(found.parameters) <= set(CLASSIFIER)


@pytest.mark.parametrize("is_in_one_folder", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("lost", "step", "first"),
    [
        ("weights", 6, "weights"),
        ("optimizer", 6, "optimizer_state"),
        ("schedule", 7, "settings"),
        ("data_order", 6, "data"),
        ("random_state", 6, "random_state"),
    ],
)
def test_what_a_resume_lost_is_named_in_the_other_runs_numbers(
    diff, lost, step, first, is_in_one_folder
):
    dropout = {"layers": {"dropout": 0.1}}
    found = diff(plain(**dropout), losing(lost, is_in_one_folder=is_in_one_folder, **dropout))
    assert outcome(found) == ("different", step, first)
    assert "where b was resumed" in found.sentence


@pytest.mark.parametrize("is_in_one_folder", [True, False])
def test_exact_resume_is_the_same_run(diff, is_in_one_folder):
    found = diff(plain(), losing(is_in_one_folder=is_in_one_folder))
    assert (*outcome(found), found.parameters) == ("same", None, None, [])


@pytest.mark.parametrize("autocast", [None, "bfloat16"])
@pytest.mark.parametrize(("is_mean_of_means", "result"), [(False, "rounding"), (True, "different")])
def test_accumulation_is_rounding_unless_it_is_a_mean_of_means(
    diff, autocast, is_mean_of_means, result
):
    common = {"model": "language", "autocast": autocast, "stop_at": 3}
    found = diff(plain(**common), plain(**common, parts=4, is_mean_of_means=is_mean_of_means))
    assert outcome(found) == (result, 0, "gradients")
    assert ("mean of means" in found.advice) == is_mean_of_means


def test_other_layout_in_memory_is_no_difference(diff):
    common = {"model": "convolutional", "stop_at": 3}
    assert diff(plain(**common), plain(**common, is_channels_last=True)).result != "different"


@pytest.mark.parametrize(
    ("change", "step", "first"),
    [
        ({"drop_rate_at": 8}, 8, "settings"),
        ({"edited": programs.batches_of(0, 0)[7][0]}, 7, "data"),
    ],
)
def test_real_difference_is_found_after_rounding_has_begun(diff, change, step, first):
    found = diff(plain(), plain(parts=2, **change))
    assert outcome(found) == ("different", step, first)
    assert "From step 0 until then they differed by rounding." in found.notes


def test_lost_optimizer_is_found_after_rounding_has_begun(diff):
    def edit(step, model, optimizer):
        model[0].weight.grad *= 1 + 1e-6
        if step == 5:
            optimizer.state.clear()

    assert outcome(diff(wrapped(), wrapped(edit))) == ("different", 5, "optimizer_state")


@pytest.mark.parametrize("change", [torch.neg, lambda g: g.roll(1, 0), lambda g: g * math.nan])
def test_change_that_keeps_the_norm_or_ends_it_is_found_in_its_parameter(diff, change):
    def edit(step, model, optimizer):
        if step == 3:
            model[0].weight.grad.copy_(change(model[0].weight.grad))

    found = diff(wrapped(), wrapped(edit))
    assert (*outcome(found), found.parameters) == ("different", 3, "gradients", ["0.weight"])


def test_one_layer_that_a_load_missed_is_found_by_the_runs_own_save(diff):
    def edit(step, model, optimizer):
        if step == 4:
            optimizer.load_state_dict(optimizer.state_dict())
            model[0].weight.mul_(1.01)

    found = diff(wrapped(), wrapped(edit))
    assert (*outcome(found), found.parameters) == ("different", 4, "weights", ["0.weight"])


def test_16_bit_weights_that_a_resume_lost_are_not_taken_for_rounding(diff):
    common = {"dtype": "bfloat16", "rate": 2e-4}
    assert outcome(diff(plain(**common), losing("weights", **common))) == (
        "different",
        6,
        "weights",
    )


def test_gradients_that_differ_by_one_factor_say_so(diff):
    def edit(step, model, optimizer):
        torch._foreach_mul_([param.grad for param in model.parameters()], 4)

    assert "the gradients of b are 4 times those of a" in diff(wrapped(), wrapped(edit)).sentence


def test_other_clipping_shows_in_the_next_steps_weights(diff):
    sgd = {"optimizer": lambda params: torch.optim.SGD(params, 0.1)}
    found = diff(wrapped(**sgd), wrapped(**sgd, policy=Policy(max_norm=0.01)))
    assert outcome(found) == ("different", 1, "weights")


def test_clipping_program_is_the_same_whether_it_is_watched_or_guarded(diff):
    def program():
        model = make_norm_model()
        optimizer = torch.optim.AdamW(model.parameters())
        for seed in range(6):
            optimizer.zero_grad()
            loss_on(model, make_batch(seed)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()

    found = diff(lambda f: watch(program, f), lambda f: watch(program, f, guards=True))
    assert found.result != "different"


def test_run_with_a_lazy_layer_that_is_never_called_is_recorded(diff):
    def program():
        model, unused = make_norm_model(), nn.LazyLinear(2)
        optimizer = torch.optim.AdamW([*model.parameters(), *unused.parameters()])
        for seed in range(3):
            loss_on(model, make_batch(seed)).backward()
            optimizer.step()

    found = diff(*[lambda folder: watch(program, folder)] * 2)
    assert found.sentence == "The runs are the same over steps 0 to 2."


def test_differences_with_no_effect_are_only_noted(diff):
    def edit(step, model, optimizer):
        torch.rand(1)
        optimizer.param_groups[0]["unused"] = 2

    def other(step, model, optimizer):
        optimizer.param_groups[0]["unused"] = 3

    found = diff(wrapped(edit), wrapped(other))
    assert found.result == "same"
    assert len(found.notes) == 2


def test_other_optimizer_is_a_setting(diff):
    found = diff(wrapped(), wrapped(optimizer=torch.optim.Adamax))
    assert outcome(found) == ("different", 0, "settings")
    assert "the optimizer is AdamW in a and Adamax in b" in found.sentence


def test_groups_that_are_drawn_otherwise_are_compared_by_parameter(diff):
    def grouped(params):
        first, *rest = params
        return torch.optim.AdamW([{"params": rest}, {"params": [first], "weight_decay": 0}])

    found = diff(wrapped(), wrapped(optimizer=grouped))
    assert (*outcome(found), found.parameters) == ("different", 0, "settings", ["0.weight"])


def test_step_is_still_found_where_the_detail_is_thinned(diff, monkeypatch):
    monkeypatch.setattr(fingerprint, "_GRADIENTS_IN_FULL", 12)

    def edit(step, model, optimizer):
        if step == 7:
            model[0].weight.grad.neg_()

    found = diff(wrapped(), wrapped(edit))
    assert (*outcome(found), found.parameters) == ("different", 7, "gradients", [])


def test_runs_of_unequal_length_are_compared_as_far_as_both_go(diff):
    found = diff(wrapped(steps=5), wrapped())
    assert found.sentence == "The runs are the same over steps 0 to 4."
    assert found.notes == ["Only b goes on from there, to its step 7."]


def test_steps_that_a_resume_abandoned_are_left_out(diff):
    def record(goes_back):
        def steps(folder):
            with (run := Run(log_dir=folder).settle(3)).optimizer:
                if goes_back:
                    saved = run.snapshot()[0], torch.load(_saved(run.optimizer, folder))
                    run.step(norm=1.5)
                    run.model.load_state_dict(saved[0]), run.optimizer.load_state_dict(saved[1])
                    run.steps = 3
                run.settle(3)

        return steps

    assert diff(record(False), record(True)).result == "same"


def test_unseeded_generator_is_suspected_only_beside_gradients_with_no_cause(diff):
    def unseeded(seed, is_drawn):
        def add_noise(step, model, optimizer):
            if is_drawn and step == 5:
                next(model.parameters()).grad += np.random.randn()

        return lambda folder: (np.random.seed(seed), wrapped(add_noise)(folder))

    for is_drawn in (False, True):
        (note,) = diff(unseeded(1, is_drawn), unseeded(2, is_drawn)).notes
        assert "NumPy's random state" in note
        assert ("seed it" in note) == is_drawn


def _saved(optimizer, folder):
    torch.save(optimizer.state_dict(), path := folder.with_suffix(".pt"))
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    "pair",
    [p for p in SETS["shaping"] if p.name.startswith(("Transformers", "Lightning", "two ranks"))],
    ids=lambda pair: pair.name,
)
@pytest.mark.filterwarnings("ignore")
def test_trainers_and_ranks(tmp_path, pair):
    if "ranks" not in pair.name:
        pytest.importorskip(pair.name.split()[0].lower())
    pair.a(tmp_path / "a"), pair.b(tmp_path / "b")
    difference = compare(tmp_path / "a", tmp_path / "b")
    assert is_right(pair, difference)
    assert not any("batch" in note for note in difference.notes)
