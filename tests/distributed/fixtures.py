import datetime

import pytest
from torch import distributed as dist


@pytest.fixture(scope="session", autouse=True)
def world():
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    yield
    dist.barrier()
    dist.destroy_process_group()


def assert_same_on_every_rank(value):
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, repr(value))
    assert set(gathered) == {repr(value)}
