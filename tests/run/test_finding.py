"""How the model, the loss, the loader and the line are found."""

import copy
import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from pymonitor import MonitoredOptimizer
from pymonitor.model.search import find_model
from tests.run.programs import (
    BAD_SAMPLE,
    loss_on,
    make_data,
    make_loader,
    make_network,
    nan_data,
    watch,
    watch_unchanged,
)
from tests.support import codes, only

pytestmark = pytest.mark.on_both_threads


def start(network=make_network):
    model = network()
    return model, torch.optim.SGD(model.parameters(), 0.01)


def train_step(model, optimizer, batch):
    optimizer.zero_grad()
    loss_on(model, batch).backward()
    optimizer.step()


def test_model_is_the_outermost_module_even_if_copied():
    model = copy.deepcopy(nn.ModuleDict({"body": make_network(), "head": nn.Linear(1, 1)}))
    assert find_model(list(model["head"].parameters())) is model
    assert find_model([torch.ones(1)]) is None


def test_separate_networks_are_named_by_class_in_the_optimizers_order():
    networks = [nn.Linear(1, 1), nn.Embedding(1, 1), nn.Linear(1, 1)]
    model = find_model([param for network in networks for param in network.parameters()])
    assert dict(model.items()) == dict(
        zip(["Linear0", "Embedding", "Linear1"], networks, strict=True)
    )


@pytest.mark.parametrize("set_to_none", [False, True])
def test_accumulated_losses_are_added_and_discarded_ones_are_not(tmp_path, set_to_none):
    def program():
        (model, optimizer), losses = start(lambda: nn.Linear(4, 1)), []
        for batch in make_loader(math.nan, sampler=range(4, 32)):
            (loss := loss_on(model, batch) / 2).backward()
            if loss.isnan():
                optimizer.zero_grad(set_to_none)
                continue
            nn.utils.clip_grad_norm_(model.parameters(), 100.0)
            losses.append(loss.item())
            if len(losses) % 2 == 0:
                optimizer.step()
                optimizer.zero_grad(set_to_none)
        return losses

    run = watch_unchanged(program, tmp_path, guards=True)
    assert run.column("loss") == [sum(run.result[n : n + 2]) for n in (0, 2, 4)]
    assert run.column("batches") == [2, 2, 2]
    assert run.column("samples") == [8, 8, 8]


@pytest.mark.parametrize("steps_together", [False, True])
def test_each_optimizer_of_a_gan_gets_its_own_loss(tmp_path, steps_together):
    def program():
        (critic, for_critic), (maker, for_maker) = start(), start(lambda: nn.Linear(2, 4))
        losses = []
        for real, _ in make_loader():
            for_maker.zero_grad()
            (fooling := -critic(fake := maker(torch.randn(4, 2))).square().mean()).backward()
            if not steps_together:
                for_maker.step()
            for_critic.zero_grad()
            (on_real := critic(real).square().mean()).backward(torch.tensor(-1.0))
            (on_fake := critic(fake.detach()).square().mean()).backward()
            if steps_together:
                for_maker.step()
            for_critic.step()
            losses.append((fooling.item(), on_fake.item() - on_real.item()))
        return losses

    run = watch_unchanged(program, tmp_path)
    assert (
        list(zip(run.column("loss"), run.column("loss", "optimizer1"), strict=True)) == run.result
    )
    assert run.column("samples") == run.column("samples", "optimizer1") == [4] * 10


def test_optimizers_that_split_a_model_share_the_loss(tmp_path):
    def program():
        model, losses = make_network(), []
        optimizers = [torch.optim.SGD(part.parameters()) for part in (model[:2], model[2:])]
        for batch in make_loader():
            model.zero_grad()
            inputs = batch[0].requires_grad_()
            loss = functional.mse_loss(checkpoint(model, inputs, use_reentrant=True), batch[1])
            loss.backward()
            losses.append(loss.item())
            for optimizer in optimizers:
                optimizer.step()
        return losses

    run = watch_unchanged(program, tmp_path)
    assert run.column("loss") == run.column("loss", "optimizer1") == run.result


