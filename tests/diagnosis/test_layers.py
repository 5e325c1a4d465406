"""What real training runs are told about their layers."""

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F

from pymonitor import MonitoredOptimizer, Policy, diagnose
from pymonitor.cli import main
from tests.support import codes, only


def network(layers=4, activation=nn.ReLU, dtype=torch.float32):
    hidden = [part for _ in range(layers - 1) for part in (nn.Linear(16, 16), activation())]
    return nn.Sequential(*hidden, nn.Linear(16, 4)).to(dtype)


def train(model, inner, steps, before_step=lambda step: None, has_task=True, **arguments):
    with MonitoredOptimizer(inner, model, **arguments) as optimizer:
        for step in range(steps):
            before_step(step)
            inputs = torch.randn(64, 16)
            labels = inputs[:, :4].argmax(1) if has_task else torch.randint(4, (64,))
            loss = F.cross_entropy(model(inputs.to(model[0].weight.dtype)).float(), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step(loss=loss)
    return optimizer.findings()


def first_rise(findings):
    return next(f for f in findings if f.code in ("loss_spike", "divergence"))


def with_rates_raised(layers, **arguments):
    model = network()
    inner = optim.Adam([{"params": layer.parameters()} for layer in model[::2]], 3e-3)

    def raise_rates(step):
        for layer in layers if step == 130 else ():
            inner.param_groups[layer]["lr"] *= 500

    return train(model, inner, 205, raise_rates, **arguments)


@pytest.mark.parametrize("layer", [0, 2])
def test_layer_whose_rate_is_raised_is_named_live_and_from_the_log(layer, tmp_path, capsys):
    finding = first_rise(with_rates_raised([layer], log_dir=tmp_path))
    assert finding.evidence["layers"][0].startswith(f"{2 * layer}.")
    assert finding.evidence["layers"][0] in finding.message
    assert first_rise(diagnose(tmp_path)) == finding
    main(["report", str(tmp_path)])
    assert f"Look at {finding.evidence['layers'][0]}, which" in capsys.readouterr().out


def test_no_layer_is_blamed_when_every_rate_is_raised():
    assert not first_rise(with_rates_raised(range(4))).evidence.get("layers")


class Residual(nn.TransformerEncoderLayer):
    def __init__(self):
        super().__init__(16, 1, 16, dropout=0, norm_first=True)

    def forward(self, inputs):
        return super().forward(inputs[None])[0]


@pytest.mark.parametrize("make", [network, lambda: network(2, Residual)])
def test_no_layer_is_blamed_for_a_batch_of_large_inputs(make):
    model, scale = make(), torch.ones(())
    model.register_forward_pre_hook(lambda _, inputs: scale * inputs[0])
    inner = optim.Adam(model.parameters(), 3e-3)
    findings = train(model, inner, 130, lambda step: scale.fill_(-100 if step == 110 else 1))
    assert first_rise(findings).evidence["layers"] == []


def test_layers_that_only_follow_a_changed_one_are_not_named():
    model = network()

    def enlarge(step):
        for layer, factor in ((model[2], 300), (model[4], 2.5)) if step == 130 else ():
            layer.weight.data *= factor

    finding = first_rise(train(model, optim.Adam(model.parameters(), 3e-3), 205, enlarge))
    assert finding.evidence["layers"] == ["2.weight"]
    assert "does not show" not in finding.message


def test_gradient_that_precedes_the_rise_is_named():
    model, factor = network(), torch.ones(())
    model[2].weight.register_hook(lambda gradient: factor * gradient)
    inner, policy = optim.SGD(model.parameters(), 0.3), Policy(on_spike="log")
    findings = train(
        model, inner, 180, lambda step: factor.fill_(1000 if step == 150 else 1), policy=policy
    )
    # The last layer has more than doubled since the start, and that is not a sign.
    evidence = first_rise(f for f in findings if f.step >= 150).evidence
    assert (evidence["layers"], evidence["layers_step"]) == (["2.weight"], 150)


def test_vanishing_gradient_is_placed():
    model = network(12, nn.Sigmoid)
    finding = only(train(model, optim.SGD(model.parameters(), 0.01), 60), "dead_run")
    norms = {name: layer.weight.grad.norm() for name, layer in model[::2].named_children()}
    dead, alive = finding.evidence["last_dead_layer"], finding.evidence["first_live_layer"]
    assert (finding.severity, int(alive) - int(dead)) == ("warning", 2)
    assert norms[dead] < 1e-3 * norms["22"]


@pytest.mark.parametrize(("steps", "decay"), [(60, 0), (210, 1e-3)])
def test_dead_units_are_placed(steps, decay):
    model = network(5)
    nn.init.constant_(model[4].bias, -50)
    inner = optim.Adam(model.parameters(), weight_decay=decay)
    finding = only(train(model, inner, steps), "dead_run")
    assert "between layers 4 and 6: it is exactly 0" in finding.message


def test_flat_loss_with_a_sound_gradient_is_not_a_dead_run():
    model = network(5)
    findings = train(model, optim.Adam(model.parameters()), 60, has_task=False)
    assert "dead_run" not in codes(findings)


def test_head_that_starts_at_zero_is_not_a_dead_run():
    model = network(5)
    nn.init.zeros_(model[-1].weight)
    findings = train(model, optim.Adam(model.parameters(), 1e-6), 110)
    assert "dead_run" not in codes(findings)


def test_layers_that_sit_out_the_measured_steps_are_not_dead():
    model, factor = network(5), torch.ones(())
    for param in model[:4].parameters():
        param.register_hook(lambda gradient: factor * gradient)
    inner = optim.Adam(model.parameters(), 1e-5)
    findings = train(model, inner, 110, lambda step: factor.fill_(step % 2))
    assert "dead_run" not in codes(findings)


@pytest.mark.parametrize(
    ("dtype", "rate", "is_lost"),
    [
        (torch.bfloat16, lambda step: 1e-5, True),
        (torch.float32, lambda step: 1e-11, True),
        (torch.float32, lambda step: 1e-6, False),
        (torch.bfloat16, lambda step: 3e-3, False),
        (torch.bfloat16, lambda step: 3e-3 * step / 2000, False),
        (torch.bfloat16, lambda step: 3e-3 * 0.7**step, False),
    ],
    ids=["bfloat16", "absurd rate", "float32", "high rate", "warm-up", "decay"],
)
def test_updates_are_lost_only_at_a_steady_rate_below_the_precision(dtype, rate, is_lost):
    model = network(dtype=dtype)
    inner = optim.Adam(model.parameters())
    findings = train(model, inner, 32, lambda step: inner.param_groups[0].update(lr=rate(step)))
    lost = [f.evidence["dtype"] for f in findings if f.code == "lost_updates"]
    assert lost == [str(dtype).removeprefix("torch.")] * is_lost


def test_lost_updates_are_found_in_one_of_several_optimizers():
    model = network(dtype=torch.bfloat16)
    inner = [optim.SGD(model[:2].parameters(), 1e-5), optim.Adam(model[2:].parameters(), 1e-5)]
    assert "lost_updates" in codes(train(model, inner, 3))
