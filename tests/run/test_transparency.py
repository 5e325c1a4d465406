"""A program gives the same result, and holds the same objects, as under `python`."""

import contextlib
import copy
import gc
import io
import itertools
import math
import pickle
import signal
import sys
import threading
import weakref

import cloudpickle
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from pymonitor import MonitoredOptimizer
from pymonitor.capture.passes import Pass
from pymonitor.checks.loop.helpers.view import Loop
from pymonitor.guard.step import Guard
from pymonitor.run.pending import PendingStep
from tests.run.programs import (
    BAD_SAMPLE,
    is_finite,
    loss_on,
    make_data,
    make_loader,
    make_network,
    plain,
    seeded,
    watch,
    watch_unchanged,
)
from tests.support import only, run_python

either_mode = pytest.mark.parametrize("guards", [False, True])


def train_step(model, optimizer, batch):
    optimizer.zero_grad()
    loss_on(model, batch).backward()
    optimizer.step()


@contextlib.contextmanager
def without_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Alarm:
    def ring(self, number, frame):
        raise TimeoutError("the program's own")


def ring_without_arguments(number, frame):
    del number, frame
    raise TimeoutError("the program's own")


@pytest.mark.parametrize(
    "handler", [Alarm().ring, lambda *_: Alarm().ring(None, None), ring_without_arguments]
)
@pytest.mark.parametrize(
    ("owner", "method"),
    [
        (Guard, "step"),
        (PendingStep, "before_backward"),
        (PendingStep, "take_batches"),
        (Pass, "_describe"),
        (Loop, "gradient_versions"),
    ],
)
def test_exception_of_a_signal_handler_reaches_the_program(
    tmp_path, monkeypatch, owner, method, handler
):
    original, signals = getattr(owner, method), [signal.SIGUSR1]

    def interrupted(*args):
        if signals:
            signal.raise_signal(signals.pop())
        return original(*args)

    def program():
        with pytest.raises(TimeoutError, match="program's own"):
            plain()
        return plain()

    monkeypatch.setattr(owner, method, interrupted)
    earlier = signal.signal(signal.SIGUSR1, handler)
    try:
        run = watch(program, tmp_path)
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert "Training goes on" not in run.said


def test_blocked_signals_wait_and_no_thread_of_ours_is_listed(tmp_path):
    (tmp_path / "train.py").write_text("""if True:
        import os, signal, threading, time, torch
        weight = torch.ones(1, requires_grad=True)
        weight.sum().backward()
        torch.optim.SGD([weight]).step() or (kept := torch.optim.Adam([weight])).step()
        assert threading.enumerate() == [threading.current_thread()]
        assert threading.active_count() == 1
        time.sleep(0.2)
        blocked = {signal.SIGTERM, signal.SIGUSR1}
        signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
        for number in blocked:
            os.kill(os.getpid(), number)
        time.sleep(0.3)
        print({signal.sigwait(blocked), signal.sigwait(blocked)} == blocked)
    """)
    source = """
        import os, sys
        os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
        from pymonitor.cli import main
        main(sys.argv[1:])
    """
    arguments = "run", f"--log-dir={tmp_path}/log", tmp_path / "train.py"
    assert run_python(source, *arguments).stdout == "True\n"


def test_users_code_on_our_threads_has_the_programs_signals():
    masks = []

    def sink(record):
        masks.append(signal.pthread_sigmask(signal.SIG_BLOCK, ()))

    weight = torch.ones(1, requires_grad=True)
    with MonitoredOptimizer(torch.optim.SGD([weight]), sinks=[sink]) as optimizer:
        optimizer.step()
    assert masks == [signal.pthread_sigmask(signal.SIG_BLOCK, ())]


@either_mode
def test_threads_that_share_an_optimizer_lose_no_step(tmp_path, guards):
    calls = []

    class Counting(torch.optim.SGD):
        def step(self):
            calls.append(1)

    def program():
        weight = torch.ones(1, requires_grad=True)
        optimizer = Counting([weight])
        threads = [
            threading.Thread(target=lambda: [optimizer.step() for _ in range(100)])
            for _ in range(3)
        ]
        interval = sys.getswitchinterval()
        sys.setswitchinterval(1e-5)
        try:
            [thread.start() for thread in threads], [thread.join() for thread in threads]
        finally:
            sys.setswitchinterval(interval)

    assert watch(program, tmp_path, guards=guards).column("step") == list(range(300))
    assert len(calls) == 300