def test_master_weights_get_the_loss_of_their_model(tmp_path):
    def program():
        model = nn.Linear(4, 1, bias=False)
        optimizer = torch.optim.SGD([master := model.weight.detach().double()])
        (loss := loss_on(model, next(iter(make_loader())))).backward()
        master.grad = model.weight.grad.double()
        optimizer.step()
        return [loss.item()]

    run = watch_unchanged(program, tmp_path)
    assert run.column("loss") == run.result


def test_optimizer_that_is_made_after_the_first_backward_pass_gets_the_later_losses(tmp_path):
    def program():
        model, optimizer, losses = nn.Linear(4, 1), None, []
        for batch in make_loader():
            (loss := loss_on(model, batch)).backward()
            optimizer = optimizer or torch.optim.SGD(model.parameters())
            optimizer.step(), optimizer.zero_grad(), losses.append(loss.item())
        return losses

    run = watch_unchanged(program, tmp_path)
    assert run.column("loss") == [None, *run.result[1:]]
    assert "cannot tell which tensor" not in run.said


def test_optimizer_of_one_part_is_announced_with_that_part(tmp_path):
    def program():
        agent = nn.ModuleDict({"actor": make_network(), "critic": make_network()})
        for part in agent.values():
            train_step(part, torch.optim.SGD(part.parameters()), make_data().tensors)

    said = watch(program, tmp_path).said
    assert "watching SGD on ModuleDict.actor," in said
    assert "watching SGD on ModuleDict.critic," in said
    assert said.count("cannot tell which loader") == 1


def test_optimizer_of_two_models_is_announced_with_both(tmp_path):
    def program():
        first, second = nn.Linear(2, 2), nn.Linear(2, 1)
        optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()])
        second(first(torch.ones(2))).sum().backward()
        optimizer.step()

    assert "watching SGD on Linear0, Linear1," in watch(program, tmp_path).said


def test_findings_advise_no_call_on_a_wrapper_that_the_program_lacks(tmp_path):
    def collate(samples):
        return torch.utils.data.default_collate(samples[::-1])

    run = watch(lambda: nan_data(collate_fn=collate), tmp_path)
    assert "the loader drew the indices 20, 21, 22, 23" in run.said
    assert "findings(" not in run.said


@pytest.mark.parametrize("way", ["vector", "grad"])
def test_unknown_loss_is_admitted(tmp_path, way):
    def program():
        model, optimizer = start(lambda: nn.Linear(4, 1, bias=False))
        for inputs, _ in make_loader():
            if way == "vector":
                optimizer.zero_grad()
                model(inputs).backward(torch.ones(4, 1))
            else:
                (model.weight.grad,) = torch.autograd.grad(model(inputs).sum(), model.weight)
            optimizer.step()

    run = watch(program, tmp_path)
    assert run.said.count("cannot tell which tensor is the loss") == 1
    assert run.column("loss") == [None] * 10
    assert "wrapper" not in run.said
    assert all(run.column("grad_norm"))
    assert run.column("samples") == [4] * 10


@pytest.mark.parametrize("with_gradients", [False, True])
def test_validation_and_previews_are_not_taken_for_training(tmp_path, with_gradients):
    def program():
        model, optimizer = start()
        held_out = DataLoader(make_data(math.inf), 30)
        preview = iter(held_out)
        next(preview)
        for step, batch in enumerate(make_loader(math.nan)):
            with torch.set_grad_enabled(with_gradients):
                for _ in held_out if step % 2 else itertools.islice(held_out, step == 4):
                    pass
            train_step(model, optimizer, batch)

    run = watch(program, tmp_path, guards=True)
    assert run.column("samples") == [4] * 10
    assert "cannot tell" not in run.said
    assert only(run.findings(), "bad_samples").evidence["indices"] == [BAD_SAMPLE]


def test_two_loaders_for_one_step_are_admitted_and_nothing_is_blamed(tmp_path):
    def program():
        model, optimizer = start()
        for first, second in zip(make_loader(math.nan), make_loader(), strict=True):
            train_step(model, optimizer, [first[0] + second[0], first[1]])

    run = watch(program, tmp_path, guards=True)
    assert run.said.count("cannot tell which loader trains") == 1
    assert "inputs_are_clean" not in only(run.findings(), "nonfinite").evidence


