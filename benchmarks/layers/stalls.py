"""Runs whose loss stays flat. Only those whose gradient really dies should be told so."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from benchmarks.layers.networks import CLASSES, mlp, transformer
from pymonitor import Finding, MonitoredOptimizer

# A model, its learning rate, and its loss at a step.
Run = tuple[nn.Module, float, Callable[[int], Tensor]]
_WIDTH = 24


def _classifying(
    model: nn.Module, rate: float, forward: Callable[..., Tensor] | None = None
) -> Run:
    def loss_at(step: int) -> Tensor:
        inputs = torch.randn(64, _WIDTH)
        scores = forward(inputs, step) if forward else model(inputs)
        return nn.functional.cross_entropy(scores, inputs[:, :CLASSES].argmax(1))

    return model, rate, loss_at


def _stack(depth: int, activation: Callable[[], nn.Module]) -> nn.Sequential:
    hidden = [part for _ in range(depth) for part in (nn.Linear(_WIDTH, _WIDTH), activation())]
    return nn.Sequential(*hidden, nn.Linear(_WIDTH, CLASSES))


def deep_sigmoids() -> Run:
    return _classifying(_stack(16, nn.Sigmoid), 1e-3)


def deep_relus_with_no_residuals() -> Run:
    return _classifying(_stack(30, nn.ReLU), 1e-4)


def dead_relus() -> Run:
    model = _stack(4, nn.ReLU)
    nn.init.constant_(model[4].bias, -30)
    return _classifying(model, 1e-3)


def saturated_tanh() -> Run:
    model = _stack(4, nn.Tanh)
    nn.init.constant_(model[2].bias, 30)
    return _classifying(model, 1e-3)


def rounding_between_layers() -> Run:
    model = _stack(4, nn.ReLU)
    return _classifying(model, 1e-5, lambda x, _: model[4:](model[:4](x).round()))


def random_labels() -> Run:
    model = mlp().model
    return _classifying(model, 1e-3, lambda x, _: model(torch.randn_like(x)))


def very_low_rate() -> Run:
    task = transformer()
    return task.model, 1e-6, lambda _: task.loss()


def head_that_starts_at_zero() -> Run:
    model = _stack(4, nn.ReLU)
    nn.init.zeros_(model[-1].weight)
    return _classifying(model, 1e-6)


def low_rank_adapters() -> Run:
    model = _stack(4, nn.Tanh).requires_grad_(False)
    for layer in model[:-1:2]:
        layer.down, layer.up = nn.Linear(_WIDTH, 2, False), nn.Linear(2, _WIDTH, False)
        nn.init.zeros_(layer.up.weight)
        layer.register_forward_hook(lambda own, inputs, out: out + own.up(own.down(*inputs)))
    return _classifying(model, 1e-5)


def branches_scaled_by_a_millionth() -> Run:
    blocks, head = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH) for _ in range(4)), _stack(0, nn.ReLU)
    for block in blocks:
        block.scale = nn.Parameter(torch.full((_WIDTH,), 1e-6))

    def forward(hidden: Tensor, _: int) -> Tensor:
        for block in blocks:
            hidden = hidden + block.scale * block(hidden).relu()
        return head(hidden)

    return _classifying(nn.ModuleList([blocks, head]), 1e-6, forward)


def experts_that_take_turns() -> Run:
    experts = nn.ModuleList(_stack(1, nn.ReLU) for _ in range(4))

    def forward(inputs: Tensor, step: int) -> Tensor:
        return sum((n == (step + 3) % 4) * expert(inputs) for n, expert in enumerate(experts))

    return _classifying(experts, 1e-6, forward)


def head_that_is_trained_first() -> Run:
    model = _stack(4, nn.ReLU)
    return _classifying(model, 1e-5, lambda x, _: model[-1](model[:-1](x).detach()))


def branch_whose_loss_is_off() -> Run:
    branches = nn.ModuleList(_stack(2, nn.ReLU) for _ in range(2))
    return _classifying(branches, 1e-5, lambda x, _: 0 * branches[0](x) + branches[1](x))


DYING = (
    *(deep_sigmoids, deep_relus_with_no_residuals, dead_relus, saturated_tanh),
    rounding_between_layers,
)
SOUND = (
    *(random_labels, very_low_rate, head_that_starts_at_zero, low_rank_adapters),
    *(branches_scaled_by_a_millionth, experts_that_take_turns, head_that_is_trained_first),
    branch_whose_loss_is_off,
)


def _says_it_dies(finding: Finding) -> bool:
    is_the_cause = finding.evidence.get("cause") in ("no_gradient", "dead_units")
    return finding.code == "dead_run" or (finding.code == "not_learning" and is_the_cause)


def _is_told(make: Callable[[], Run], seed: int) -> bool:
    """At any time during the run."""
    torch.manual_seed(seed)
    model, rate, loss_at = make()
    inner = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate)
    with MonitoredOptimizer(inner, model) as optimizer:
        for step in range(1, 241):
            optimizer.zero_grad()
            (loss := loss_at(step - 1)).backward()
            optimizer.step(loss=loss)
            if step % 60 == 0 and any(map(_says_it_dies, optimizer.findings())):
                return True
    return False


def rows(seeds: list[int]) -> Iterator[str]:
    yield "| Flat runs | Runs | Told that the gradient dies | Wrong in |\n|---|---|---|---|"
    for title, makers in (("The gradient dies", DYING), ("The gradient is sound", SOUND)):
        told = [(make.__name__, _is_told(make, seed)) for make in makers for seed in seeds]
        wrong = dict.fromkeys(name for name, is_told in told if is_told != (makers is DYING))
        count = sum(is_told for _, is_told in told)
        yield f"| {title} | {len(told)} | {count} | {', '.join(wrong)} |"
