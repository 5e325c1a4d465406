"""Weights that `strict=False` left out."""

import contextlib
import pickle
import weakref
from collections import OrderedDict

import pytest
import torch
from torch import nn

from pymonitor import MonitoredOptimizer
from pymonitor.records import as_shared
from tests.run.programs import watch_unchanged


def make_model(classes=3, head="head"):
    body = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))
    return nn.Sequential(OrderedDict([("body", body), (head, nn.Linear(8, classes))]))


def saved(prefix="", without="?", **arguments):
    state = make_model(**arguments).state_dict()
    return {prefix + key: value for key, value in state.items() if not key.startswith(without)}


def step(model, optimizer):
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()


@pytest.fixture(params=["run", "wrapper"])
def found(request, tmp_path):
    """Gives the findings of a program that makes a model and calls `load` with it."""

    def under_run(load, make):
        def program():
            load(model := make())
            step(model, torch.optim.Adam(model.parameters()))
            return model

        return watch_unchanged(program, tmp_path).findings()

    def under_wrapper(load, make):
        model = make()
        with MonitoredOptimizer(torch.optim.Adam(model.parameters()), model) as optimizer:
            load(model)
            step(model, optimizer)
        return optimizer.findings()

    way = under_run if request.param == "run" else under_wrapper
    return lambda load, make=make_model: [f for f in way(load, make) if f.code == "partial_load"]


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "model.net."])
def test_keys_with_a_prefix_are_a_warning(found, prefix):
    (finding,) = found(lambda model: model.load_state_dict(saved(prefix), strict=False))
    assert finding.severity == "warning"
    assert finding.evidence["missing"] == list(saved())
    assert finding.evidence["unexpected"] == list(saved(prefix))
    assert f"Remove the prefix {prefix!r}" in finding.message
    assert as_shared(finding) == finding


def test_file_of_one_part_is_to_be_loaded_into_that_part(found):
    (finding,) = found(lambda model: model.load_state_dict(make_model().body.state_dict(), False))
    assert finding.severity == "warning"
    assert "the part of the model that is named body" in finding.message


def test_load_into_a_part_is_seen(found):
    (finding,) = found(lambda model: model.body.load_state_dict(saved(), strict=False))
    assert "Remove the prefix 'body.'" in finding.message


@pytest.mark.parametrize(
    ("arguments", "severity"),
    [
        ({"without": "head"}, "info"),
        ({"head": "fc", "classes": 100}, "info"),
        ({"head": "fc"}, "warning"),
    ],
)
def test_head_is_a_note_unless_the_file_has_one_that_fits(found, arguments, severity):
    (finding,) = found(lambda model: model.load_state_dict(saved(**arguments), strict=False))
    assert finding.severity == severity
    assert finding.evidence["missing"] == ["head.weight", "head.bias"]


def test_later_load_fills_the_gap(found):
    def load(model):
        model.load_state_dict(saved("module."), strict=False)
        model.load_state_dict(saved(without="head"), strict=False)
        model.head.load_state_dict(make_model().head.state_dict())

    assert not found(load)


def test_strict_load_that_is_tried_first_leaves_no_trace(found):
    def load(model):
        with contextlib.suppress(RuntimeError):
            model.load_state_dict(saved("module."))
        model.load_state_dict(saved())

    assert not found(load)


def test_tied_weights_are_loaded_under_one_name(found):
    def make():
        model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(3)))
        model[2].weight = model[0].weight
        return model

    state = {"0.weight": torch.eye(8), "1.weight": torch.eye(8)}
    assert not found(lambda model: model.load_state_dict(state, strict=False), make)


@pytest.mark.parametrize("is_adapters_file", [False, True])
def test_adapter_and_its_base_are_loaded_apart(found, is_adapters_file):
    def make():
        model = make_model().requires_grad_(False)
        model.add_module("lora_A", nn.Linear(3, 3))
        return model

    state = {k: v for k, v in make().state_dict().items() if ("lora" in k) == is_adapters_file}
    assert not found(lambda model: model.load_state_dict(state, strict=False), make)


@pytest.mark.slow
def test_from_pretrained_with_a_new_head_says_so_itself(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 20, "n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 8}
    transformers.GPT2Model(transformers.GPT2Config(**sizes)).save_pretrained(tmp_path / "base")

    def program():
        model = transformers.GPT2ForTokenClassification.from_pretrained(tmp_path / "base")
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(2, 4, dtype=torch.long)).logits.sum().backward()
        optimizer.step()
        return model.state_dict()

    assert "partial_load" not in [f.code for f in watch_unchanged(program, tmp_path).findings()]


def test_wrappers_hooks_are_in_no_copy_and_go_at_the_first_step():
    model = make_model()
    before = pickle.dumps(model)
    optimizer = MonitoredOptimizer(torch.optim.Adam(model.parameters()), model)
    assert pickle.dumps(model) == before
    step(model, optimizer)
    assert not any(module._load_state_dict_pre_hooks for module in model.modules())


def test_loaded_model_and_its_file_are_not_kept_alive(tmp_path):
    def program():
        model, state = make_model(), saved("module.")
        model.load_state_dict(state, strict=False)
        references = weakref.ref(model), weakref.ref(state["module.head.weight"])
        del model, state
        return [reference() for reference in references]

    assert watch_unchanged(program, tmp_path).result == [None, None]
