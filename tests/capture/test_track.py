import collections
import copy
import itertools
import math
import operator
import pickle
import random
import weakref

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from pymonitor import track
from pymonitor.capture import tracker
from tests.support import Run, only, read_events, read_steps

pytestmark = pytest.mark.filterwarnings("ignore:.*(worker processes|fork)")
Pair = collections.namedtuple("Pair", "x y")


def quiet(loader, run, **arguments):
    return track(loader, run.optimizer, progress=False, **arguments)


@pytest.mark.parametrize(
    "options",
    [{}, {"batch_size": None}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
)
def test_order_and_random_streams_are_unchanged(options):
    def draws(wrap):
        torch.manual_seed(0)
        random.seed(0)
        loader = DataLoader(torch.arange(20.0), **{"batch_size": 3, "shuffle": True, **options})
        passes = (wrap(loader), wrap(loader), loader)
        return [
            (b.tolist(), torch.rand(()).item(), random.random()) for b in itertools.chain(*passes)
        ]

    run = Run()
    assert draws(lambda loader: quiet(loader, run)) == draws(lambda loader: loader)


def test_batches_are_the_very_same_objects_whatever_they_are():
    loop = []
    loop.append(loop)
    batches = [
        {"a": [torch.ones(2), (torch.ones(2, 3), "text")], 3: None},
        Pair(torch.ones(2).to_sparse(), torch.ones(2, requires_grad=True)),
        *(
            None,
            "text",
            object(),
            loop,
            torch.ones(2, device="meta"),
            torch.ones(0),
            torch.ones(()),
        ),
    ]
    run = Run()
    for given, seen in zip(batches, quiet(batches, run), strict=True):
        assert seen is given
        run.step(math.nan)
    assert run.optimizer.close()
    assert run.optimizer.summary()["dropped"] == 0


def test_length_and_attributes_are_the_loaders():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(4))

    run, loader = Run(), DataLoader(range(10), batch_size=3)
    assert len(quiet(loader, run)) == 4
    assert quiet(loader, run).dataset is loader.dataset
    for endless in (DataLoader(Stream()), (n for n in range(4))):
        tracked = quiet(endless, run)
        assert len(list(tracked)) == 4
        with pytest.raises(TypeError):
            len(tracked)


def test_each_pass_is_an_epoch_however_it_is_made_or_ends(tmp_path):
    run = Run(log_dir=tmp_path)
    tracked = quiet(range(3), run)
    for _ in tracked:
        run.step()
    for _ in tracked:
        run.step()
        break
    iterator = iter(quiet(range(3), run))
    assert (next(iterator), next(iterator)) == (0, 1)
    run.settle(2).optimizer.close()
    seen = [(line["epoch"], line["batches"]) for line in read_steps(tmp_path)]
    assert seen == [(0, 1), (0, 1), (0, 1), (1, 1), (2, 2), (2, 0)]


def test_epochs_go_on_counting_after_a_resume(capsys):
    first, second = Run(), Run()
    list(quiet(range(2), first))
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    list(track(range(2), second.optimizer))
    assert "epoch 1" in capsys.readouterr().err


def test_loaders_error_can_be_caught_and_the_pass_continued():
    iterator = iter(quiet(map(lambda n: 1 // n, [1, 0, -1]), Run()))  # noqa: C417
    next(iterator)
    with pytest.raises(ZeroDivisionError):
        next(iterator)
    assert list(iterator) == [-1]


def test_bar_shows_the_figures(capsys):
    run = Run()
    for index in track(range(40), run.optimizer):
        run.step({30: math.nan, 35: 1e3}.get(index, 1), loss=2.5)
    last = capsys.readouterr().err.strip().split("\r")[-1]
    assert "40/40" in last
    assert "loss 2.5, norm 1, skipped 1, clipped 1" in last


def test_shapes_rates_timing_and_memory_are_logged(tmp_path):
    run = Run(log_dir=tmp_path)
    for index, _ in enumerate(quiet([(torch.ones(4, 7), torch.ones(4))] * 6, run)):
        run.optimizer.observe(1.0, tokens=28)
        if index % 2:
            run.step(loss=None)
    run.optimizer.close()
    first, second, _ = read_steps(tmp_path)
    assert first["shapes"] == [[4, 7], [4]]
    assert [second[name] for name in ("batches", "samples", "length", "lr")] == [2, 8, 7, [0.001]]
    assert 0 <= second["wait"] < second["seconds"]
    events = read_events(tmp_path)
    for tag in ("lr", "step_seconds", "samples_per_second", "tokens_per_second", "memory_bytes"):
        assert events[f"pymonitor/{tag}"][-1][1] > 0


def test_ordinary_batches_are_let_go():
    run, references = Run(), []
    for batch in quiet((torch.ones(4) for _ in range(100)), run):
        references.append(weakref.ref(batch))
        run.step()
    run.optimizer.flush()
    assert sum(reference() is not None for reference in references) <= 1


def test_batches_with_no_step_are_capped_in_bytes_and_the_finding_says_so(monkeypatch):
    monkeypatch.setattr(tracker, "MAX_BYTES", 4000)
    run, references = Run(), []
    for batch in quiet((torch.ones(250) for _ in range(50)), run):
        references.append(weakref.ref(batch))
        assert sum(reference() is not None for reference in references) <= 5
    run.step(math.nan)
    assert "no longer held" in only(run.optimizer.findings(), "nonfinite").message


def test_bad_arguments():
    run = Run()
    with pytest.raises(TypeError, match="MonitoredOptimizers, not AdamW"):
        track([], run.inner)
    with pytest.raises(TypeError, match="iterable, not int"):
        track(3, run.optimizer)
    with pytest.raises(ValueError, match="log_dir"):
        track([], run.optimizer, save_incidents=True)


def test_iterator_is_measured_as_the_loaders():
    run, loader = Run(), DataLoader(range(10), batch_size=3)
    assert len(iter(quiet(loader, run))) == len(iter(loader))
    assert operator.length_hint(iter(quiet((n for n in range(4)), run)), -1) == -1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_deep_copy_or_pickle_is_the_loaders_own(duplicate):
    tracked = quiet(DataLoader(range(4), 2), Run())
    assert type(duplicate(tracked)) is DataLoader
    assert b"pymonitor" not in pickle.dumps(tracked)
    next(iterator := iter(quiet([1, 2, 3], Run())))
    assert list(duplicate(iterator)) == list(iterator) == [2, 3]


def test_shallow_copy_is_still_tracked():
    run = Run()
    for _ in copy.copy(quiet([torch.ones(3)], run)):
        assert "pymonitor/data_wait_seconds" in run.step().scalars()


@pytest.mark.parametrize("make", [list, iter, lambda items: (n for n in items), DataLoader])
def test_iterator_has_the_methods_of_the_loaders_and_can_be_teed(make):
    plain, tracked = iter(make([1, 2])), iter(quiet(make([1, 2]), Run()))
    for name in ("__len__", "__getitem__", "__copy__", "close"):
        assert hasattr(tracked, name) == hasattr(plain, name)
    assert [list(map(int, branch)) for branch in itertools.tee(tracked)] == [[1, 2]] * 2
