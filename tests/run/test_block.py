"""`pymonitor.watch`, in this process. tests/run/test_kernel.py has it in a notebook."""

import contextlib
import gc
import io
import logging
import math
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import pymonitor
from pymonitor import MonitoredOptimizer
from pymonitor.outputs.attempt import fail_latest
from pymonitor.policy import how_to_set
from pymonitor.run import closing, earlier
from pymonitor.telemetry.threads import is_ours
from tests.run.cells import Cells, faults
from tests.run.programs import BAD_SAMPLE, is_finite, loss_on, make_loader
from tests.support import read_steps


def losses_in(folder):
    return [step["loss"] for step in read_steps(folder)]


def patched_places():
    return [
        *(torch.autograd.backward, torch.save, torch.nn.utils.clip_grad_norm_, threading.enumerate),
        *(torch.optim.AdamW.step, torch.optim.Optimizer.__init__, torch.amp.GradScaler.step),
        *(torch.utils.data.DataLoader.__iter__, nn.Module.load_state_dict),
    ]


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize("has_schedule", [False, True])
def test_blocks_and_the_cells_between_them_train_as_without_us(tmp_path, guard, has_schedule):
    bare = Cells(has_schedule=has_schedule)
    expected, state = bare.train(epochs=3), bare.as_bytes()
    cells, places = Cells(has_schedule=has_schedule), patched_places()
    with pymonitor.watch(guard=guard, log_dir=tmp_path / "first") as first:
        cells.train()
    cells.train()
    with pymonitor.watch(guard=guard, log_dir=tmp_path / "second") as second:
        cells.train()
    assert cells.as_bytes() == state
    assert patched_places() == places
    assert losses_in(tmp_path / "first") == expected[:10]
    assert losses_in(tmp_path / "second") == expected[20:]
    assert [step["step"] for step in read_steps(tmp_path / "second")] == list(range(20, 30))
    assert faults(first) == faults(second) == {}
    assert "resumed" not in repr(second)


def test_checkpoint_that_an_earlier_cell_has_loaded_is_compared_with_its_save(tmp_path):
    with pymonitor.watch(log_dir=tmp_path):
        (cells := Cells()).train()
        torch.save([cells.model.state_dict(), cells.optimizer.state_dict()], tmp_path / "saved.pt")
    (cells := Cells()).optimizer.load_state_dict(torch.load(tmp_path / "saved.pt")[1])
    with pymonitor.watch(log_dir=tmp_path) as run:
        cells.train()
    assert faults(run)["bad_resume"].evidence["lost"] == ["weights"]


def test_schedule_that_is_made_in_one_block_does_not_hide_the_steps_from_the_next(tmp_path):
    with pymonitor.watch(log_dir=tmp_path / "first"):
        (cells := Cells(has_schedule=True)).train()
    assert cells.optimizer.step.__wrapped__ is torch.optim.AdamW.step
    with pymonitor.watch(log_dir=tmp_path / "second"):
        losses = cells.train()
    assert losses_in(tmp_path / "second") == losses


def test_function_that_a_cell_has_imported_by_name_is_seen(tmp_path, monkeypatch):
    main = types.ModuleType("__main__")
    main.clip = original = torch.nn.utils.clip_grad_norm_
    monkeypatch.setitem(sys.modules, "__main__", main)
    cells = Cells()
    main.step = cells.optimizer.step
    with pymonitor.watch(log_dir=tmp_path):
        loss_on(cells.model, next(iter(make_loader()))).backward()
        norm = main.clip(cells.model.parameters(), 1e-3)
        main.step()
        main.save = torch.save
    assert read_steps(tmp_path)[0]["grad_norm"] == pytest.approx(norm.item())
    assert (main.clip, main.step, main.save) == (original, cells.optimizer.step, torch.save)


def test_patch_that_a_library_makes_within_the_block_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "save", torch.save)  # so that it is put back
    with pymonitor.watch(log_dir=tmp_path):
        inner = torch.save
        torch.save = theirs = lambda *args: inner(*args)
    assert torch.save is theirs
    torch.save(1, saved := io.BytesIO())
    assert torch.load(io.BytesIO(saved.getvalue())) == 1


@pytest.mark.parametrize("guard", [False, True])
def test_bad_sample_is_named_and_skipped_only_under_guard(tmp_path, guard):
    cells = Cells(has_schedule=True)
    with pymonitor.watch(guard, log_dir=tmp_path) as run:
        cells.train(math.nan)
    assert faults(run)["bad_samples"].evidence["indices"] == [BAD_SAMPLE]
    assert is_finite(cells.model) == guard
    assert guard or "With watch(guard=True), step 5 would" in " ".join(repr(run).split())


