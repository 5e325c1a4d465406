"""Which curves make the rewind act, for inputs that the benchmark's runs do not have."""

import math

import pytest

from tests.rewind.scripted import causes, considered


def learning_then(later, start=120):
    """The loss falls from 7 to 1, and from `start` on it is `later` of the steps since."""

    def loss_at(step, noise):
        level = 1 + 6 * 0.8**step if step < start else later(step - start)
        return level + noise.uniform(-0.05, 0.05)

    return loss_at


def restarting(step):
    return 0.01 if step < 40 or step >= 120 else 0.001


@pytest.mark.parametrize("purpose", [{"rate_at": restarting}, {"edit_at": 120}])
@pytest.mark.parametrize(("level", "length"), [(6.5, 40), (4, 100)], ids=["brief", "mild"])
def test_a_rise_that_the_program_means_may_be_brief_or_mild(purpose, level, length):
    def loss_at(step, noise):
        still_falling = max(0, 120 - step) / 100  # so that the best loss is at the lower rate
        risen = learning_then(lambda since: level if since < length else 1)
        return risen(step, noise) + still_falling

    assert "rise" in causes(loss_at, steps=140)
    assert not causes(loss_at, steps=200, **purpose)


@pytest.mark.parametrize("first", [7.0, 1e9])
def test_a_corrupt_first_batch_does_not_hide_a_later_rise(first):
    risen = learning_then(lambda since: 5)
    assert causes(lambda step, noise: risen(step, noise) if step else first, steps=150) == {"rise"}


@pytest.mark.parametrize(("top", "expected"), [(4, set()), (7, {"creep"})])
def test_a_creep_at_a_constant_rate_counts_once_nearly_all_progress_is_gone(top, expected):
    creeping = learning_then(lambda since: min(1 + since / 40, top), start=60)
    assert causes(creeping, steps=400) == expected


@pytest.mark.parametrize(("level", "is_rewound"), [(1, False), (5, True)])
def test_a_streak_of_skips_is_the_weights_fault_only_after_a_rise(level, is_rewound):
    failing = learning_then(lambda since: level if since < 2 else math.nan)
    (evidence,) = considered(failing, steps=140)
    assert (evidence["cause"], evidence["kept"]) == ("skips", is_rewound)


def test_a_lower_rate_is_lifted_if_the_restored_weights_do_no_better():
    rewind, note = considered(
        learning_then(lambda since: 1e4), lambda step: 0.01 if step < 120 else 1, steps=130
    )
    assert (rewind["kept"], rewind["lr_factor"]) == (True, pytest.approx(0.01))
    assert (note["kept"], note["lr_factor"]) == (False, 1)
