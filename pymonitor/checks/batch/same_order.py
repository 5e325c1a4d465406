"""Whether a shuffling loader began two epochs in the same way, beyond what chance would do."""

import itertools
from collections.abc import Hashable, Sequence

from pymonitor.capture.order import OPENING, Order
from pymonitor.diagnosis.finding import found
from pymonitor.records import Finding

# Twelve samples have 479 million orders.
_MIN_SAMPLES = 12
# Where whole batches or blocks may be what is shuffled.
_MIN_BATCHES = 8


def compare(earlier: Order, later: Order) -> bool | None:
    """`None` if too little has been seen to say."""
    first, second = earlier.shuffler, later.shuffler
    # One that is told the epoch, and does not say that it shuffles, may want it for another end.
    if not (first and second and (second.says_so or first.epoch == second.epoch)):
        return False
    pairs = list(zip(_opening(earlier), _opening(later), strict=False))
    if any(before != now or not now for before, now in pairs):
        return False
    batches = [tuple(now) for _, now in pairs]
    samples = list(itertools.chain.from_iterable(batches))
    # The order within an epoch's only batch does not matter.
    is_enough = len(set(batches)) >= (2 if second.moves_samples else _MIN_BATCHES)
    if is_enough and len(set(samples)) >= _MIN_SAMPLES and (later.is_stream or _is_mixed(samples)):
        return True
    return False if len(pairs) >= OPENING else None


def describe(earlier: Order, later: Order, epoch: int, step: int) -> Finding:
    assert earlier.shuffler
    assert later.shuffler
    shuffler = later.shuffler
    owner = "dataset" if later.is_stream else "sampler"
    if shuffler.has_set_epoch and shuffler.epoch == earlier.shuffler.epoch:
        advice = f"Call the {owner}'s set_epoch(epoch) before each epoch."
    elif later.is_stream and later.has_persistent_workers:
        advice = (
            "Persistent workers keep their own copy of the data set, which set_epoch does not "
            "reach. Pass persistent_workers=False, or let the seed change inside __iter__."
        )
    else:
        advice = (
            "Its random numbers start from the same seed each epoch. Seed once, before the first "
            "epoch, or add the epoch's number to the seed."
        )
    return found(
        "repeated_data",
        "warning",
        step,
        f"The loader's {shuffler.name} is meant to shuffle, but epoch {epoch} began with the same "
        f"batches, in the same order, as the epoch before it. {advice}",
        origin="epochs",
        epoch=epoch,
        shuffler=shuffler.name,
    )


def _opening(order: Order) -> list[Sequence[Hashable]]:
    if order.is_stream:
        return [fingerprint.rows for fingerprint in order.fingerprints[:OPENING]]
    return list(order.draws[:OPENING])


def _is_mixed(indices: list[Hashable]) -> bool:
    """Whatever its name, a sampler that counts up or down does not shuffle."""
    numbers = [index for index in indices if isinstance(index, int)]
    falls = sum(before > after for before, after in itertools.pairwise(numbers))
    return len(numbers) < len(indices) or 3 <= falls <= len(numbers) - 4
