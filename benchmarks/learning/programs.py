"""Small programs that do not learn for one known reason, and healthy ones whose loss is flat."""

import torch
from torch import nn
from torch.nn import functional as F

from pymonitor import MonitoredOptimizer

STEPS, BATCH = 300, 32


class Rounded(nn.Module):
    def forward(self, x):
        return x.round()


class MeanOverTokens(nn.Module):
    def forward(self, x):
        return x.mean(1)


def classes_of(scores):
    return (scores + 0.2 * torch.randn_like(scores)).argmax(1)


def mlp():
    inputs = torch.randn(8192, 20)
    layers = [nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)]
    return layers, inputs, classes_of(inputs @ torch.randn(20, 10)), F.cross_entropy


def cnn():
    labels = torch.randint(5, (4096,))
    inputs = torch.randn(5, 2, 8, 8)[labels] + 2 * torch.randn(4096, 2, 8, 8)
    body = [nn.Conv2d(2, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3, stride=2), nn.ReLU(), nn.Flatten()]
    return [*body, nn.Linear(32, 5)], inputs, labels, F.cross_entropy


def transformer():
    tokens = torch.randint(24, (4096, 6))
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True, norm_first=True)
    head = [nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)]
    labels = classes_of(torch.randn(24, 4)[tokens].sum(1))
    return [nn.Embedding(24, 16), layer, MeanOverTokens(), *head], tokens, labels, F.cross_entropy


def regression():
    inputs = torch.randn(8192, 12)
    targets = 3 + (inputs[:, :4].sum(1, keepdim=True) / 2).sin() + 0.1 * torch.randn(8192, 1)
    layers = [nn.Linear(12, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 1)]
    return layers, inputs, targets, F.mse_loss


def recurrent():
    class Last(nn.Module):
        def forward(self, outputs):
            return outputs[0][:, -1]

    inputs = torch.randn(4096, 5, 4)
    targets = (inputs[:, :, :1].sum(1) + inputs[:, -1, 1:2] > 1).float()
    head = [nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 1)]
    layers = [nn.GRU(4, 16, batch_first=True), Last(), *head]
    return layers, inputs, targets, F.binary_cross_entropy_with_logits


def language_model():
    class ClassesFirst(nn.Module):
        def forward(self, scores):
            return scores.transpose(1, 2)

    tokens = torch.multinomial(1 / torch.arange(1.0, 61), 4096 * 6, True).view(4096, 6)
    following = torch.randperm(60)[tokens].where(torch.rand(4096, 6) < 0.7, tokens.roll(1, 0))
    body = [nn.Embedding(60, 24), nn.Linear(24, 48), nn.ReLU(), nn.Linear(48, 60), ClassesFirst()]
    return body, tokens, following, F.cross_entropy


# The thresholds were chosen on the first three. benchmarks/README.md has the others' first try.
MODELS = {
    "shaping": (mlp, cnn, transformer),
    "held out": (regression, recurrent, language_model),
}
OPTIMIZERS = {
    "AdamW": (3e-3, torch.optim.AdamW),
    "SGD": (3e-2, lambda params, lr: torch.optim.SGD(params, lr, momentum=0.9)),
}
RATES = {"rate_too_low": 1e-4, "rate_too_high": 300}
CAUSES = (*RATES, "no_signal", "dead_units", "no_gradient")


def train(make, optimizer_name, cause, seed, log_dir=None):
    """`cause` is `None` for the healthy program."""
    torch.manual_seed(seed)
    layers, inputs, targets, loss_of = make()
    last_relu = max(place for place, layer in enumerate(layers) if isinstance(layer, nn.ReLU))
    if cause == "no_signal":
        targets = targets[torch.randperm(len(targets))]
    elif cause == "dead_units":
        nn.init.constant_(layers[last_relu - 1].bias, -20)
    elif cause == "no_gradient":
        layers[last_relu] = nn.Sequential(nn.Sigmoid(), nn.Hardtanh(0.9, 1.0), Rounded())
    model, (rate, make_optimizer) = nn.Sequential(*layers), OPTIMIZERS[optimizer_name]
    inner = make_optimizer(model.parameters(), rate * RATES.get(cause, 1))
    with MonitoredOptimizer(inner, model, log_dir=log_dir) as optimizer:
        for rows in torch.randint(len(inputs), (STEPS, BATCH)):
            step(optimizer, loss_of(model(inputs[rows]), targets[rows]))
        return optimizer.findings()


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step(loss=loss)


def _continued(model, loss_on_a_batch, rate, log_dir):
    """Trains unwatched until the loss is flat, and then goes on under the wrapper."""
    first = torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in range(2 * STEPS):
        first.zero_grad()
        loss_on_a_batch().backward()
        first.step()
    inner = torch.optim.AdamW(model.parameters(), rate)
    with MonitoredOptimizer(inner, model, log_dir=log_dir) as optimizer:
        for _ in range(STEPS):
            step(optimizer, loss_on_a_batch())
        return optimizer.findings()


def converged(seed, log_dir=None):
    torch.manual_seed(seed)
    layers, inputs, labels, _ = mlp()
    labels = labels.where(torch.rand(len(labels)) < 0.7, labels.roll(1))
    model = nn.Sequential(*layers)

    def loss():
        rows = torch.randint(len(inputs), (BATCH,))
        return F.cross_entropy(model(inputs[rows]), labels[rows])

    return _continued(model, loss, 1e-5, log_dir)


def diffusion_fine_tune(seed, log_dir=None, loss_of=F.mse_loss):
    torch.manual_seed(seed)
    model, basis = nn.Sequential(nn.Linear(9, 64), nn.SiLU(), nn.Linear(64, 8)), torch.randn(3, 8)

    def loss():
        level, noise = torch.rand(8, 1), torch.randn(8, 8)
        noisy = (1 - level).sqrt() * (torch.randn(8, 3) @ basis) + level.sqrt() * noise
        return loss_of(model(torch.cat([noisy, level], 1)), noise)

    return _continued(model, loss, 1e-6, log_dir)


def diffusion_with_its_own_loss(seed, log_dir=None):
    return diffusion_fine_tune(seed, log_dir, lambda a, b: (a - b).square().mean())


def grpo(seed, log_dir=None):
    """Its loss is 0 on every step, and its gradient is not."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(12, 16), nn.Tanh(), nn.Linear(16, 12))
    inner = torch.optim.AdamW(model.parameters(), 1e-3)
    with MonitoredOptimizer(inner, model, log_dir=log_dir) as optimizer:
        for prompts in torch.randint(12, (STEPS, 4)):
            scores = model(prompts.repeat_interleave(8))
            answers = torch.multinomial(scores.softmax(1), 1)[:, 0]
            rewards = (answers.view(4, 8) == prompts[:, None]).float()
            advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
            surprise = F.cross_entropy(scores, answers, reduction="none")
            step(optimizer, -((surprise.detach() - surprise).exp() * advantages.flatten()).mean())
        return optimizer.findings()


FLAT_AND_HEALTHY = (converged, diffusion_fine_tune, diffusion_with_its_own_loss, grpo)
