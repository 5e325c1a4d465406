"""The checks of the loop together: they do no harm, can be muted, and their findings are saved."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.loops.parts import adam, classes, descend, mlp, regularised
from pymonitor import MonitoredOptimizer, diagnose
from pymonitor.checks.loop import losses
from pymonitor.compat.hook_tables import count_hooks
from pymonitor.records import FROM_LOOP
from tests.support import assert_bit_identical, codes, only, wait_until

pytestmark = pytest.mark.on_both_threads


class Sloppy(nn.Module):
    """Under `blunder`, it keeps every check busy."""

    def __init__(self):
        super().__init__()
        self.cut, self.net, self.left_out = nn.Linear(6, 6), regularised(), nn.Linear(3, 3)

    def forward(self, x):
        return self.left_out(self.net(self.cut(x).detach())).softmax(1)


def sloppy(wraps=True, **options):
    torch.manual_seed(0)
    model = Sloppy()
    optimizer = torch.optim.SGD([*model.cut.parameters(), *model.net.parameters()], 1e-3)
    optimizer = MonitoredOptimizer(optimizer, model, **options) if wraps else optimizer
    return model.eval(), optimizer


def blunder(model, optimizer, steps):
    for x, y in classes(steps):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


def hooks_on(model):
    return sum(count_hooks(model.parameters(), model.modules()))


def of_the_loop(findings):
    return set(codes(findings)) & set(FROM_LOOP)


BLUNDERS = {"stale_gradients", "not_in_optimizer", "no_gradient", "eval_mode", "wrong_loss_input"}


def test_findings_are_told_at_once_saved_and_read_back(tmp_path):
    told = []
    model, optimizer = sloppy(log_dir=tmp_path, on_finding=told.append)
    blunder(model, optimizer, 20)
    wait_until(lambda: of_the_loop(told) == BLUNDERS)
    optimizer.close()
    assert of_the_loop(diagnose(tmp_path)) == BLUNDERS
    assert only(told, "not_in_optimizer").evidence == {
        "parameters": ["left_out.weight", "left_out.bias"],
        "count": 2,
    }
    assert (
        "output of cut has a graph, but what reaches net.body" in only(told, "no_gradient").message
    )


def test_results_and_random_state_are_those_of_a_bare_optimizer():
    outcomes = []
    for wraps in (True, False):
        model, optimizer = sloppy(wraps)
        blunder(model, optimizer, 20)
        outcomes.append((model.state_dict(), torch.get_rng_state()))
    assert_bit_identical(*outcomes)


@pytest.mark.parametrize("mute", ["all", FROM_LOOP])
def test_muted_checks_do_no_work(mute):
    model, optimizer = sloppy(mute=mute)
    for _ in range(20):
        blunder(model, optimizer, 1)
        assert hooks_on(model) == 0
    assert not of_the_loop(optimizer.findings())


def test_one_of_the_checks_of_the_loss_can_be_muted():
    model, optimizer = sloppy(mute="wrong_loss_input")
    blunder(model, optimizer, 20)
    assert of_the_loop(optimizer.findings()) == BLUNDERS - {"wrong_loss_input"}


@pytest.mark.parametrize("closes", [True, False])
def test_hooks_go_with_the_wrapper(closes):
    model, optimizer = sloppy()
    blunder(model, optimizer, 1)
    assert hooks_on(model)
    if closes:
        optimizer.close()
    else:
        del optimizer
        gc.collect()
    assert hooks_on(model) == 0


def test_model_that_is_being_watched_can_be_copied_and_saved():
    model, optimizer = sloppy()
    blunder(model, optimizer, 15)
    assert hooks_on(model.cut)
    torch.save(model, file := io.BytesIO())
    assert b"pymonitor" not in file.getvalue()
    x = torch.randn(2, 6)
    assert_bit_identical(copy.deepcopy(model)(x), model(x))
    assert hooks_on(copy.deepcopy(model)) == 0


def test_no_graph_or_gradient_is_kept():
    optimizer = MonitoredOptimizer(adam(model := mlp()), model)
    for x, y in classes(20):
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step(loss=loss)
        loss.grad_fn.metadata["marker"] = marker = torch.zeros(1)
        references = [weakref.ref(marker), *(weakref.ref(p.grad) for p in model.parameters())]
        del loss, marker
        optimizer.zero_grad()
        assert all(reference() is None for reference in references)


def test_watched_encoder_layer_keeps_its_fast_path(monkeypatch):
    layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    model = nn.ModuleDict({"layer": layer, "spare": nn.Linear(1, 1)})
    optimizer = MonitoredOptimizer(adam(model), model)
    for _ in range(15):
        descend(optimizer, layer(torch.randn(2, 3, 6))[0, 0, 0])
    assert layer._forward_pre_hooks
    monkeypatch.setattr(torch, "_transformer_encoder_layer_fwd", lambda *_: "fast")
    with torch.no_grad():
        assert layer.eval()(torch.randn(2, 3, 6)) == "fast"


@pytest.mark.slow
@pytest.mark.parametrize("gives_compiled", [True, False])
@pytest.mark.parametrize("kind", [Sloppy, regularised])
def test_nothing_is_compiled_again(kind, gives_compiled):
    graphs, model = [], kind()
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    optimizer = MonitoredOptimizer(adam(model), compiled if gives_compiled else model)
    model.eval()
    blunder(compiled, optimizer, 1)
    with torch.compiler.set_stance("fail_on_recompile"):
        blunder(compiled, optimizer, 20)
    assert len(graphs) == 1
    assert {"stale_gradients", "eval_mode"} <= of_the_loop(optimizer.findings())


def test_check_that_fails_inside_backward_costs_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(losses, "terms_of", lambda _: 1 / 0)
    model, optimizer = sloppy()
    blunder(model, optimizer, 40)
    assert caplog.text.count("stopped looking for loss_broadcast and wrong_loss_input") == 1
    assert of_the_loop(optimizer.findings()) == BLUNDERS - {"wrong_loss_input"}


def test_scripted_and_lazy_layers_stop_no_check(caplog):
    model = nn.ModuleDict({"net": torch.jit.script(regularised()), "spare": nn.LazyLinear(3)})
    optimizer = MonitoredOptimizer(adam(model), model)
    model.eval()
    for x, y in classes(20):
        descend(optimizer, F.cross_entropy(model.net(x), y))
    assert of_the_loop(optimizer.findings()) == {"eval_mode"}
    assert "stopped looking" not in caplog.text
