"""Threads stand in for the ranks."""

import time
from concurrent.futures import ThreadPoolExecutor

from torch import distributed as dist

from pymonitor.run.barrier import StepBarrier


def on_three_ranks(program, patience):
    store = dist.HashStore()
    ranks = [StepBarrier(store, 3, "key", patience) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(program, range(3), ranks))


def test_ranks_that_step_together_stay_together():
    def program(rank, attendance):
        return all(attendance.are_all_here(step % 3, lambda: True) for step in range(50))

    assert on_three_ranks(program, patience=30) == [True] * 3


def test_rank_that_comes_after_the_others_gave_up_hears_of_it():
    left = []

    def program(rank, attendance):
        while rank == 2 and len(left) < 2:
            time.sleep(0.001)
        left.append(answer := attendance.are_all_here(0, lambda: True))
        return answer

    assert on_three_ranks(program, patience=0.02) == [False] * 3


def test_rank_that_is_a_step_ahead_parts_them():
    def program(rank, attendance):
        return [attendance.are_all_here(dropped, lambda: True) for dropped in (0, rank == 1)]

    assert on_three_ranks(program, patience=30) == [[True, False]] * 3


def test_busy_rank_is_awaited_for_as_long_as_the_device_awaits_it():
    def program(rank, attendance):
        time.sleep(0.3 * (rank == 0))
        return attendance.are_all_here(0, lambda: False)

    assert on_three_ranks(program, patience=0.1) == [True] * 3
