import copy
import gc
import math
import pickle

import pytest
import torch
from torch import nn

from pymonitor import MonitoredOptimizer, Policy, TrainingDiverged, torch_internals
from pymonitor.model import table
from tests.support import assert_bit_identical, loss_on, make_batch, make_norm_model, train_step


class NormRun:
    def __init__(self, model=None, steps=5, **arguments):
        self.model = make_norm_model() if model is None else model
        inner = torch.optim.AdamW(self.model.parameters())
        self.optimizer = MonitoredOptimizer(inner, self.model, **arguments)
        for seed in range(steps):
            self.step(make_batch(seed))

    def step(self, batch):
        train_step(self.model, self.optimizer, batch)
        return self.optimizer.last_step()

    def assert_undone(self, batch):
        before = copy.deepcopy(self.model.state_dict())
        record = self.step(batch)
        assert record.action == "skip"
        assert_bit_identical(self.model.state_dict(), before)
        return record

    def assert_restored_but_applied(self, batch):
        buffers = copy.deepcopy(dict(self.model.named_buffers()))
        weight = next(self.model.parameters()).detach().clone()
        record = self.step(batch)
        assert (record.action, record.reason) == ("apply", "running_stats")
        assert_bit_identical(dict(self.model.named_buffers()), buffers)
        assert not torch.equal(next(self.model.parameters()), weight)


def with_and_without_the_guard(program, convert=lambda model: model):
    """The state that each ends with. The bare run leaves out the batches that hold a NaN."""

    def run(is_guarded):
        model = make_norm_model()
        model(make_batch(99))  # as if pretrained
        model = convert(model)
        optimizer = torch.optim.AdamW(model.parameters())
        if is_guarded:
            optimizer = MonitoredOptimizer(optimizer, model)

        def step(batch):
            if is_guarded or batch.isfinite().all():
                loss = loss_on(model, batch)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()

        program(model, step)
        return model.state_dict()

    return run(True), run(False)


@pytest.mark.parametrize("steps", [0, 5])
@pytest.mark.parametrize(
    ("pixel", "reason", "policy"),
    [
        (math.nan, "nonfinite_loss", Policy()),
        (1e30, "running_stats", Policy()),
        (1e6, "running_stats", Policy(on_spike="skip")),
        (1e6, "running_stats", Policy(max_norm="auto")),
    ],
)
def test_corrupt_batch_is_undone_counter_and_all(steps, pixel, reason, policy):
    run = NormRun(steps=steps, policy=policy)
    record = run.assert_undone(make_batch(9, pixel))
    assert (record.reason, record.layer) == (reason, "1")
    assert run.step(make_batch(10)).action != "skip"


@pytest.mark.parametrize("steps", [0, 5])
def test_finite_jump_is_restored_and_its_step_applied(steps, caplog):
    run = NormRun(steps=steps)
    run.assert_restored_but_applied(make_batch(9, 1e6))
    assert run.optimizer.close()
    assert "the running statistics of 1 jumped, and were restored" in caplog.text


@pytest.mark.parametrize(("period", "scale"), [(2, 255), (4, 255), (8, 255), (25, 255), (2, 1e5)])
def test_second_source_is_never_skipped_and_joins_the_statistics(period, scale):
    def program(model, step):
        for seed in range(330):
            step(make_batch(seed, scale=scale if seed % period == 1 else 1))

    guarded, bare = with_and_without_the_guard(program)
    for name in ("1.running_mean", "1.running_var"):
        torch.testing.assert_close(guarded[name], bare[name], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("period", "pixel"), [(6, 1e6), (40, 1e3)])
def test_batches_that_are_vast_or_rare_are_kept_out_however_long_they_go_on(period, pixel):
    run = NormRun()
    for seed in range(250):
        run.step(make_batch(seed, pixel if seed % period == 0 else None))
        assert seed % period == 0 or run.model[1].running_var.max() < 2