def test_advice_names_no_flag_of_the_command(tmp_path, capsys):
    cells = Cells()
    cells.model.register_forward_hook(lambda _, x, y: (y * 0 - 1).sqrt())
    with pymonitor.watch(log_dir=tmp_path) as run:
        cells.train(epochs=4)
    said = " ".join(f.message for f in run.findings()) + capsys.readouterr().err
    assert "watch(trace=True)" in faults(run)["nonfinite"].message
    assert how_to_set("on_divergence", "rewind", "block") in said
    assert "--guard" not in said
    assert pymonitor.diagnose(tmp_path) == run.findings()


def test_trace_names_the_line_and_ends_with_the_block(tmp_path):
    cells = Cells()
    cells.model.register_forward_hook(lambda _, x, y: (y * 0 - 1).sqrt())
    with pymonitor.watch(trace=True, log_dir=tmp_path) as run:
        next(batches := iter(make_loader()))
        cells.train()
    next(batches)
    evidence = faults(run)["nonfinite"].evidence
    assert (evidence["op"], evidence["file"]) == ("sqrt", __file__)
    assert not torch._C._len_torch_dispatch_stack() + torch._C._len_torch_function_stack()


@pytest.mark.parametrize("switches", [{}, {"trace": True}, {"guard": True}])
def test_weights_that_an_earlier_block_has_broken_are_the_cause(tmp_path, switches):
    cells = Cells()
    with pymonitor.watch(log_dir=tmp_path) as first:
        next(cells.model.parameters()).register_hook(lambda gradient: gradient * math.nan)
        cells.train()
    assert "cause" not in faults(first)["nonfinite"].evidence
    with pymonitor.watch(log_dir=tmp_path, **switches) as run:
        cells.train()
    evidence = faults(run)["nonfinite"].evidence
    assert (evidence["cause"], evidence["parameter"]) == ("bad_weights", "0.weight")
    assert "Next: Make the model again" in repr(run)


def test_program_that_clips_is_not_told_of_it_under_guard(tmp_path):
    cells = Cells()
    with pymonitor.watch(guard=True, log_dir=tmp_path) as run:
        for batch in [*make_loader()] * 12:
            cells.optimizer.zero_grad()
            loss_on(cells.model, batch).backward()
            nn.utils.clip_grad_norm_(cells.model.parameters(), 1.0)
            cells.optimizer.step()
    assert "muted" not in repr(run)
    assert "already_clipped" not in [finding.code for finding in run.findings()]


def test_each_entry_is_a_run_and_an_earlier_one_keeps_its_findings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pymonitor.watch() as first:
        Cells().train(math.nan)
    watch = pymonitor.watch()
    for bad in (math.nan, None):
        with watch as second:
            Cells().train(bad)
    assert len(list(Path("pymonitor-runs").iterdir())) == 3
    assert "bad_samples" in faults(first)
    assert faults(second) == {}


def test_findings_can_be_asked_for_within_the_block(tmp_path):
    with pymonitor.watch(True, log_dir=tmp_path) as run:
        assert run.findings() == []
        (cells := Cells()).train(math.nan)
        assert "bad_samples" in faults(run)
        cells.train()
    assert len(read_steps(tmp_path)) == 20


@pytest.mark.parametrize("error", [IndexError, KeyboardInterrupt])
def test_exception_passes_through_and_is_the_ending(tmp_path, error):
    cells, places = Cells(), patched_places()

    def fail():
        cells.train()
        raise error

    with pytest.raises(error), pymonitor.watch(log_dir=tmp_path) as run:
        fail()
    assert patched_places() == places
    assert ("crashed" in faults(run)) == (error is IndexError)
    assert ("Ctrl-C" in repr(run)) == (error is KeyboardInterrupt)


def test_block_leaves_no_thread_no_logging_and_no_model_behind(tmp_path):
    gc.collect()
    before, logger = set(threading.enumerate()), logging.getLogger("pymonitor.findings")
    level = logger.level
    for steps in (0, 1):
        cells = Cells()
        with pymonitor.watch(True, log_dir=tmp_path) as run:
            cells.train(epochs=steps)
        for thread in filter(is_ours, set(threading.enumerate()) - before):
            thread.join(5)
            assert not thread.is_alive()
    model = weakref.ref(cells.model)
    del cells
    assert model() is None
    assert logger.level == level
    assert "10 points" in repr(run)


def test_block_within_a_block_is_the_outer_ones(tmp_path, capsys):
    with pymonitor.watch(log_dir=tmp_path / "outer"):
        with pymonitor.watch(log_dir=tmp_path / "inner") as inner:
            (cells := Cells()).train(math.nan)
        cells.train()
    assert "is watching already" in capsys.readouterr().err
    assert "bad_samples" in faults(inner)
    assert len(read_steps(tmp_path / "outer")) == 20


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((nn.Linear(1, 1),), TypeError, "finds the model"),
        ((False, False, __file__), ValueError, "folder"),
    ],
)
def test_wrong_argument_is_refused_before_the_block(arguments, error, words):
    with pytest.raises(error, match=words):
        pymonitor.watch(*arguments)


