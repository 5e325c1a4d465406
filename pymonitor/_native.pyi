from collections.abc import Callable, Sequence

from torch import Tensor

ABSENT: int
GUARD_STATE_WORDS: int
LOSS_STATS_WORDS: int
RECORD_WORDS: int
HAS_OPENMP: bool

class TensorList:
    def __init__(
        self, items: Sequence[object], make_readable: Callable[[int, object], Tensor], /
    ) -> None: ...
    def __len__(self) -> int: ...
    tensors: list[Tensor | None]
    has_absent: bool
    has_repeats: bool
    on_host: bool

class Policy:
    def __init__(
        self, max_norm: float, on_spike: int, raise_on_nonfinite: bool, max_skips: int, /
    ) -> None: ...

class LossStats:
    def __init__(self, state: Tensor, /) -> None: ...
    count: int
    mean: float
    squared_deviations: float
    min: float
    max: float
    ema: float

class Streak:
    length: int
    first_step: int
    reason: int
    nonfinite_tensors: int
    tensor: int
    nonfinite_elements: int

class GuardState:
    def __init__(self, state: Tensor, /) -> None: ...
    steps: int
    applied: int
    clipped: int
    skipped: int
    halted: int
    streak: Streak
    losses: LossStats
    latest: bytes

class Ring:
    def __init__(self, memory: Tensor, /) -> None: ...
    def take(self) -> bytes: ...
    words: int
    unread_words: int
    dropped: int

def add_loss(state: Tensor, loss: float, /) -> None: ...
def clear_halt(state: Tensor, /) -> None: ...
def measure_on_host(
    tensors: TensorList, threads: int, norms: Tensor, nonfinite: Tensor, total: Tensor | None, /
) -> None: ...
def judge_on_host(
    state: Tensor,
    policy: Policy,
    norms: Tensor,
    nonfinite: Tensor,
    loss: float | None,
    note: int,
    time: float,
    ring: Ring,
    /,
) -> tuple[bool, float, bool]: ...
def instruction_sets() -> list[str]: ...
def active_instruction_set() -> str: ...
def use_instruction_set(name: str, /) -> None: ...