@pytest.mark.parametrize("momentum", [0.1, 0.01])
@pytest.mark.parametrize("scale", [100, 1e6])
@pytest.mark.parametrize("length", [1, 2, 6])
def test_burst_is_taken_back_after_as_many_ordinary_batches(length, scale, momentum):
    run = NormRun()
    run.model[1].momentum = momentum
    for seed in range(2 * length):
        run.step(make_batch(seed, scale=scale if seed < length else 1))
        run.assert_undone(make_batch(seed, math.nan))
    assert run.model[1].running_var.max() < 2


def test_burst_stays_while_it_may_still_be_a_lasting_change():
    run = NormRun()
    for seed in range(8):
        run.step(make_batch(seed, scale=100 if seed < 6 else 1))
    assert run.model[1].running_var.max() > 100


def recalibrate(model, step):
    torch.optim.swa_utils.update_bn([make_batch(seed, scale=1e4) for seed in range(5)], model)


def pass_forward(model, step):
    for seed in range(5):
        model(make_batch(seed, scale=50))


def pass_forward_once_for_inference(model, step):
    with torch.inference_mode():
        model(make_batch(0, scale=50))


def fine_tune(steps, scale):
    return lambda model, step: [step(make_batch(seed, scale=scale)) for seed in range(steps)]


