"""Healthy generative models, with adversarial and noisy losses."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer, lr_scheduler

from benchmarks.guards import data, models, tasks
from benchmarks.guards.case import case
from benchmarks.guards.data import crescent, noisy
from benchmarks.guards.harness import GuardedStep, Run
from benchmarks.guards.loops import adamw, cosine, evaluate, fit
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import Rows, digit_classes, perceptron
from benchmarks.guards.training import adam, flow_loss, perplexity, using


def _real_points(count: int) -> Tensor:
    """A bent cloud, well away from where a new generator puts its points."""
    along, across = torch.randn(2, count)
    return torch.stack([2 + along, 0.4 * along.square() + 0.2 * across - 2], dim=1)


@torch.no_grad()
def _sliced_wasserstein(generator: nn.Module) -> float:
    angles = torch.arange(16) * torch.pi / 16
    directions = torch.stack([angles.cos(), angles.sin()])
    clouds = generator(torch.randn(2000, 4)), _real_points(2000)
    fake, real = ((points @ directions).sort(dim=0).values for points in clouds)
    return (fake - real).abs().mean().item()


def _adversarial_adam(model: nn.Module, rate: float) -> Optimizer:
    return torch.optim.Adam(model.parameters(), rate, betas=(0.5, 0.99), fused=True)


def _adversaries(
    run: Run, generator: nn.Module, critic: nn.Module, rounds: int
) -> tuple[GuardedStep, GuardedStep, list[lr_scheduler.LambdaLR]]:
    optimizers = _adversarial_adam(generator, 4e-3), _adversarial_adam(critic, 0.02)
    generator_step, critic_step = map(run.guarded, (generator, critic), optimizers)
    schedulers = [lr_scheduler.LambdaLR(optimizer, cosine(rounds)) for optimizer in optimizers]
    return generator_step, critic_step, schedulers


@case()
def gan(run: Run) -> float:
    """A GAN with the non-saturating loss, and a guard on each player"""
    generator, critic = perceptron(4, 32, 2), perceptron(2, 32, 1)
    generator_step, critic_step, schedulers = _adversaries(run, generator, critic, rounds=180)
    for _ in range(180):
        fake = generator(torch.randn(64, 4))
        fake_scores, real_scores = critic(torch.cat([fake.detach(), _real_points(64)])).chunk(2)
        critic_step((functional.softplus(fake_scores) + functional.softplus(-real_scores)).mean())
        generator_step(functional.softplus(-critic(fake)).mean())
        for scheduler in schedulers:
            scheduler.step()
    return _sliced_wasserstein(generator)


@case()
def lazy_wgan(run: Run) -> float:
    """WGAN-GP whose penalty comes on every eighth step, at eight times the weight"""
    generator, critic = perceptron(4, 32, 2), perceptron(2, 32, 1)
    generator_step, critic_step, schedulers = _adversaries(run, generator, critic, rounds=130)
    for index in range(260):
        fake, real = generator(torch.randn(64, 4)), _real_points(64)
        fake_scores, real_scores = critic(torch.cat([fake.detach(), real])).chunk(2)
        loss = (fake_scores - real_scores).mean()
        if index % 8 == 0:
            between = real.lerp(fake.detach(), torch.rand(64, 1)).requires_grad_()
            (slopes,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
            loss = loss + 8 * (slopes.norm(dim=1) - 1).relu().square().mean()
        critic_step(loss)
        if index % 2:
            generator_step(-critic(fake).mean())
            for scheduler in schedulers:
                scheduler.step()
    return _sliced_wasserstein(generator)


@case()
def vae(run: Run) -> float:
    """A VAE that learns its noise level, with a KL weight that drops to zero in cycles"""
    train, test = tasks.digit_classes()
    encoder, decoder = perceptron(64, 48, 12), perceptron(6, 48, 64)
    model = nn.ModuleList([encoder, decoder])
    model.log_noise = nn.Parameter(torch.zeros(()))

    def negative_elbo(model: nn.Module, rows: Rows, kl_weight: float = 1) -> Tensor:
        mean, log_spread = encoder(rows.inputs).chunk(2, dim=1)
        spread = log_spread.exp()
        residuals = decoder(mean + spread * torch.randn_like(mean)) - rows.inputs
        misfit = (residuals / model.log_noise.exp()).square() / 2 + model.log_noise + 0.919
        divergence = (mean.square() + spread.square() - 1) / 2 - log_spread
        return (misfit.sum() + kl_weight * divergence.sum()) / len(rows)

    step = run.guarded(model, adamw(model, 0.01))
    for index, rows in enumerate(train.shuffled_batches(210)):
        step(negative_elbo(model, rows, kl_weight=min(1, index % 70 / 35)))
    return evaluate(model, test, negative_elbo)


@case()
def diffusion(run: Run) -> float:
    """A denoiser with one noise level a batch, whose loss is weighted by signal over noise"""
    train, test = tasks.digit_classes()

    def weighted_error(model: nn.Module, rows: Rows, levels: int = 1) -> Tensor:
        noise = torch.empty(levels, 1).uniform_(-3, 0.5).exp().expand(len(rows), 1)
        clean = rows.inputs - 0.3
        noisy = (clean + noise * torch.randn_like(clean)) / (noise.square() + 0.15).sqrt()
        denoised = model(torch.cat([noisy, noise.log() / 4], dim=1))
        return ((denoised - clean) / noise).square().mean()

    model = perceptron(65, 96, 64, activation=nn.SiLU)
    fit(run, model, adamw(model, 5e-3), train.shuffled_batches(280), weighted_error, cosine(280))
    return evaluate(model, test, lambda model, rows: weighted_error(model, rows, len(rows)))


@case()
def velocity_field(run: Run) -> float:
    """Flow matching from noise to a crescent, under NAdam"""

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        noise, time = torch.randn_like(rows.inputs), torch.rand(len(rows), 1)
        between = torch.cat([noise.lerp(rows.inputs, time), 4 * time - 2], dim=1)
        return functional.mse_loss(model(between), rows.inputs - noise)

    train, test = data.crescent()
    model = perceptron(3, 64, 64, 2, activation=nn.SiLU)
    nadam, batches = using(torch.optim.NAdam), train.shuffled_batches(600, 100)
    return Recipe(model, nadam, 0.01, batches, test[torch.arange(20000) % 2000], loss).train(run)


@case()
def crescent_flow(run: Run) -> float:
    """A normalising flow under Adam, whose loss ends below zero"""
    train, test = data.crescent()
    model, batches = models.CouplingFlow(3), train.shuffled_batches(450, 100)
    metric = perplexity(flow_loss)
    return Recipe(model, adam, 8e-3, batches, test, flow_loss, metric, warm_up=20).train(run)


@case(is_held_out=True)
def digits_summed_elbo(run: Run) -> float:
    """A variational autoencoder under Adamax, with its loss summed over the pixels"""

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        mean, log_variance = model[0](rows.inputs).chunk(2, dim=1)
        logits = model[1](noisy(mean, (log_variance / 2).exp()))
        error = functional.binary_cross_entropy_with_logits(logits, rows.inputs, reduction="sum")
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        return (error + divergence) / len(rows)

    train, test = digit_classes()
    model = nn.ModuleList([perceptron(64, 48, 10), perceptron(5, 48, 64)])
    batches = train.shuffled_batches(600, 40)
    return Recipe(model, using(torch.optim.Adamax), 0.015, batches, test, loss).train(run)


@case(is_held_out=True)
def crescent_flow_matching(run: Run) -> float:
    """AdamW learns the velocities that carry noise to a crescent"""

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        start, time = torch.randn_like(rows.inputs), torch.rand(len(rows), 1)
        end = 3 * rows.inputs
        return functional.mse_loss(model(torch.cat([start.lerp(end, time), time], 1)), end - start)

    train, test = crescent()
    model, batches = perceptron(3, 48, 48, 2, activation=nn.SiLU), train.shuffled_batches(900, 96)
    test = test[torch.arange(len(test)).repeat(10)]
    return Recipe(model, adamw, 0.01, batches, test, loss).train(run)