@pytest.mark.filterwarnings("ignore:.*(worker processes|fork)")
def test_worker_finds_the_loader_as_the_program_made_it(tmp_path):
    class Reporting(Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return [type(part).__name__ for part in vars(self.loader).values()]

    def program():
        data = Reporting()
        data.loader = DataLoader(data, 2, num_workers=1, collate_fn=list)
        return list(data.loader)

    watch_unchanged(program, tmp_path)


def test_data_set_is_asked_for_its_length_no_more_often(tmp_path):
    class Counting(Dataset):
        asked = 0

        def __len__(self):
            self.asked += 1
            return 8

        def __getitem__(self, index):
            return index

    def program():
        return [*DataLoader(data := Counting(), 2, shuffle=True)], data.asked

    watch_unchanged(program, tmp_path)


@either_mode
def test_copies_and_pickles_hold_nothing_of_ours(tmp_path, guards):
    def program():
        class Own(torch.optim.SGD):
            def step(self):
                return super().step()

            def __getstate__(self):
                return vars(self)

        model = make_network()
        optimizer = Own(model.parameters(), 0.01)
        for batch in make_loader(sampler=range(12)):
            train_step(model, optimizer, batch)
        dumped = cloudpickle.dumps((model, optimizer))
        assert b"pymonitor" not in dumped
        torch.jit.script(copy.deepcopy(model))
        loaded = pickle.loads(dumped)
        train_step(*loaded, batch)
        return model, loaded[0], sorted(vars(optimizer))

    watch_unchanged(program, tmp_path, guards=guards)


@either_mode
@pytest.mark.parametrize("steps", [0, 1, 2, 17, 18])
def test_model_and_optimizer_are_freed_on_the_programs_line(tmp_path, guards, steps):
    def program():
        with without_collector():
            model = nn.Sequential(make_network(), nn.Linear(1, 1).requires_grad_(False))
            optimizer = torch.optim.AdamW(model[0].parameters())
            for _ in range(steps):
                train_step(model, optimizer, make_data().tensors)
            parts = model, model[1].weight, optimizer, model[0][0].weight
            references, parts = list(map(weakref.ref, parts)), None
            del model
            alive = [[reference() is not None for reference in references]]
            del optimizer
            return [*alive, [reference() is not None for reference in references]]

    seeded(program)  # the first optimizer of a process is held by the frames of an import
    run = watch_unchanged(program, tmp_path, guards=guards)
    assert run.result == [[False, False, True, True], [False] * 4]


def test_batches_of_a_pass_that_is_not_trained_on_are_freed(tmp_path):
    def program():
        optimizer, given, most = torch.optim.SGD(make_network().parameters()), [], 0
        for inputs, _ in make_loader():
            given.append(weakref.ref(inputs))
            most = max(most, sum(reference() is not None for reference in given))
        return most, optimizer.state

    assert watch_unchanged(program, tmp_path).result[0] == 1


def test_last_batch_of_a_loop_that_was_left_is_freed(tmp_path):
    def program():
        model = make_network()
        optimizer = torch.optim.SGD(model.parameters())
        for batch in make_loader():
            train_step(model, optimizer, batch)
            break
        reference, batch = weakref.ref(batch[0]), None
        return reference() is None

    assert watch_unchanged(program, tmp_path).result


def test_micro_batches_that_are_all_fetched_for_the_first_step_are_inspected(tmp_path):
    def program():
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters())
        batches = iter(make_loader(math.nan, sampler=range(20, 40)))
        for batch in [next(batches) for _ in range(3)]:
            loss_on(model, batch).backward()
        optimizer.step()

    finding = only(watch(program, tmp_path, guards=True).findings(), "bad_samples")
    assert finding.evidence["indices"] == [BAD_SAMPLE]


