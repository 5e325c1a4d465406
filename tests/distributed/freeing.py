"""Which thread frees what, as a job ends. test_ranks.py runs this file on every rank at once."""

import threading
import weakref
from unittest import mock

from torch import distributed as dist
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

from pymonitor import MonitoredOptimizer
from pymonitor.checks.timing.helpers.store import StoreClient
from tests.distributed.fixtures import world  # noqa: F401
from tests.support import make_batch, train_step


def train_and_drop(steps):
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = MonitoredOptimizer(optim.SGD(model.parameters(), 0.01), model)
    for step in range(steps):
        train_step(model, optimizer, make_batch(step))
    return weakref.ref(model)


def test_gloos_thread_is_never_the_last_to_hold_our_message():
    """It would need the GIL, which the thread that frees the group holds as it waits for it."""
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        assert train_and_drop(2)() is None
    dist.barrier()
    assert all_reduce.call_args.args[0]._use_count() > 1  # Python's own is one


def test_model_goes_with_the_program_while_the_store_is_being_read():
    answered = threading.Event()

    def read(client, ranks):
        answered.wait()
        return [b""]

    with mock.patch.object(StoreClient, "read", read):
        try:
            assert train_and_drop(48)() is None
        finally:
            answered.set()
