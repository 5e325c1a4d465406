"""Prints what is said of each case. Name "hangs", "pauses" or "slow" to run only that part."""

import itertools
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Lock

from benchmarks.hangs.harness import OF_ANY, OF_RANKS, PAUSES, Job

_LIMIT_SECONDS, _PAUSE_SECONDS = 120, 150
# The jobs mostly wait, so many run at once. They start one after another.
_AT_ONCE, _SECONDS_BETWEEN_STARTS = 15, 3
_REPEATS = 5
_starting = Lock()


def _side_by_side(judge: Callable[[Job], str], jobs: list[Job]) -> Iterator[str]:
    def run(job: Job) -> str:
        with _starting:
            time.sleep(_SECONDS_BETWEEN_STARTS)
        way = "wrapper" if job.is_wrapped else "run"
        return f"{job.kind}, rank {job.odd_rank} of {job.ranks}, {way}: {judge(job)}"

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        yield from pool.map(run, jobs)


def _judge_hang(job: Job) -> str:
    with job:
        job.wait(_LIMIT_SECONDS + 60)
        seconds, is_live = time.time() - (job.began or 0), "found hang" in job.output
    findings = job.reported("hang") if job.has_saved_hang else []
    if is_live and len(findings) == 1 and job.is_named_by(findings[0]):
        return f"{'named' if seconds <= _LIMIT_SECONDS else 'LATE'} after {seconds:.0f} s"
    return f"WRONG {findings} {job.output[-2000:]}"


def _judge_pause(job: Job) -> str:
    with job:
        if job.kind == "suspended":
            while not job.began and None in job.exit_codes:
                time.sleep(0.005)
            job.signal(signal.SIGSTOP)
            time.sleep(job.seconds)
            job.signal(signal.SIGCONT)
        job.wait(job.seconds + 120)
        is_quiet = not any(job.exit_codes) and "found hang" not in job.output
    return "quiet" if is_quiet and not job.reported("hang") else f"WRONG {job.output[-2000:]}"


def hangs(folder: Path) -> Iterator[str]:
    """The odd rank and the way in take turns, so that rank 0 is the odd one in some of each."""
    jobs = [
        Job(kind, ranks, turn // 2 % ranks, (turn + ranks // 2) % 2 == 0, folder / f"{kind}{ranks}")
        for ranks in (1, 2, 4)
        for turn, kind in enumerate(OF_ANY if ranks == 1 else (*OF_RANKS, *OF_ANY))
    ]
    return _side_by_side(_judge_hang, jobs)


def pauses(folder: Path) -> Iterator[str]:
    jobs = [
        Job(kind, ranks, 0, (turn + ranks) % 2 == 0, folder / f"{kind}{ranks}", _PAUSE_SECONDS)
        for ranks in (1, 2)
        for turn, kind in enumerate(PAUSES)
    ]
    return _side_by_side(_judge_pause, jobs)


def slow(folder: Path) -> Iterator[str]:
    """A slow rank has 50 steps in which to be named, and equal ones have 400."""
    kinds = "slow_data", "slow_compute", "equal_sleeping", "equal_computing"
    for kind, ranks in itertools.product(kinds, (2, 4)):
        right, is_equal = 0, kind.startswith("equal")
        for turn in range(repeats := 2 if is_equal else _REPEATS):
            job = Job(kind, ranks, turn % ranks, turn % 2 == 0, folder / f"{kind}{ranks}-{turn}")
            job.environment["STEPS"] = "400" if is_equal else "50"
            with job:
                job.wait(300)
            findings = job.reported("slow_rank")
            named = [(f.evidence["ranks"], f.evidence["cause"]) for f in findings]
            expected = [] if is_equal else [([job.odd_rank], kind.removeprefix("slow_"))]
            if named == expected and job.exit_codes == [0] * ranks:
                right += 1
            else:
                yield f"WRONG {findings}, exit codes {job.exit_codes} {job.output[-2000:]}"
        yield f"{kind} on {ranks} ranks: right in {right} of {repeats}"


if __name__ == "__main__":
    parts = {part.__name__: part for part in (hangs, pauses, slow)}
    with tempfile.TemporaryDirectory() as temporary:
        for name in sys.argv[1:] or parts:
            for line in parts[name](Path(temporary)):
                print(line, flush=True)
