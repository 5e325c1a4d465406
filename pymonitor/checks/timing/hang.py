"""Steps have stopped in the middle of training, and no rank shows any sign of work.

See Note [A pause or a hang].
"""

from collections import Counter, defaultdict
from pathlib import Path

from pymonitor.checks.timing.helpers import watchdog
from pymonitor.checks.timing.helpers.outlet import Outlet
from pymonitor.checks.timing.helpers.peers import Job
from pymonitor.checks.timing.helpers.stall import Status
from pymonitor.diagnosis.finding import found
from pymonitor.diagnosis.registry import Check
from pymonitor.guard.monitor import Monitor
from pymonitor.outputs.run_files import RunFiles
from pymonitor.outputs.run_folder import RunFolder
from pymonitor.records import Finding, describe_ranks

CHECK = Check(
    code="hang",
    reads=("timing",),
    headline="it hung while waiting for step {step}",
    advice="Look at the rank and the line that the finding names",
    role="failure",
    precedence=243,
    once_per=("step",),
    adds_after_resume=True,
)

_MAX_PLACES = 4
_DOING = {
    "collective": "waiting in a collective",
    "step": "waiting for the other ranks' part of a step",
    "loader": "waiting for a DataLoader's worker",
    "looping": "going round a while loop",
    "blocked": "blocked",
    "working": "at work",
}
_ADVICE = {
    "loader": "Run with num_workers=0 to see where the data set stops.",
    "looping": "Check the loop's condition.",
    "blocked": "Look at what that line waits for, such as a lock, a pipe or a server.",
}
_SAME_COLLECTIVES = (
    "Every rank must call the same collectives in the same order, and so needs the same branches "
    "and the same number of batches."
)

_expected: dict[Outlet, watchdog.Watchdog] = {}  # for a program that has no `Monitor` yet


class Watch:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._open: tuple[watchdog.Watchdog, Outlet] | None = None

    def start(self) -> tuple[watchdog.Watchdog, Outlet]:
        if self._open is None:
            outlet = Outlet(self._monitor.folder, self._monitor.plug_in("diagnosis").live)
            outlet.folder = self._find_folder()
            self._open = (dog := watchdog.current(judge, outlet)), outlet
            if _expected:
                dog.conclude(has_stepped=True)
                dog.outlets -= _expected.keys()
                _expected.clear()
            dog.add(outlet)
        return self._open

    def after_step(self, number: int) -> None:
        dog, outlet = self._open or self.start()
        if not outlet.has_stepped:
            outlet.folder, outlet.has_stepped = self._find_folder(), True
            dog.meet_ranks(self._monitor.guard.ranks.group)
        dog.note_step(outlet, number)

    def close(self, waits: bool = True) -> None:
        was_open, self._open = self._open, None
        if was_open:
            was_open[0].remove(was_open[1], waits)

    def drop(self) -> None:
        self.close(waits=False)

    def _find_folder(self) -> RunFolder | None:
        files = self._monitor.observers.find(RunFiles)
        return files.folder if files else None


def expect_steps(folder: Path) -> None:
    dog = watchdog.current(judge, outlet := Outlet(folder))
    if not dog.outlets:
        _expected[outlet] = dog
        dog.add(outlet)


def expect_no_steps() -> None:
    while _expected:
        outlet, dog = _expected.popitem()
        dog.remove(outlet, waits=True)