def test_optimizer_that_lies_unused_is_not_blamed(tmp_path, capsys):
    cells = Cells()
    unused = torch.optim.SGD(cells.model.parameters())
    with pymonitor.watch(log_dir=tmp_path):
        cells.train(math.nan)
    assert "found a fault" not in capsys.readouterr().err
    assert (len(read_steps(tmp_path)), unused.state) == (10, {})


def test_wrapper_from_an_earlier_cell_has_the_blocks_folder_only_within_it(tmp_path):
    cells = Cells()
    cells.optimizer = MonitoredOptimizer(cells.optimizer, cells.model)
    for name in ("first", "second"):
        cells.train()
        with pymonitor.watch(log_dir=tmp_path / name) as run:
            losses = cells.train(math.nan)
        cells.train()
        assert losses_in(tmp_path / name)[:5] == losses[:5]
        assert len(read_steps(tmp_path / name)) == 10
        assert set(faults(run)["bad_samples"].evidence["indices"]) == {BAD_SAMPLE}
    assert cells.optimizer.summary()["steps"] == 60
    cells.optimizer.close()


def test_wrapper_that_takes_no_step_in_the_block_is_left_alone(tmp_path):
    old = Cells()
    old.optimizer = MonitoredOptimizer(old.optimizer, old.model, log_dir=tmp_path / "old")
    old.train()
    writer = old.optimizer._monitor.recorder.writer
    with pytest.raises(ZeroDivisionError), pymonitor.watch(log_dir=tmp_path / "failed"):
        _ = 1 / 0
    with pymonitor.watch(log_dir=tmp_path / "new") as run:
        Cells().train()
    assert old.optimizer._monitor.recorder.writer is writer
    assert "Read a pymonitor run. 10 points" in repr(run)
    old.optimizer.close()
    assert "crashed" not in [finding.code for finding in pymonitor.diagnose(tmp_path / "old")]


def test_crash_before_the_first_step_keeps_nothing_for_a_retry(tmp_path):
    activations = []

    def fail():
        cells, held = Cells(), torch.ones(1)
        activations.append(weakref.ref(held))
        raise torch.OutOfMemoryError(f"out of memory in {type(cells.model)}")

    with contextlib.suppress(torch.OutOfMemoryError), pymonitor.watch(log_dir=tmp_path) as run:
        fail()
    assert "out_of_memory" in faults(run)
    gc.collect()
    assert activations[0]() is None


def test_failure_after_the_block_is_not_its_ending(tmp_path):
    with pymonitor.watch(log_dir=tmp_path):
        Cells().train()
    fail_latest(ValueError("in the plotting"))
    assert "crashed" not in [finding.code for finding in pymonitor.diagnose(tmp_path)]


def test_report_that_fails_raises_nothing_into_the_program(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(closing, "make_report", lambda *_: {}["a fault of ours"])
    with pymonitor.watch(log_dir=tmp_path) as run:
        Cells().train()
    assert run.findings() == []
    assert "could not make the report" in capsys.readouterr().err


def test_interrupt_while_the_block_ends_still_undoes_the_patches(tmp_path, monkeypatch):
    def interrupt(swaps):
        raise KeyboardInterrupt

    cells, places = Cells(), patched_places()
    with contextlib.suppress(KeyboardInterrupt), pymonitor.watch(log_dir=tmp_path):
        cells.train()
        monkeypatch.setattr(earlier, "rebind", interrupt)
    assert patched_places() == places


@pytest.mark.parametrize("has_wrapper", [False, True])
def test_copies_of_the_statistics_go_unless_a_wrapper_needs_them(tmp_path, has_wrapper):
    cells = Cells()
    if has_wrapper:
        cells.optimizer = MonitoredOptimizer(cells.optimizer, cells.model)
    with pymonitor.watch(guard=True, log_dir=tmp_path):
        cells.train()
    assert bool(cells.model[1]._load_state_dict_post_hooks) == has_wrapper


def test_trace_is_not_begun_on_a_thread_that_the_block_cannot_end_it_on(tmp_path, capsys):
    with ThreadPoolExecutor(1) as pool:
        with pymonitor.watch(trace=True, log_dir=tmp_path):
            pool.submit(lambda: Cells().train()).result()
        assert not pool.submit(torch._C._len_torch_dispatch_stack).result()
    assert "traces only the thread" in capsys.readouterr().err
    assert len(read_steps(tmp_path)) == 10
