"""torch's walker of nested containers, which is private to it.

It takes an unregistered subclass of a container for a leaf, runs the code that another library has
registered for its own, and does not stop at a cycle. So it is for trees that are known to be plain.
`capture.contents.Contents` makes such a tree of a program's batch.
"""

from collections.abc import Callable
from typing import Any

from torch.utils import _pytree


def leaves(tree: Any) -> list[Any]:
    """In order. `None` is a leaf."""
    return _pytree.tree_leaves(tree)


def map_leaves(
    convert: Callable[[Any], Any], tree: Any, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    return _pytree.tree_map(convert, tree, is_leaf=is_leaf)


def register_dict(kind: type[dict[str, Any]]) -> None:
    """Has a subclass of our own walked like a dict."""
    _pytree.register_pytree_node(
        kind,
        lambda entries: (list(entries.values()), list(entries)),
        lambda values, keys: kind(zip(keys, values, strict=True)),
    )