CHANGES = {
    "update_bn": recalibrate,
    "passes": pass_forward,
    "one pass": pass_forward_once_for_inference,
    "reset": lambda model, step: model[1].reset_running_stats(),
    "edit": lambda model, step: model[1].running_var.fill_(1e8),
    "edit of data": lambda model, step: model[1].running_var.data.fill_(500),
    "assignment": lambda model, step: setattr(model[1], "running_mean", torch.full((6,), 90.0)),
    "short fine-tune": fine_tune(2, 1000),
    "long fine-tune": fine_tune(30, 20),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("earlier_steps", [0, 5])
@pytest.mark.parametrize("skips", [False, True])
def test_what_the_program_does_on_purpose_stays(change, earlier_steps, skips):
    def program(model, step):
        fine_tune(earlier_steps, 1)(model, step)
        CHANGES[change](model, step)
        if skips:
            step(make_batch(9, math.nan))
        if "fine-tune" not in change:
            fine_tune(3, 1)(model, step)

    assert_bit_identical(*with_and_without_the_guard(program))


WITH_NO_HOOK = {
    "scripted": torch.jit.script,
    "compiled": lambda model: torch.compile(model, backend="aot_eager"),
}


@pytest.mark.parametrize("kind", WITH_NO_HOOK)
@pytest.mark.parametrize("earlier_steps", [0, 5])
def test_recalibration_stays_in_a_layer_that_runs_no_hook(kind, earlier_steps):
    def program(model, step):
        fine_tune(earlier_steps, 1)(model, step)
        with torch.no_grad():
            for seed in range(40):
                model(make_batch(seed, scale=1e4))
        fine_tune(3, 1)(model, step)

    assert_bit_identical(*with_and_without_the_guard(program, WITH_NO_HOOK[kind]))


@pytest.mark.parametrize("kind", WITH_NO_HOOK)
def test_edit_stays_in_a_layer_that_runs_no_hook(kind):
    def program(model, step):
        fine_tune(5, 1)(model, step)
        next(b for name, b in model.named_buffers() if name.endswith("var")).fill_(1e8)
        fine_tune(3, 1)(model, step)

    assert_bit_identical(*with_and_without_the_guard(program, WITH_NO_HOOK[kind]))


@pytest.mark.parametrize("kind", WITH_NO_HOOK)
@pytest.mark.parametrize("steps", [0, 5])
@pytest.mark.parametrize("pixel", [math.nan, 1e30])
def test_bad_batch_is_undone_in_a_layer_that_runs_no_hook(kind, steps, pixel):
    run = NormRun(WITH_NO_HOOK[kind](make_norm_model()), steps)
    run.assert_undone(make_batch(9, pixel))
    run.step(make_batch(10))
    run.assert_restored_but_applied(make_batch(11, 1e6))


def test_statistics_may_stop_being_buffers():
    run = NormRun()
    run.model[1].running_mean = nn.Parameter(run.model[1].running_mean, requires_grad=False)
    assert [run.step(make_batch(seed)).action for seed in range(2)] == ["apply"] * 2


@pytest.mark.parametrize("steps", [0, 5])
@pytest.mark.parametrize("pixel", [math.nan, 1e6])
def test_all_the_micro_batches_of_a_bad_step_are_undone(steps, pixel):
    run = NormRun(steps=steps)
    before = copy.deepcopy(dict(run.model.named_buffers()))
    run.optimizer.zero_grad()
    for batch in (make_batch(7), make_batch(8, pixel), make_batch(9)):
        loss_on(run.model, batch).backward()
    run.optimizer.step()
    assert_bit_identical(dict(run.model.named_buffers()), before)


def test_pass_that_every_step_makes_without_gradients_is_part_of_the_step():
    run = NormRun(steps=0)
    for batch in (make_batch(0), make_batch(1), make_batch(2, 1e6)):
        with torch.no_grad():
            run.model(batch)
        run.step(batch)
    assert run.model[1].running_var.max() < 2


def test_borrowed_statistics_are_not_taken_for_the_layers_own():
    run = NormRun()
    borrowed = {"1.running_var": torch.full((6,), 7.0)}
    torch.func.functional_call(run.model, borrowed, make_batch(0))
    run.step(make_batch(9, math.nan))
    assert run.model[1].running_var.max() < 2


def test_statistics_are_protected_when_no_model_is_given():
    run = NormRun(steps=0)
    run.optimizer = MonitoredOptimizer(torch.optim.AdamW(run.model[3].parameters()))
    run.step(make_batch(0))
    assert run.assert_undone(make_batch(9, math.nan)).layer == "1"


def test_heap_is_searched_again_only_for_added_parameters(monkeypatch):
    run = NormRun(steps=0)
    run.optimizer = MonitoredOptimizer(torch.optim.AdamW([nn.Parameter(torch.ones(1))]))
    with monkeypatch.context() as patch:
        patch.setattr(table, "find_model", None)
        run.optimizer.param_groups[0]["params"][0] = nn.Parameter(torch.ones(2))
        run.step(make_batch(0))
    run.optimizer.add_param_group({"params": run.model.parameters()})
    run.step(make_batch(1))
    run.assert_undone(make_batch(9, math.nan))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
def test_model_and_its_copy_can_be_scripted_and_traced_between_steps():
    run, batch = NormRun(), make_batch(0)
    expected = run.model.eval()(batch)
    for model in (run.model, copy.deepcopy(run.model)):
        assert torch.equal(torch.jit.script(model)(batch), expected)
        assert torch.equal(torch.jit.trace(model, batch)(batch), expected)
        assert torch.equal(torch.fx.symbolic_trace(model)(batch), expected)


@pytest.mark.parametrize("closes", [True, False])
def test_hook_goes_with_the_wrapper(closes, monkeypatch):
    monkeypatch.setattr(torch_internals, "has_compiled", lambda: False)
    run = NormRun(mute="all")
    assert run.model[1]._forward_pre_hooks
    if closes:
        run.optimizer.close()
    else:
        del run.optimizer
        gc.collect()
    assert not run.model[1]._forward_pre_hooks


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler's own
def test_compiled_blocks_share_one_graph():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(3)))
    run = NormRun(model, steps=0)
    blocks = [torch.compile(block, backend=backend, fullgraph=True) for block in model[1:]]
    run.model = nn.Sequential(model[0], *blocks)
    for seed in range(3):
        run.step(make_batch(seed))
    run.assert_undone(make_batch(9, math.nan))
    assert len(graphs) == 1


def test_skip_for_any_reason_restores_them():
    run = NormRun()
    run.model[3].bias.register_hook(lambda gradient: gradient * math.nan)
    assert run.assert_undone(make_batch(9)).reason == "nonfinite_grad"


