"""How a pass over a DataLoader began, from which diagnosis tells whether its data repeats."""

import re
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from pymonitor.tracking.contents import Contents
from pymonitor.tracking.fingerprint import Fingerprint, take_fingerprint
from pymonitor.tracking.progress import length_of

OPENING = 16  # batches
# Workers that each shuffle the whole stream take longer to meet the same samples.
_BATCHES_OF_A_STREAM = 256
# Where samplers and streams keep those that they wrap.
_WRAPPED = ("batch_sampler", "sampler", "dataset", "_ex_iterable", "ex_iterable")
_SHUFFLING_NAME = re.compile(r"(?<!No)(?<!Non)(?<!Un)(Random|Shuffl)")
_LIBRARIES = ("torch", "accelerate", "datasets")


class Shuffler(NamedTuple):
    """A sampler or a stream that, by its settings or its name, means to shuffle."""

    name: str
    has_set_epoch: bool
    epoch: int | None  # what it was last told
    moves_samples: bool  # one by one for certain, and not perhaps a few whole blocks


class Order:
    """The training thread only appends and counts, so another may read at any time."""

    def __init__(self, loader: DataLoader[Any], dataset_number: int) -> None:
        self.dataset_number, self.dataset = dataset_number, type(loader.dataset).__name__
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self.has_length = hasattr(type(loader.dataset), "__len__")
        self.workers = loader.num_workers  # who take turns, a batch each
        self.has_persistent_workers = loader.persistent_workers
        self.shuffler = _find_shuffler(loader)
        self._length = length_of(loader) if self.shuffler and not self.is_stream else None
        self._is_unbatched = loader.batch_sampler is None
        self.draws: list[list[Hashable]] = []
        self.fingerprints: list[Fingerprint] = []
        self.is_complete = False
        self._batches = 0
        self._draws_wanted = 0 if self.is_stream else OPENING + 3 * self.workers
        if self.workers > 1:
            self._fingerprints_wanted = self._draws_wanted or _BATCHES_OF_A_STREAM
        else:
            self._fingerprints_wanted = OPENING if self.is_stream and self.shuffler else 0

    def wants_draws(self) -> bool:
        return self._batches < self._draws_wanted

    def add(self, contents: Contents, indices: list[Hashable]) -> None:
        if self.wants_draws():
            self.draws.append(indices)
        self._batches += 1
        self.is_complete = self._batches == self._length
        if self._batches <= self._fingerprints_wanted:
            # Without batching, an item may be a sample or a whole batch.
            is_one_sample = self._is_unbatched and all(len(s) < 2 for s in contents.shapes)
            try:
                self.fingerprints.append(take_fingerprint(contents, is_one_sample))
            except Exception:  # such as a type that NumPy lacks
                self._fingerprints_wanted = 0


def _find_shuffler(loader: DataLoader[Any]) -> Shuffler | None:
    """It reads attributes as they are stored, and so runs none of the program's code."""
    if isinstance(loader.dataset, IterableDataset):
        parts = list(_parts_of(loader.dataset, _WRAPPED))
    else:
        outermost = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        parts = list(_parts_of(outermost, _WRAPPED[:2]))
    for count, part in enumerate(parts, 1):
        kind, attributes = type(part), getattr(part, "__dict__", {})
        settings = [
            bool(value)
            for name, value in attributes.items()
            if "shuffl" in name and isinstance(value, int | None)
        ]
        if settings and not any(settings):
            return None
        has_set_epoch = hasattr(kind, "set_epoch")
        # A library's wrappers have the method only to pass the call on.
        if settings or _SHUFFLING_NAME.search(kind.__name__) or (has_set_epoch and _is_own(part)):
            named = parts[0] if isinstance(loader.dataset, IterableDataset) else part
            epoch = getattr(named, "__dict__", {}).get("epoch")
            return Shuffler(
                type(named).__name__,
                has_set_epoch=hasattr(type(named), "set_epoch"),
                epoch=epoch if isinstance(epoch, int) else None,
                moves_samples=not any(map(_is_own, parts[:count])),
            )
    return None


def _parts_of(part: Any, names: tuple[str, ...]) -> Iterator[Any]:
    for _ in range(8):
        yield part
        attributes = getattr(part, "__dict__", {})
        part = next((attributes[n] for n in names if attributes.get(n) is not None), None)
        if part is None:
            return


def _is_own(part: object) -> bool:
    return type(part).__module__.partition(".")[0] not in _LIBRARIES
