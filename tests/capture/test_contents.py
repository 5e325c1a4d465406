"""`track` takes any batch, leaves it as it was, and never raises."""

import collections
import dataclasses
import io
import math
import sys
import tracemalloc
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from pymonitor import track
from pymonitor.capture.contents import Contents
from pymonitor.capture.tracker import BatchTracker
from pymonitor.diagnosis.engine import Engine
from tests.support import Run, only, run_python


def follow(batches, norm=math.nan, **arguments):
    run = Run()
    for _ in track(batches, run.optimizer, **{"progress": False, **arguments}):
        run.step(norm)
    findings = run.optimizer.findings()
    assert run.optimizer.close()
    return run.optimizer.summary(), findings


def refuse(*_):
    raise AssertionError("the program's own code was run")


@dataclasses.dataclass(eq=False)
class Node:
    neighbours: list


@pytest.mark.filterwarnings("ignore:The PyTorch API of")
def test_awkward_batches_pass_through_without_their_code_being_run():
    lazy = {"__getitem__": mock.Mock(side_effect=refuse), "__iter__": refuse, "__len__": refuse}
    lazy.update(items=refuse, values=refuse)
    with torch.inference_mode():
        inference = torch.ones(2)
    batches = [
        *(type("Lazy", (base,), lazy)() for base in (dict, list, collections.abc.Mapping)),
        torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
        torch.masked.masked_tensor(torch.ones(2), torch.ones(2, dtype=torch.bool)),
        [torch.ones(n, 2, dtype=torch.complex64).conj() for n in range(3)],
        (inference, torch.ones(2).to(torch.float8_e4m3fn), torch.ones(1).expand(10**6, 10**6)),
        Node,
    ]
    summary, _ = follow(batches)
    assert (summary["steps"], summary["dropped"]) == (len(batches), 0)
    lazy["__getitem__"].assert_not_called()


def test_arrays_are_found_behind_a_user_dict():
    lazy = type("Lazy", (collections.UserDict,), {"__getitem__": refuse})
    _, findings = follow([lazy(x=torch.full((2, 2), math.nan), depth="a file")])
    assert only(findings, "nonfinite").evidence["input"] == "batch['x']"


def test_walk_of_a_graph_is_bounded():
    nodes = [Node([]) for _ in range(20)]
    for node in nodes:
        node.neighbours += nodes
    with mock.patch.object(Contents, "_walk", autospec=True, side_effect=Contents._walk) as walk:
        assert not Contents(nodes).is_whole
    assert walk.call_count <= 512


def test_inspected_batch_stays_resizable_and_is_not_converted_whole():
    images = torch.randint(256, (16, 3, 512, 512), dtype=torch.uint8)
    follow([images[:1]])  # whatever is imported on the way
    tracemalloc.start()  # NumPy reports to it
    try:
        _, findings = follow([images])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert only(findings, "nonfinite").evidence["inputs_are_clean"]
    assert peak < images.nbytes
    assert images.resize_(17, 3, 512, 512).shape[0] == 17


def closed_file():
    (file := io.StringIO()).close()
    return file


@pytest.mark.parametrize(
    "make",
    [
        closed_file,
        lambda: None,
        lambda: mock.Mock(["write", "flush"]),
        lambda: mock.Mock(**{"write.side_effect": BrokenPipeError, "encoding": "ascii"}),
    ],
)
def test_stderr_may_be_closed_broken_or_home_made(make, monkeypatch, caplog):
    monkeypatch.setattr(sys, "stderr", make())
    summary, _ = follow([torch.ones(2)] * 3, progress=True)
    assert (summary["steps"], summary["dropped"]) == (3, 0)
    assert "could not" not in caplog.text


def test_bar_asks_no_length_of_the_programs_own_code(capsys):
    class Estimated(IterableDataset):
        def __iter__(self):
            return iter(range(6))

        __len__ = asked = mock.Mock(return_value=2)

    sampler = type("Sampler", (list,), {"__len__": lambda self: Estimated.asked()})([[0]] * 6)
    for loader in (DataLoader(Estimated()), DataLoader([1], batch_sampler=sampler), sampler):
        tracked = track(loader, Run().optimizer)
        assert [sum(1 for _ in tracked) for _ in range(2)] == [6, 6]
        first, second = capsys.readouterr().err.split("epoch 1", 1)
        assert ("/6" in first, "6/6" in second) == (False, True)
    Estimated.asked.assert_not_called()
    list(track(DataLoader(range(7), shuffle=True)))
    assert "7/7" in capsys.readouterr().err


@pytest.mark.parametrize("is_pinned", [False, True])
def test_pinned_memory_is_not_taken_for_borrowed(is_pinned, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda self: is_pinned)
    contents = Contents(torch.frombuffer(bytearray(8), dtype=torch.float32))  # of a fixed size too
    contents.give_back_borrowed(most_bytes=0)
    assert len(contents.arrays) == is_pinned


def test_memory_that_is_freed_or_only_borrowed_is_not_read_later():
    source = """
        import math, mmap, multiprocessing, numpy, torch, pymonitor
        from tests.support import Run, only, run_python

        def mapped(view):
            for value in (math.nan, 1):
                with mmap.mmap(-1, 2**20) as memory:
                    memory.write(numpy.float32(value).tobytes())
                    yield [view(memory)]

        for view in (
            lambda memory: torch.frombuffer(memory, dtype=torch.float32),
            lambda memory: numpy.frombuffer(memory, numpy.float32),
        ):
            run = Run()
            for batch in pymonitor.track(mapped(view), run.optimizer):
                batch.clear()
            run.step(math.nan)
            assert only(run.optimizer.findings(), "nonfinite").evidence["origin"] == "input"

        run = Run()
        for batch in pymonitor.track([torch.ones(2**20)], run.optimizer):
            batch.untyped_storage().resize_(0)
            run.step(math.nan)
        assert only(run.optimizer.findings(), "nonfinite").evidence["batch_is_gone"]
        multiprocessing.set_start_method("spawn")  # the bars have not chosen one
    """
    run_python(source)


@pytest.mark.parametrize(("owner", "name"), [(BatchTracker, "add"), (Engine, "findings")])
def test_failure_of_ours_is_told_and_training_goes_on(owner, name, monkeypatch, caplog):
    monkeypatch.setattr(owner, name, mock.Mock(side_effect=RuntimeError("a bug")))
    assert follow([torch.ones(2)] * 3, norm=1)[0]["applied"] == 3
    assert "a bug" in caplog.text
