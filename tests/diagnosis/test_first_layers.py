"""What real training runs are told about the layers that moved first."""

import pytest
import torch
from torch import nn, optim

from pymonitor import MonitoredOptimizer, Policy, diagnose
from pymonitor.cli import main
from tests.checks.curve.networks import network, train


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


def test_bias_whose_first_updates_were_tiny_by_chance_is_not_blamed():
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 1)
    with MonitoredOptimizer(torch.optim.SGD(model.parameters(), 0.002), model) as optimizer:
        for x in torch.randn(100, 16, 8):
            (loss := (model(x) - x.sum(1, keepdim=True)).square().mean()).backward()
            optimizer.step(loss=loss)
            optimizer.zero_grad()
    assert not any(finding.evidence.get("layers") for finding in optimizer.findings())
