"""What one call asks of the host, when the work itself is on a CUDA device."""

import statistics
import time
import warnings

import torch

from pymonitor.backends.base import HALT_LAG
from pymonitor.cli.bench_timing import Contender, finish

_BUSY_CYCLES = 200_000_000  # about a tenth of a second


def host_seconds(contender: Contender, samples: int, device: torch.device) -> float:
    """The median time until a call returns.

    Each call finds the device idle. In a loop the host would get ahead, and then wait for room in
    the launch queue, or for the verdict of an earlier step.
    """
    times = []
    for _ in range(samples):
        torch.cuda.synchronize(device)
        began = time.perf_counter()
        rest = contender(1)
        times.append(time.perf_counter() - began)
    finish(rest)
    return statistics.median(times)


def syncs(contender: Contender, device: torch.device) -> bool:
    """Whether a call waits for the work that is queued before it."""
    with torch.cuda.device(device):
        # torch's trap knows only its own waits. A host that is merely slow gets a longer try.
        return _springs_trap(contender) or all(
            _outlasts_busy_device(contender, factor * _BUSY_CYCLES) for factor in (1, 8)
        )


def count_launches(contender: Contender, device: torch.device) -> int | None:
    """Kernels, copies and fills in one call, or `None` where the profiler cannot see them."""
    from torch import profiler
    from torch.autograd import DeviceType  # type: ignore[attr-defined]

    if profiler.ProfilerActivity.CUDA not in profiler.supported_activities():
        return None
    torch.cuda.synchronize(device)
    with profiler.profile(activities=[profiler.ProfilerActivity.CUDA], acc_events=True) as trace:
        rest = contender(1)
        torch.cuda.synchronize(device)
    finish(rest)
    events = trace.events() or ()
    return (
        sum(e.device_type == DeviceType.CUDA and not e.is_user_annotation for e in events) or None
    )


def _springs_trap(contender: Contender) -> bool:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            rest = contender(HALT_LAG + 1)  # enough for what a step does only now and then
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            return True
        finally:
            torch.cuda.set_sync_debug_mode("default")
    finish(rest)
    return False


def _outlasts_busy_device(contender: Contender, cycles: int) -> bool:
    torch.cuda.synchronize()
    torch.cuda._sleep(cycles)
    awake = torch.cuda.Event()
    awake.record()
    rest = contender(1)
    has_waited: bool = awake.query()
    torch.cuda.synchronize()
    finish(rest)
    return has_waited
