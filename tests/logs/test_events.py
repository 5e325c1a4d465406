"""Events that are alike are read together, and must give what protobuf gives for each."""

import math
import random
import struct

import numpy as np
import pytest
from tensorboard.compat.proto.event_pb2 import Event

from pymonitor.formats import event_framing
from pymonitor.logs import event_layout, events
from pymonitor.logs.names import Keys
from pymonitor.logs.table import Table
from tests.logs.logs import write

SPELLINGS = {
    "a/loss": lambda value: {"simple_value": value},
    "b/loss": lambda value: {"simple_value": value},
    "bb/loss": lambda value: {"simple_value": value, "metadata": {"display_name": "b"}},
    "c/loss": lambda value: {"tensor": {"dtype": 1, "float_val": [value]}},
    "d/loss": lambda value: {"tensor": {"dtype": 2, "double_val": [value]}},
    "e/loss": lambda value: {"tensor": {"dtype": 1, "tensor_content": struct.pack("<f", value)}},
    "f/loss": lambda value: {"tensor": {"dtype": 2, "tensor_content": struct.pack("<d", value)}},
}


@pytest.mark.parametrize("block_bytes", [10, 50_000, 2**24])
def test_each_value_is_read_with_its_tag_and_step(tmp_path, monkeypatch, block_bytes):
    chance, frames = random.Random(0), [b"\xff\xff"] * 20
    expected = {tag: [] for tag in SPELLINGS}
    for _ in range(3000 if block_bytes > 10 else 30):
        step = chance.choice([0, -3, *(chance.randrange(2**bits) for bits in (7, 14, 21, 40))])
        event = Event(step=step, wall_time=chance.random() * (chance.random() < 0.9))
        for tag in chance.choice([[tag] for tag in SPELLINGS] + [list(SPELLINGS)]):
            value = chance.choice([0, math.nan, -math.inf, chance.randrange(999) / 8])
            event.summary.value.add(tag=tag, **SPELLINGS[tag](value))
            expected[tag].append((step, value))
        frames.append(event.SerializeToString())
        if chance.random() < 0.05:  # the same fields in another order, as another writer may
            frames[-1] = b"".join(
                Event(**{name: getattr(event, name)}).SerializeToString()
                for name in ("summary", "step", "wall_time")
            )
    monkeypatch.setattr(events, "_BLOCK_BYTES", block_bytes)
    events.read(
        [write(tmp_path, b"".join(map(event_framing.frame, frames)))], table := Table(Keys())
    )
    for tag, pairs in expected.items():
        column = table.column(tag)
        steps = table.column("global step").latest(column.rows)
        np.testing.assert_array_equal(
            np.stack([steps, column.values], 1), np.reshape(pairs, (-1, 2))
        )


def test_events_that_are_alike_are_not_parsed_one_by_one(tmp_path, monkeypatch):
    frames = [
        Event(
            wall_time=step + 1, step=step, summary={"value": [{"tag": tag, "simple_value": step}]}
        )
        for step in range(200, 400)
        for tag in ("loss", "norm", "acc1", "acc5")
    ]
    path = write(tmp_path, b"".join(event_framing.frame(e.SerializeToString()) for e in frames))
    monkeypatch.delattr(event_layout, "parse")
    events.read([path], table := Table(Keys()))
    assert table.column("acc5").values.tolist() == list(range(200, 400))
