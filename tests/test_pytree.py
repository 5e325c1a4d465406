"""These fail if torch changes what we rely on in its private walker."""

from pymonitor import pytree
from pymonitor.formats.incidents import Fields


def test_leaves_come_in_the_order_of_insertion_and_include_none():
    assert pytree.leaves({"b": [1, (2, None)], "a": Fields(z="text", y=3)}) == [
        1,
        2,
        None,
        "text",
        3,
    ]


def test_mapping_keeps_each_container_and_stops_where_it_is_told():
    mapped = pytree.map_leaves(str, (Fields(x=1), [2]), is_leaf=lambda item: item == [2])
    assert mapped == ({"x": "1"}, "[2]")
    assert type(mapped[0]) is Fields
