"""SIGTERM, as a scheduler sends it."""

import json
import signal

import pytest

from tests.support import read_events, read_lines, read_steps, run_python

# Each program is a fork of one interpreter, since importing torch is what takes the time.
PROGRAMS = """
    import ctypes, json, os, signal, sys, threading, time, torch
    from pymonitor.guard import shutdown
    from pymonitor.telemetry import writer
    from tests.support import Run

    writer._SECONDS_BETWEEN_DRAINS = 1000
    torch.set_num_threads(1)
    torch.optim.SGD([torch.ones(1)]).step()  # imports what every step needs

    def terminate():
        os.kill(os.getpid(), signal.SIGTERM)

    def leave(*_):
        os._exit(7)

    def default(train):
        assert train() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        terminate()
        time.sleep(60)

    def training_on(train):
        run = train()
        terminate()
        while True:
            run.step()

    def twice(train):
        run = train()
        terminate()
        terminate()
        time.sleep(60)

    def in_the_child_of_a_monitored_parent(train):
        Run().settle(1).optimizer.close()
        if not os.fork():
            default(train)
        os._exit(7 * (os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGTERM))

    def own_handler_first(train):
        signal.signal(signal.SIGTERM, leave)
        run = train()
        terminate()

    def own_handler_later(train):
        run = train(1)
        signal.signal(signal.SIGTERM, leave)
        run.settle(39)
        terminate()

    def handler_that_goes_on(train):
        calls = []
        signal.signal(signal.SIGTERM, handler := lambda *_: calls.append(1))
        run = train(20)
        terminate()
        run.settle(20).optimizer.close()
        os._exit(7 * (calls == [1] and signal.getsignal(signal.SIGTERM) is handler))

    def ignored(train):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        run = train()
        terminate()
        run.optimizer.close()
        leave()

    def forked_child(train):
        run = train()
        if not os.fork():
            terminate()
            time.sleep(60)
        status = os.waitstatus_to_exitcode(os.wait()[1])
        run.optimizer.close()
        os._exit(7 * (status == -signal.SIGTERM))

    def hung_with_the_gil(train):
        shutdown._SIGTERM_SECONDS = 0
        (run := train()).optimizer.flush()
        ctypes.PyDLL(None).system(b"kill %d; exec sleep 3 >&- 2>&-" % os.getpid())
        leave()

    def in_a_fork(name):
        def train(steps=40):
            run = Run(log_dir=f"{sys.argv[1]}/{name}").settle(steps)
            run.optimizer.log({"last": 1})
            return run

        if not (child := os.fork()):
            try:
                globals()[name](train)
            finally:
                os._exit(1)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    print(json.dumps({name: in_a_fork(name) for name in sys.argv[2:]}))
"""
STATUSES = {
    "default": -signal.SIGTERM,
    "training_on": -signal.SIGTERM,
    "hung_with_the_gil": -signal.SIGTERM,
    "own_handler_first": 7,
    "own_handler_later": 7,
    "handler_that_goes_on": 7,
    "ignored": 7,
    "twice": -signal.SIGTERM,
    "in_the_child_of_a_monitored_parent": 7,
    "forked_child": 7,
}


@pytest.mark.timeout(150)
@pytest.mark.slow
def test_no_record_is_lost_and_the_program_ends_as_it_would_have(tmp_path):
    assert json.loads(run_python(PROGRAMS, tmp_path, *STATUSES).stdout) == STATUSES
    for name in STATUSES:
        steps = [line["step"] for line in read_steps(tmp_path / name)]
        assert steps == list(range(max(40, len(steps)) if name == "training_on" else 40)), name
        assert len(read_events(tmp_path / name)["pymonitor/loss"]) == len(steps), name
    assert read_lines(tmp_path / "default")[-1]["metrics"] == {"last": 1}