def test_other_buffers_are_left_alone():
    model = make_norm_model()
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    run = NormRun(model)
    assert run.optimizer.summary()["skipped"] == 0
    model.mask[0] = 7
    run.step(make_batch(9, math.nan))
    assert model.mask[0] == 7


@pytest.mark.parametrize("assign", [False, True])
def test_statistics_loaded_after_wrapping_are_never_rolled_back(assign):
    run = NormRun()
    state = {"running_mean": torch.full((6,), 500.0), "running_var": torch.full((6,), 9e4)}
    run.model[1].load_state_dict(state, strict=False, assign=assign)
    run.assert_undone(make_batch(9, math.nan))
    assert run.model[1].running_mean[0] == 500
    assert run.step(make_batch(10)).action != "skip"


def test_protection_survives_a_change_of_dtype():
    run = NormRun(steps=0)
    run.model.double()
    run.step(make_batch(0).double())
    run.assert_undone(make_batch(9, math.nan).double())


def test_two_wrappers_that_share_a_layer_do_not_undo_each_other():
    first = NormRun()
    second = NormRun(first.model, steps=3)
    first.assert_undone(make_batch(9, math.nan))
    first.step(make_batch(10))
    second.assert_undone(make_batch(11, math.nan))


def test_restore_does_not_break_a_pending_backward():
    run = NormRun()
    pending = loss_on(run.model, make_batch(8))
    run.step(make_batch(9, math.nan))
    run.optimizer.zero_grad()
    pending.backward()
    assert run.model[0].weight.grad.isfinite().all()


@pytest.mark.parametrize("policy", [Policy(max_norm="auto"), Policy(on_spike="skip")])
def test_lasting_change_costs_at_most_20_skips(policy):
    run = NormRun(steps=50, policy=policy)
    records = [run.step(make_batch(seed, scale=1000)) for seed in range(100)]
    assert 0 < sum(record.action == "skip" for record in records) <= 20
    run.assert_undone(make_batch(9, 1e9, scale=1000))


@pytest.mark.parametrize(("scale", "noted"), [(1000, 1), (1e5, 2)])
def test_lasting_change_is_accepted_and_then_protected(scale, noted):
    run = NormRun(steps=50)
    records = [run.step(make_batch(seed, scale=scale)) for seed in range(100)]
    assert sum(record.reason == "running_stats" for record in records) == noted
    run.assert_restored_but_applied(make_batch(9, 1e6 * scale, scale=scale))


def test_when_spikes_are_only_logged_only_nonfinite_statistics_skip():
    run = NormRun(policy=Policy(on_spike="log"))
    assert run.step(make_batch(9, 1e6)).action == "apply"
    assert run.assert_undone(make_batch(10, 1e30)).reason == "running_stats"


def test_raise_names_the_layer():
    run = NormRun(policy=Policy(on_nonfinite="raise"))
    with pytest.raises(TrainingDiverged, match="running statistics in the layer 1"):
        run.step(make_batch(9, 1e30))


@pytest.mark.parametrize(
    "make_layer",
    [
        nn.LazyBatchNorm1d,
        lambda: nn.SyncBatchNorm(6),
        lambda: nn.Sequential(
            nn.Unflatten(1, (2, 3)), nn.InstanceNorm1d(2, track_running_stats=True), nn.Flatten()
        ),
    ],
)
def test_other_kinds_of_layer(make_layer):
    model = make_norm_model()
    model[1] = make_layer()
    NormRun(model).assert_restored_but_applied(make_batch(9, 1e6))


def test_layer_without_statistics_is_passed_over():
    model = make_norm_model()
    model[1] = nn.BatchNorm1d(6, track_running_stats=False)
    assert NormRun(model).step(make_batch(9, 1e6)).layer is None


def test_pickled_model_does_not_need_pymonitor():
    model = NormRun().model
    pickled = pickle.dumps(model)
    assert b"pymonitor" not in pickled
    pickle.loads(pickled).load_state_dict(model.state_dict())