def test_previewed_batch_is_not_blamed_for_training_on_other_data(tmp_path):
    def program():
        model, optimizer = start()
        batches, preview = list(make_loader(math.nan)), iter(make_loader())
        next(preview)
        for batch in batches:
            train_step(model, optimizer, batch)

    findings = watch(program, tmp_path, guards=True).findings()
    assert "inputs_are_clean" not in only(findings, "nonfinite").evidence


def test_program_without_a_loader_is_told_so(tmp_path):
    def program():
        model, optimizer = start()
        train_step(model, optimizer, make_data().tensors)

    run = watch(program, tmp_path)
    assert "saw no batch come from torch.utils.data.DataLoader" in run.said
    assert run.column("lr") == [[0.01]]


def test_iterator_still_looks_like_the_loaders(tmp_path):
    def program():
        class Doubling(DataLoader):
            def __iter__(self):
                return ([2 * part for part in batch] for batch in super().__iter__())

        iterator = iter(make_loader())
        assert iter(iterator) is iterator
        return len(iterator), iterator.__class__.__name__, list(Doubling(make_data(), shuffle=True))

    assert watch_unchanged(program, tmp_path).result[0] == 10


@pytest.mark.parametrize("has_loader", [False, True])
@pytest.mark.parametrize("bad_step", [0, 3])
def test_trace_names_the_line(tmp_path, has_loader, bad_step):
    def program():
        model, optimizer = start()
        batches = make_loader(sampler=range(20))
        for step, batch in enumerate(batches if has_loader else list(batches)):
            optimizer.zero_grad()
            (loss_on(model, batch) * (-1 if step == bad_step else 1)).log().backward()
            optimizer.step()
        return model

    finding = only(watch_unchanged(program, tmp_path, traces=True).findings(), "nonfinite")
    line = program.__code__.co_firstlineno + 5
    assert (finding.step, finding.evidence["op"]) == (bad_step, "log")
    assert (finding.evidence["file"], finding.evidence["line"]) == (__file__, line)


@pytest.mark.parametrize(
    "mistake",
    ["stale_gradients", "not_in_optimizer", "eval_mode", "wrong_loss_input", "lr_schedule"],
)
def test_mistakes_of_the_loop_are_found(tmp_path, mistake):
    def program():
        model = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.1), nn.Linear(6, 3))
        trained = model[2] if mistake == "not_in_optimizer" else model
        optimizer = torch.optim.SGD(trained.parameters(), 0 if mistake == "lr_schedule" else 0.01)
        model.train(mistake != "eval_mode")
        for inputs, targets in DataLoader(make_data(samples=100), 4):
            if mistake != "stale_gradients":
                optimizer.zero_grad()
            scores = model(inputs).softmax(1) if mistake == "wrong_loss_input" else model(inputs)
            functional.cross_entropy(scores, (targets[:, 0] > 0).long()).backward()
            optimizer.step()
        return model

    assert codes(watch_unchanged(program, tmp_path).findings(), "warning") == [mistake]


def test_trace_names_the_line_under_the_programs_own_wrapper(tmp_path):
    def program():
        model, inner = start()
        with MonitoredOptimizer(inner, model) as optimizer:
            for step, batch in enumerate(make_loader(sampler=range(12))):
                optimizer.zero_grad()
                (loss_on(model, batch) * (-1 if step else 1)).sqrt().backward()
                optimizer.step()
        return model.state_dict()

    run = watch_unchanged(program, tmp_path, traces=True)
    line = program.__code__.co_firstlineno + 5
    assert run.said.count(f"sqrt made NaN at {__file__}:{line}") == 1


@pytest.mark.parametrize("replaces", [False, True])
def test_gradients_that_are_edited_between_passes_keep_their_losses(tmp_path, replaces):
    def program():
        (model, optimizer), losses = start(lambda: nn.Linear(4, 1)), []
        for batch in make_loader(sampler=range(8)):
            (loss := loss_on(model, batch)).backward()
            losses.append(loss.item())
            for param in model.parameters():
                param.grad = (param.grad.clone() if replaces else param.grad).clamp_(-1, 1)
        optimizer.step()
        return losses

    run = watch_unchanged(program, tmp_path)
    assert run.column("loss") == [sum(run.result)]
