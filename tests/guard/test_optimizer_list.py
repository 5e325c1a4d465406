"""One wrapper around several optimizers."""

import copy
import io
import math
import pickle

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import SGD, AdamW, Muon, lr_scheduler

from pymonitor import MonitoredOptimizer, Policy
from tests.support import assert_bit_identical, make_model, set_gradients

RECIPES = {
    "muon": lambda matrices, rest: [Muon(matrices, lr=0.02), AdamW(rest)],
    "fused": lambda matrices, rest: (
        SGD(matrices, 0.01, momentum=0.9, fused=True),
        AdamW(rest, fused=True),
    ),
}


def make(recipe="muon"):
    model = make_model()
    split = [[p for p in model.parameters() if p.dim() == dim] for dim in (2, 1)]
    return model, RECIPES[recipe](*split)


def tensors_of(model, members):
    states = [member.state_dict()["state"] for member in members]
    return copy.deepcopy([dict(model.state_dict()), states])


def train(model, optimizers, steps, schedulers=()):
    for step in steps:
        set_gradients(model, 1.0, step)
        for each in (*optimizers, *schedulers):
            each.step()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("schedule_on", ["wrapper", "members"])
def test_ordinary_steps_are_those_of_the_bare_optimizers(recipe, schedule_on):
    (model, members), (twin, bare) = make(recipe), make(recipe)
    wrapper = MonitoredOptimizer(members, model)
    scheduled = [wrapper] if schedule_on == "wrapper" else members
    train(model, [wrapper], range(5), [lr_scheduler.ExponentialLR(o, 0.5) for o in scheduled])
    train(twin, bare, range(5), [lr_scheduler.ExponentialLR(o, 0.5) for o in bare])
    assert_bit_identical(tensors_of(model, members), tensors_of(twin, bare))
    assert [g["lr"] for g in wrapper.param_groups] == [o.param_groups[0]["lr"] for o in bare]
    assert wrapper.last_step().grad_norm == pytest.approx(1)
    wrapper.zero_grad()
    assert all(param.grad is None for param in model.parameters())


@pytest.mark.filterwarnings("error")
def test_a_nan_in_one_half_skips_both_and_no_scheduler_complains():
    model, members = make()
    wrapper = MonitoredOptimizer(members, model)
    scheduler, before = lr_scheduler.StepLR(members[0], 5), tensors_of(model, members)
    set_gradients(model, 1.0)
    model[2].bias.grad[0] = math.nan
    wrapper.step()
    scheduler.step()
    assert dict(wrapper.last_step().nonfinite) == {"2.bias": 1}
    assert_bit_identical(tensors_of(model, members), before)


@pytest.mark.parametrize("recipe", RECIPES)
def test_one_coefficient_clips_them_all_under_a_grad_scaler(recipe):
    (model, members), (twin, bare) = make(recipe), make(recipe)
    wrapper = MonitoredOptimizer(members, model, policy=Policy(max_norm=0.01))
    scaler, batch = torch.amp.GradScaler("cpu"), torch.ones(2, 5)
    scaler.scale(model(batch).square().sum()).backward()
    scaler.step(wrapper)
    twin(batch).square().sum().backward()
    torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.01)
    for optimizer in bare:
        optimizer.step()
    assert wrapper.last_step().action == "clip"
    torch.testing.assert_close(tensors_of(model, members), tensors_of(twin, bare))


def through_a_file(model, wrapper, new_model, new_wrapper):
    torch.save([model.state_dict(), wrapper.state_dict()], file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    new_model.load_state_dict(weights)
    new_wrapper.load_state_dict(state)


def through_names(model, wrapper, new_model, new_wrapper):
    weights, state = copy.deepcopy(get_state_dict(model, wrapper))
    set_state_dict(new_model, new_wrapper, model_state_dict=weights, optim_state_dict=state)


@pytest.mark.parametrize("transfer", [through_a_file, through_names])
def test_one_checkpoint_resumes_them_all(transfer):
    (model, members), (resumed, new_members) = make(), make()
    wrapper, new_wrapper = MonitoredOptimizer(members, model), MonitoredOptimizer(new_members)
    train(model, [wrapper], range(3))
    transfer(model, wrapper, resumed, new_wrapper)
    train(model, [wrapper], range(3, 6))
    train(resumed, [new_wrapper], range(3, 6))
    assert_bit_identical(tensors_of(resumed, new_members), tensors_of(model, members))
    assert new_wrapper.summary() == wrapper.summary()


def test_a_pickle_keeps_them_all_and_names_no_private_class():
    model, members = make()
    wrapper = MonitoredOptimizer(members, model)
    train(model, [wrapper], range(2))
    pickled = pickle.dumps(wrapper)
    assert b"OptimizerList" not in pickled
    assert_bit_identical(pickle.loads(pickled).state_dict()["state"], wrapper.state_dict()["state"])


def test_what_an_optimizer_saves_of_its_own_is_kept_and_hooks_run():
    class Counting(SGD):
        count = 0

        def state_dict(self):
            return {**super().state_dict(), "count": self.count}

        def load_state_dict(self, saved):
            super().load_state_dict(saved)
            self.count = saved["count"]

    model, loads = make_model(), []
    members = [AdamW(model[0].parameters()), Counting(model[2].parameters())]
    wrapper = MonitoredOptimizer(members, model)
    wrapper.register_state_dict_post_hook(lambda _, saved: {**saved, "note": 1})
    wrapper.register_load_state_dict_pre_hook(lambda _, saved: loads.append(saved["note"]))
    members[1].count, members[1].state["shared"] = 7, 8
    saved = wrapper.state_dict()
    members[1].count, members[1].state["shared"] = 0, 0
    wrapper.load_state_dict(saved)
    assert (members[1].count, wrapper.state["shared"], loads) == (7, 8, [1])


def test_each_gets_the_arguments_that_it_takes():
    class WantsLoss(SGD):
        def step(self, closure=None, loss=None):
            self.loss = loss

    model = make_model()
    members = [AdamW(model[0].parameters()), WantsLoss(model[2].parameters())]
    set_gradients(model, 1.0)
    MonitoredOptimizer(members, model).step(loss=2.5)
    assert members[1].loss == 2.5
    assert members[0].state


def test_mistakes_are_refused_with_their_cause():
    model, members = make()
    with pytest.raises(ValueError, match=r"0.weight is in two .* 0 \(Muon\) and number 1 \(SGD\)"):
        MonitoredOptimizer([members[0], SGD(model.parameters())], model)
    with pytest.raises(ValueError, match="empty list"):
        MonitoredOptimizer([], model)
    with pytest.raises(TypeError, match="instance, not Parameter"):
        MonitoredOptimizer(list(model.parameters()), model)
    wrapper = MonitoredOptimizer(members, model)
    with pytest.raises(TypeError, match="on the one that is to train"):
        wrapper.add_param_group({"params": [torch.zeros(1)]})
    with pytest.raises(ValueError, match=r"sizes \[4\], but these optimizers have \[2, 2\]"):
        wrapper.load_state_dict(SGD(model.parameters()).state_dict())
    with pytest.raises(ValueError, match="settings of Muon in place of AdamW's"):
        MonitoredOptimizer(members[::-1], model).load_state_dict(wrapper.state_dict())
    members[1].add_param_group({"params": [model[0].weight]})
    with pytest.raises(ValueError, match=r"0\.weight is in two"):
        wrapper.step()
