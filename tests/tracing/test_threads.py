"""Tracing when autograd's thread gives its nodes the same numbers as the program's does."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from pymonitor import trace_nonfinite
from pymonitor.tracing.torch_internals import latest_node_number
from tests.autograd_thread import backward_on_autograds_thread


class Root(nn.Module):
    def __init__(self, epsilon):
        super().__init__()
        self.epsilon = epsilon

    def forward(self, x):
        return (x + self.epsilon).sqrt() * 0


def hooked(tensor, hook):
    tensor.register_hook(hook)
    return tensor


def before_a_checkpoint(reentrant, model, x, first_hook):
    return hooked(checkpoint(model[1], model[0](x), use_reentrant=reentrant).sum(), first_hook)


def inside_a_checkpoint(reentrant, model, x, first_hook):
    return hooked(checkpoint(model[0], model[1](x), use_reentrant=reentrant).sum(), first_hook)


def count_up_to(number):
    """Makes nodes on this thread. Returns the number of its latest, which may be past that."""
    leaf = torch.zeros((), requires_grad=True)
    with torch.enable_grad():
        while latest_node_number() < number:
            leaf.view(())
    return latest_node_number()


def blame(program, programs_start, autograds_start, device):
    model, reached = nn.Sequential(Root(0), Root(1)), []
    x = torch.zeros(3, device=device, requires_grad=True)
    count_up_to(programs_start)
    with trace_nonfinite(model) as trace:
        loss = program(model, x, lambda _: reached.append(count_up_to(autograds_start)))
        loss.backward()
    return trace.finding.evidence, reached[0]


def blame_at_each_overlap(program, device):
    """The program gets a new thread each time, which can be brought to any number."""
    found, start, leads = [], 0, list(range(-10, 10))
    while leads:
        with ThreadPoolExecutor(1) as thread, backward_on_autograds_thread(device.type == "cpu"):
            evidence, reached = thread.submit(
                blame, program, start + leads[-1], start, device
            ).result()
        if reached == start:
            found.append(evidence)
            leads.pop()
        start = reached + 64
    return found


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("program", [before_a_checkpoint, inside_a_checkpoint])
def test_recomputation_does_not_take_the_blame_for_a_layer_like_it(program, reentrant, device):
    found = blame_at_each_overlap(functools.partial(program, reentrant), device)
    assert {(evidence["op"], evidence["module"]) for evidence in found} == {("sqrt", "0")}


def penalise_gradient(model, x, first_hook):
    score = hooked(model[1](x).exp().sum(), first_hook)
    (slope,) = torch.autograd.grad(score, x, create_graph=True)
    return model[0](slope).sum()


def curvature_at_zero(model, x, first_hook):
    score = hooked(model[1](x).sum() + (x**1.5).sum(), first_hook)
    (slope,) = torch.autograd.grad(score, x, create_graph=True)
    return slope.exp().sum()


def test_gradient_penalty_is_blamed_and_not_the_pass_that_it_differentiates(device):
    found = blame_at_each_overlap(penalise_gradient, device)
    assert {(evidence["op"], evidence["module"]) for evidence in found} == {("sqrt", "0")}


def test_second_derivative_goes_back_to_the_line_of_its_forward(device):
    found = blame_at_each_overlap(curvature_at_zero, device)
    line = curvature_at_zero.__code__.co_firstlineno + 1
    assert {evidence["op"].lower() for evidence in found} == {"pow"}
    # Where both threads made a pow under that number, it names none.
    assert [evidence["line"] for evidence in found if evidence["line"] != line] in ([], [None])