def test_wrapper_decides_as_it_would_though_its_loss_is_found(tmp_path):
    def program():
        model = nn.Linear(4, 1)
        with MonitoredOptimizer(torch.optim.SGD(model.parameters()), model) as optimizer:
            for step, batch in enumerate(make_loader()):
                optimizer.zero_grad()
                (loss_on(model, batch) + (math.inf if step == 3 else 0)).backward()
                optimizer.step()
        return model, optimizer.summary()

    run = watch_unchanged(program, tmp_path)
    assert (run.column("loss")[3], run.column("action")[3]) == (math.inf, "apply")


def test_step_that_a_function_returned_from_is_still_looked_at(tmp_path):
    def program():
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters())
        for batch in make_loader(math.nan):
            if not loss_on(model, batch).isfinite():
                return weakref.ref(optimizer)
            train_step(model, optimizer, batch)
        return None

    run = watch(program, tmp_path)
    assert run.result() is None
    assert only(run.findings(), "bad_samples").evidence["indices"] == [BAD_SAMPLE]


def test_saved_model_is_the_same_under_the_guard(tmp_path):
    def program():
        torch.save(plain()["model"], saved := io.BytesIO())
        return saved.getvalue()

    watch_unchanged(program, tmp_path, guards=True)


def test_parameters_and_data_can_still_be_swapped(tmp_path):
    def program():
        model, data = nn.Linear(4, 1), torch.ones(4, 4)
        optimizer = torch.optim.SGD(model.parameters())
        for inputs in DataLoader(data, 4):
            train_step(model, optimizer, (inputs, inputs[:, :1]))
        del inputs
        optimizer.zero_grad()
        for tensor in (model.bias, data):
            torch.utils.swap_tensors(tensor, type(tensor)(torch.zeros_like(tensor)))
        return model

    watch_unchanged(program, tmp_path)


def test_iterator_has_just_the_methods_that_it_would_have(tmp_path):
    def program():
        names = ("__len__", "__getitem__", "__contains__", "__copy__", "__enter__")
        has = [hasattr(iter(make_loader()), name) for name in names]
        return has, [len(list(branch)) for branch in itertools.tee(make_loader())]

    assert watch_unchanged(program, tmp_path).result[1] == [10, 10]


def test_functions_that_are_replaced_can_be_pickled_and_scripted(tmp_path):
    def backward(loss: torch.Tensor) -> None:
        torch.autograd.backward(loss)

    def program():
        torch.optim.SGD([torch.ones(1)])
        clips = nn.utils.clip_grad_norm_, nn.utils.clip_grads_with_norm_
        functions = *clips, torch.save, threading.enumerate, threading.active_count
        assert pickle.loads(pickle.dumps(functions)) == functions
        return torch.jit.script(backward).code

    watch_unchanged(program, tmp_path)


def test_optimizer_that_takes_over_anothers_attributes_is_still_guarded(tmp_path):
    def program():
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters())
        vars(optimizer).update(vars(torch.optim.SGD(model.parameters(), 0.01)))
        for batch in make_loader(math.nan):
            train_step(model, optimizer, batch)
        return model

    run = watch(program, tmp_path, guards=True)
    assert is_finite(run.result)
    assert None not in run.column("loss")[1:]
    assert "missed" not in run.said


@pytest.mark.parametrize("mistake", ["eval", "left out"])
def test_checks_of_the_loop_let_go_of_what_they_have_looked_at(tmp_path, mistake):
    def program():
        model = make_network().train(mistake != "eval")
        optimizer = torch.optim.SGD(model[mistake == "left out" :].parameters())
        train_step(model, optimizer, make_data().tensors)
        references = [weakref.ref(model[2]), weakref.ref(model[0].weight)]
        del model
        for _ in range(20):
            optimizer.step()
        return [reference() is None for reference in references]

    assert watch_unchanged(program, tmp_path).result == [True, mistake == "left out"]


def test_wrappers_pickle_does_not_name_the_commands_folder(tmp_path):
    def program():
        (optimizer := MonitoredOptimizer(torch.optim.SGD([torch.ones(1)]))).step()
        return pickle.dumps(optimizer)

    assert tmp_path.name.encode() not in watch(program, tmp_path).result