def judge(job: Job, step: int, seconds: float, is_note_due: bool) -> Finding | None:
    everyone = job.statuses.values()
    is_any_waiting = any(status.is_waiting or status.may_be_waiting for status in everyone)
    # If nobody waits, each rank trains by itself, and one that is silent may have finished.
    silent = job.silent if is_any_waiting else []
    statuses = {rank: each for rank, each in job.statuses.items() if each.doing != "stepping"}
    doings = {status.doing for status in everyone}
    if "debugging" in doings or (is_any_waiting and "stepping" in doings):
        return None
    is_deadlock = all(status.is_waiting for status in everyone)
    is_training = any(status.is_training for status in statuses.values())
    working = [rank for rank, status in statuses.items() if not status.is_stuck]
    # If all that answer are waiting, a rank that is not watched may be at work.
    if not working and ((silent or job.is_complete) if is_deadlock else is_training):
        ranks = silent or _waited_for(statuses, is_any_waiting)
        return _describe(job, statuses, ranks, step, seconds, is_hang=True)
    if not (is_note_due and (is_training or any(status.is_waiting for status in everyone))):
        return None
    ranks = [rank for rank, status in statuses.items() if not status.is_waiting] or list(statuses)
    ranks = [rank for rank in ranks if rank in working] or ranks
    return _describe(job, statuses, ranks, step, seconds, is_hang=False)


def _waited_for(statuses: dict[int, Status], is_any_waiting: bool) -> list[int]:
    if others := {rank: each for rank, each in statuses.items() if not each.is_waiting}:
        # A wait can also be on the program's own line, but that rank has begun its collective.
        fewest = min(status.collectives for status in others.values())
        behind = [rank for rank, status in others.items() if status.collectives == fewest]
        if not is_any_waiting:
            return [rank for rank in behind if statuses[rank].is_training] or behind
        if len(behind) < len(statuses):
            return behind
    # They wait for one another. The odd one is where the fewest are, or else where no step waits.
    # Ranks can wait for the same step in its forward pass, its backward pass or its update.
    places = {rank: each.doing == "step" or _place(each) for rank, each in statuses.items()}
    counts = Counter(places.values())
    oddness = {rank: (counts[place], place is True) for rank, place in places.items()}
    oddest = min(oddness.values())
    return [rank for rank in statuses if oddness[rank] == oddest]


def _place(status: Status) -> tuple[str, str | None, int | None]:
    return status.doing, status.file, status.line


def _describe(
    job: Job,
    statuses: dict[int, Status],
    ranks: list[int],
    step: int,
    seconds: float,
    is_hang: bool,
) -> Finding:
    ranks, named = sorted(ranks), set(ranks)
    first = statuses.get(ranks[0])
    is_alone = len(job.statuses) == 1 and job.is_complete and not job.silent
    sentences = [f"No step has come for {seconds:.0f} s."]
    if first is None:
        sentences.append(
            f"No answer comes from {describe_ranks(ranks)}, whose process is stopped, has ended, "
            "or is in native code that holds the GIL."
        )
    elif is_hang and len(ranks) < len(statuses) and any(s.is_waiting for s in statuses.values()):
        sentences.append(f"The others wait for {describe_ranks(ranks)}.")
    groups = defaultdict(list)
    for rank in sorted(statuses, key=lambda rank: (rank not in named, rank)):
        groups[_place(statuses[rank]), statuses[rank].is_training].append(rank)
    for ((doing, file, line), is_training), there in list(groups.items())[:_MAX_PLACES]:
        who = "The program" if is_alone else describe_ranks(there).capitalize()
        where = f" at line {line} of {file}" if file else ""
        outside = "" if is_training else ", outside the training loop"
        sentences.append(f"{who} {'are' if there[1:] else 'is'} {_DOING[doing]}{where}{outside}.")
    if not is_hang:
        sentences.append("It may only be a pause, as for a validation or a checkpoint.")
    elif first:
        is_its_own = first.is_training and first.doing in _ADVICE
        sentences.append(_ADVICE[first.doing] if is_its_own else _SAME_COLLECTIVES)
    return found(
        "hang",
        "error" if is_hang else "info",
        step,
        " ".join(sentences),
        ranks=ranks,
        file=first and first.file,
        line=first and first.line,
        seconds=round(seconds, 1),
        # The message quotes these paths too. See Note [What is shared].
        files=sorted({status.file for status in statuses.values() if status.file}),
    )
