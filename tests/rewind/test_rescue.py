"""Runs whose weights go bad are brought back."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW, Muon, lr_scheduler
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from pymonitor import Policy, TrainingDiverged
from tests.rewind.training import RAISE, Training, make_model, sgd, spoil
from tests.support import assert_bit_identical, only, snapshot

UNUSED_WIDTHS = itertools.count(21)
FAULTS = {
    "NaN weight": lambda run: spoil(run.model[0].weight),
    "vast weight": lambda run: spoil(run.model[3].weight, 3e37),
    "vast moment": lambda run: spoil(run.inner.state[run.model[3].bias]["exp_avg"], 3e37),
    "NaN variance": lambda run: spoil(run.inner.state[run.model[0].weight]["exp_avg_sq"]),
    "wiped layers": lambda run: [param.data.zero_() for param in run.model.parameters()],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_memory_restores_an_earlier_step_exactly_and_in_place(fault):
    run = Training(model=make_model(norm=True)).until(120)
    state = run.inner.state[run.model[0].weight]
    tensors = [*run.model.parameters(), *run.model.buffers(), *state.values()]
    addresses = [tensor.data_ptr() for tensor in tensors]
    FAULTS[fault](run)
    run.until_rewound()
    (finding,) = run.found()
    assert (finding.evidence["kept"], finding.evidence["lr_factor"]) == (True, 1)
    assert finding.evidence["from_step"] < 145
    twin = Training(model=make_model(norm=True)).until(finding.evidence["to_step"])
    restored, expected = run.snapshot(), twin.snapshot()
    assert_bit_identical(restored[1], expected[1])
    assert_bit_identical(list(run.model.parameters()), list(twin.model.parameters()))
    assert restored[0]["1.running_var"].isfinite().all()
    state = run.inner.state[run.model[0].weight]
    tensors = [*run.model.parameters(), *run.model.buffers(), *state.values()]
    assert [tensor.data_ptr() for tensor in tensors] == addresses
    assert run.until(160).optimizer.last_step().step == 159
    assert sum(run.losses[-10:]) < 2 * sum(run.losses[110:120])


@pytest.mark.parametrize("through", ["data", "no_grad"])
def test_a_wiped_layer_is_named_and_restored(through):
    run = Training().until(120)
    with torch.no_grad():
        weight = run.model[0].weight
        (weight.data if through == "data" else weight).zero_()
    evidence = only(run.until_rewound().found(), "rewind").evidence
    assert (evidence["cause"], evidence["parameter"]) == ("wiped_weights", "0.weight")
    assert (evidence["from_step"] < 128, evidence["lr_factor"]) == (True, 1)
    assert run.until(run.steps + 5).is_well


def test_a_wiped_head_is_restored_once_the_gradient_agrees():
    run = Training().until(120)
    run.set_rate(0.002)  # or it would learn the head again at once
    run.model[3].weight.data.zero_()
    evidence = only(run.until_rewound().found(), "rewind").evidence
    assert (evidence["cause"], evidence["parameter"]) == ("wiped_weights", "3.weight")
    assert 122 < evidence["from_step"] < 128


@pytest.mark.parametrize("value", [math.nan, 3e37])
@pytest.mark.parametrize("other", ["average", "sound copy", "dead model"])
def test_only_a_moving_average_that_took_in_broken_weights_is_an_error(other, value):
    width = next(UNUSED_WIDTHS)  # so that no other test's broken model passes for a copy
    model = nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 1))
    run = Training(model=model).until(60)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.99))
    if other == "dead model":
        nn.utils.vector_to_parameters(torch.full((999,), math.nan), average.parameters())
    spoil(model[2].weight, value)
    while not run.rewinds:
        if other == "average":
            average.update_parameters(model)
        run.until(run.steps + 1)
    finding = only(run.found(), "rewind")
    assert finding.severity == ("error" if other == "average" else "warning")
    assert ("moving average" in finding.message) == (other == "average")


def test_broken_weights_are_replaced_before_a_short_streak_of_skips_ends_the_run():
    run = Training(policy=Policy(on_divergence="rewind", max_consecutive_skips=1)).until(80)
    spoil(run.model[0].weight)
    assert run.until(110).is_well
    assert "0.weight" in run.found()[0].message


def test_a_streak_of_bad_batches_still_ends_the_run_on_its_own_weights():
    run = Training(policy=Policy(on_divergence="rewind", max_consecutive_skips=30)).until(80)
    before = run.snapshot()
    run.relabel = lambda targets: targets * math.nan
    with pytest.raises(TrainingDiverged, match="30 steps in a row"):
        run.until(200)
    assert_bit_identical(run.snapshot(), before)


def test_a_rate_that_jumps_is_held_down_where_no_scheduler_sees_it():
    run = Training(sgd)
    run.schedulers.append(lr_scheduler.ExponentialLR(run.optimizer, 0.999))
    run.until(100).set_rate(3.0)
    assert run.until(180).is_well
    assert run.inner.param_groups[0]["lr"] == pytest.approx(3 * 0.999**80)
    assert run.rate < 0.02


def test_a_rate_that_jumps_in_a_young_run_is_held_to_what_it_was():
    run = Training(sgd).until(60)
    run.set_rate(3.0)
    assert run.until_rewound().until(run.steps + 1).rate == pytest.approx(0.01, rel=0.1)


def test_a_rate_that_the_user_corrects_is_let_go():
    run = Training(sgd).until(100)
    run.set_rate(3.0)
    run.until(140).set_rate(0.01)
    assert run.until(142).rate == pytest.approx(0.01, rel=0.1)


@pytest.mark.parametrize("rate", [0.5, 3])
def test_a_rate_that_is_too_high_from_the_start_is_lowered_until_the_run_learns(rate):
    run = Training(sgd, Policy(on_spike="log", on_divergence="rewind"))
    run.set_rate(rate)
    assert run.until(300).is_well
    assert run.found()[-1].evidence["lr_factor"] < 0.5


def test_a_bad_shard_is_forgotten_once_it_is_over():
    run = Training().until(100)
    run.relabel = lambda targets: 200 * targets.abs()
    run.until(160).relabel = lambda targets: targets
    assert run.until(185).is_well
    assert run.found()[-1].evidence["to_step"] <= 100
    assert run.rate == 0.02


def test_trouble_that_keeps_coming_back_raises_with_the_best_weights_in_place():
    run = Training().until(100)
    run.optimizer.register_step_pre_hook(lambda *_: spoil(run.model[0].weight))
    with pytest.raises(TrainingDiverged, match="after 6 rewinds in a row") as caught:
        run.until(200)
    assert (caught.value.reason, run.rewinds) == ("divergence", 6)
    assert run.loss_at(500) < 0.3


def test_giving_up_restores_the_best_weights_though_older_ones_were_tried_later():
    run = Training(lambda model: AdamW(model.parameters(), 0.002)).until(100)
    run.optimizer.register_step_pre_hook(lambda *_: spoil(run.model[0].weight))
    with pytest.raises(TrainingDiverged, match="from before step 75, are in place"):
        run.until(200)
    first, *later = (finding.evidence["to_step"] for finding in run.found())
    assert first == 75 > max(later)
    twin = Training(lambda model: AdamW(model.parameters(), 0.002)).until(75)
    assert run.loss_at(500) == twin.loss_at(500)


def test_one_rewind_covers_several_optimizers():
    def make(model):
        matrices, rest = ([p for p in model.parameters() if p.dim() == dim] for dim in (2, 1))
        return [Muon(matrices, lr=0.03), AdamW(rest, 0.02)]

    run = Training(make).until(70)
    spoil(run.inner[1].state[run.model[3].bias]["exp_avg"])
    run.until_rewound()
    twin = Training(make).until(run.found()[0].evidence["to_step"])
    for member, expected in zip(run.inner, twin.inner, strict=True):
        assert_bit_identical(snapshot(run.model, member), snapshot(twin.model, expected))


def test_under_a_grad_scaler():
    run, scaler = Training(), torch.amp.GradScaler("cpu")
    for step in range(130):
        if step == 90:
            spoil(run.model[0].weight)
        run.optimizer.zero_grad()
        scaler.scale(loss := run.loss_at(step)).backward()
        scaler.step(run.optimizer, loss=loss)
        scaler.update()
    assert (run.rewinds, loss.item() < 0.3) == (1, True)
    assert scaler.get_scale() >= 2**12


def test_a_layer_that_is_unfrozen_later_is_covered():
    model = make_model()
    model[0].requires_grad_(False)
    run = Training(model=model).until(20)
    model.requires_grad_()
    spoil(run.until(100).model[0].weight)
    assert run.until(130).is_well


@pytest.mark.parametrize("trouble", ["weight", "rate"])
def test_raise_stops_the_run_within_a_few_steps_and_says_where_to_go_back_to(trouble):
    run = Training(lambda model: SGD(model.parameters(), 0.03), RAISE).until(100)
    spoil(run.model[0].weight) if trouble == "weight" else run.set_rate(50)
    with pytest.raises(TrainingDiverged, match=r"checkpoint before step 10[01]") as caught:
        run.until(125)
    assert (caught.value.reason, run.rewinds) == ("divergence", 0)
    assert caught.value.step in (100, 101)


def test_inspections_do_not_lengthen_the_streak_of_skips_that_the_policy_allows():
    run = Training(policy=Policy(on_divergence="rewind", max_consecutive_skips=30)).until(80)
    run.relabel = lambda targets: targets * math.nan
    with pytest.raises(TrainingDiverged) as caught:
        run.until(200)
    assert (caught.value.step, run.steps, len(run.found())) == (80, 110, 1)


class Counting(SGD):
    """Keeps state of its own in its groups, as optimizers that adapt their rate do."""

    def __init__(self, model):
        super().__init__(model.parameters(), torch.tensor(0.01))
        self.param_groups[0].update(new=torch.zeros(()), in_place=torch.zeros(()), pair=(0, 0))

    def step(self):
        group = self.param_groups[0]
        group["in_place"] += 1
        group.update(new=group["new"] + 1, pair=(group["pair"][0] + 1, 0))
        super().step()


@pytest.mark.parametrize("fault_at", [5, 70])
def test_what_an_optimizer_keeps_in_its_groups_goes_back_but_its_rate_does_not(fault_at):
    run = Training(Counting).until(fault_at)
    group = run.inner.param_groups[0]
    group["lr"].fill_(0.005)
    spoil(run.model[0].weight)
    to_step = run.until_rewound().found()[0].evidence["to_step"]
    assert [group["new"], group["in_place"], group["pair"][0]] == [to_step] * 3
    assert group["lr"] == 0.005


def test_state_in_a_dict_of_the_optimizers_own_kind_is_restored_in_place():
    class State(dict):
        def __missing__(self, key):
            return self.setdefault(key, {})

    run = Training()
    run.inner.state = State()
    moment = run.until(60).inner.state[run.model[0].weight]["exp_avg"]
    spoil(moment)
    assert run.until_rewound().inner.state[run.model[0].weight]["exp_avg"] is moment
    assert moment.isfinite().all()


def test_weights_that_have_changed_their_dtype_are_still_restored():
    run = Training(lambda model: SGD(model.parameters(), 0.03)).until(60)
    run.model.double().register_forward_pre_hook(lambda _, inputs: inputs[0].double())
    spoil(run.until(62).model[0].weight)
    assert run.until_rewound().loss_at(0) < 0.3


def test_raise_does_not_blame_a_weight_that_was_infinite_from_the_start():
    model = make_model()
    spoil(model[0].bias, -math.inf)
    run = Training(sgd, RAISE, model).until(40)
    run.relabel = lambda targets: targets * math.nan
    assert run.until(44).optimizer.summary()["skipped"] == 4


def test_a_lowered_rate_does_not_compound_in_a_schedule_that_runs_within_the_step():
    run = Training(sgd)
    schedule = lr_scheduler.ExponentialLR(run.inner, 0.999)
    run.inner.register_step_post_hook(lambda *_: schedule.step())
    run.until(100).set_rate(3.0)
    assert run.until_rewound().until(130).is_well
    assert run.rate > 0.001


def test_weights_that_were_never_sound_are_not_rewound_to():
    run = Training()
    spoil(run.model[0].weight)
    with pytest.raises(TrainingDiverged, match=r"0\.weight is broken, and no rewind can help"):
        run.until(5)
    assert not run.found()
