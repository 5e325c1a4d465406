"""Gradients that are never cleared, and correct ways to clear, accumulate and assign them."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam

from benchmarks.loops.harness import correct, mistaken, mistaken_early_and_late, one_rank
from benchmarks.loops.parts import (
    ALLOWED_STEPS,
    STEPS,
    adam,
    classes,
    descend,
    from_onset,
    mlp,
    regularised,
    values,
)
from benchmarks.loops.trainers import train_with_lightning


@mistaken_early_and_late("zero_grad")
def no_zero_grad(wrap, onset):
    optimizer = wrap(adam(model := mlp()), model)
    for is_wrong, x, y in from_onset(classes, onset):
        if not is_wrong:
            optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


@mistaken("head.bias")
def zero_grad_on_part_of_the_model(wrap):
    optimizer = wrap(adam(model := mlp()), model)
    for _, x, y in from_onset(classes):
        model.body.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


@mistaken("zero_grad", is_slow=True)
def no_zero_grad_under_ddp(wrap):
    with one_rank():
        model = nn.parallel.DistributedDataParallel(mlp(), gradient_as_bucket_view=True)
        optimizer = wrap(adam(model), model)
        for _, x, y in from_onset(classes):
            F.cross_entropy(model(x), y).backward()
            optimizer.step()


@mistaken("zero_grad", held_out_in=1)
def zero_grad_once_an_epoch_under_a_scaler(wrap):
    optimizer, scaler = wrap(adam(model := mlp()), model), torch.amp.GradScaler("cpu")
    for _ in range(2):
        optimizer.zero_grad()
        for x, y in classes(ALLOWED_STEPS // 2):
            scaler.scale(F.cross_entropy(model(x), y)).backward()
            scaler.step(optimizer)
            scaler.update()


@mistaken("group0.param4", held_out_in=1)
def temperature_that_the_model_does_not_clear(wrap):
    model, temperature = mlp(), torch.ones((), requires_grad=True)
    optimizer = wrap(Adam([*model.parameters(), temperature]), model)
    for x, y in classes(ALLOWED_STEPS):
        model.zero_grad()
        F.cross_entropy(model(x) / temperature, y).backward()
        optimizer.step()


@correct()
def accumulation_with_clipping(wrap):
    optimizer = wrap(adam(model := mlp()), model)
    for index, (x, y) in enumerate(classes(90)):
        (F.cross_entropy(model(x), y) / 3).backward()
        if index % 3 == 2:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            model.zero_grad()


@correct()
def clearing_through_data(wrap):
    optimizer = wrap(adam(model := mlp()), model)
    for x, y in classes():
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        for param in model.parameters():
            param.grad.data.zero_()


@correct()
def gradients_assigned_by_hand(wrap):
    optimizer = wrap(adam(model := mlp()), model)
    params = list(model.parameters())
    for param in params:
        param.grad = torch.zeros_like(param)
    for x, y in classes():
        gradients = torch.autograd.grad(F.cross_entropy(model(x), y), params)
        for param, gradient in zip(params, gradients, strict=True):
            param.grad.copy_(gradient)
        optimizer.step()


@correct()
def loss_scaling(wrap):
    optimizer = wrap(adam(model := mlp()), model)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
    for x, y in classes():
        optimizer.zero_grad(set_to_none=False)
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


@correct(is_slow=True)
def ddp_with_bucket_views(wrap):
    with one_rank():
        model = nn.parallel.DistributedDataParallel(mlp(), gradient_as_bucket_view=True)
        optimizer = wrap(adam(model), model)
        for x, y in classes():
            optimizer.zero_grad(set_to_none=False)
            with model.no_sync():
                F.cross_entropy(model(-x), y).backward()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()


@correct()
def gan_with_two_wrappers(wrap):
    nets = nn.ModuleDict({"generator": mlp(6), "critic": mlp(1)})
    generate, judge = nets.values()
    for_generator, for_critic = wrap(adam(generate), nets), wrap(adam(judge), nets)
    real, fake = torch.ones(8, 1), torch.zeros(8, 1)
    for x, _ in classes():
        made = generate(torch.randn(8, 6))
        for_critic.zero_grad(set_to_none=False)
        F.binary_cross_entropy_with_logits(judge(x), real).backward()
        F.binary_cross_entropy_with_logits(judge(made.detach()), fake).backward()
        for_critic.step()
        descend(for_generator, F.binary_cross_entropy_with_logits(judge(made), real))


@correct(held_out_in=1)
def maml(wrap):
    optimizer = wrap(adam(model := mlp(1)), model)
    for x, y in values():
        params = dict(model.named_parameters())
        slopes = torch.autograd.grad(
            F.mse_loss(model(x), y[:, None]), [*params.values()], create_graph=True
        )
        fast = {name: p - 0.1 * g for (name, p), g in zip(params.items(), slopes, strict=True)}
        descend(optimizer, F.mse_loss(torch.func.functional_call(model, fast, -x), -y[:, None]))


@correct(held_out_in=1)
def adversarial_training(wrap):
    optimizer = wrap(adam(model := regularised()), model)
    for x, y in classes():
        model.eval()
        F.cross_entropy(model(x.requires_grad_()), y).backward()
        model.train()
        for param in model.parameters():
            param.grad.data.fill_(0)
        F.cross_entropy(model(x.detach() + 0.1 * x.grad.sign()), y).backward()
        optimizer.step()


@correct(held_out_in=2)
def sharpness_aware_minimisation(wrap):
    optimizer = wrap(SGD((model := regularised()).parameters(), 0.05, momentum=0.9), model)
    for x, y in classes():
        F.cross_entropy(model(x), y).backward()
        nudges = [0.05 * param.grad for param in model.parameters()]
        for param, nudge in zip(model.parameters(), nudges, strict=True):
            param.data += nudge
        model.zero_grad(set_to_none=False)
        F.cross_entropy(model(x), y).backward()
        for param, nudge in zip(model.parameters(), nudges, strict=True):
            param.data -= nudge
        optimizer.step()
        model.zero_grad(set_to_none=False)


@correct(held_out_in=2)
def physics_informed_network_with_a_closure(wrap):
    optimizer = wrap(adam(model := mlp(1, 1)), model)
    t = torch.linspace(0, 1, 12)[:, None].requires_grad_()

    def closure():
        optimizer.zero_grad()
        (slope,) = torch.autograd.grad((u := model(t)).sum(), t, create_graph=True)
        (loss := (slope + u).square().mean() + (u[0] - 1).square().sum()).backward()
        return loss

    for _ in range(40):
        optimizer.step(closure)


@correct(held_out_in=2)
def federated_averaging(wrap):
    optimizer = wrap(SGD((model := regularised()).parameters(), 0.1), model)
    for _ in range(40):
        clients = [copy.deepcopy(model) for _ in range(2)]
        for client in clients:
            for x, y in classes(2):
                descend(SGD(client.parameters(), 0.1), F.cross_entropy(client(x), y))
        for param, *copies in zip(*(m.parameters() for m in (model, *clients)), strict=True):
            param.grad = (param - torch.stack(copies).mean(0)).detach()
        optimizer.step()


@correct(held_out_in=2)
def gradient_cache_for_a_large_contrastive_batch(wrap):
    optimizer = wrap(adam(model := regularised(6)), model)
    for x, _ in classes(size=8):
        with torch.no_grad():
            codes = torch.cat([model(chunk) for chunk in x.chunk(2)])
        F.cross_entropy(codes.requires_grad_() @ x.T, torch.arange(8)).backward()
        for chunk, gradient in zip(x.chunk(2), codes.grad.chunk(2), strict=True):
            (model(chunk) * gradient).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


@correct(is_slow=True)
def lightning_gan(wrap):
    import lightning

    class Gan(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.generator, self.critic, self.automatic_optimization = mlp(6), mlp(1), False

        def training_step(self, batch):
            for optimizer, sign in zip(self.optimizers(), (-1, 1), strict=True):
                fake = self.critic(self.generator(torch.randn(8, 6)))
                optimizer.zero_grad()
                self.manual_backward(sign * (fake.mean() - self.critic(batch[0]).mean()))
                optimizer.step()

        def configure_optimizers(self):
            return adam(self.generator), adam(self.critic)

    train_with_lightning(wrap, Gan(), 2 * STEPS)


@correct(is_slow=True)
def accelerate_with_accumulation(wrap):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    model, optimizer = accelerator.prepare(model := mlp(), wrap(adam(model), model))
    for x, y in classes(4 * STEPS):
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
