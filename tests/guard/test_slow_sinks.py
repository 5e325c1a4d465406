"""The end of a program waits for a sink that makes progress, unless it was told to stop."""

import json
import signal

import pytest

from tests.support import run_python

# Each program is a fork of one interpreter, since importing torch is what takes the time.
PROGRAMS = """
    import json, os, signal, sys, threading, time, torch
    from pymonitor import optimizer
    from pymonitor.guard import recorder, shutdown
    from tests.support import Run

    optimizer.DEFAULT_TIMEOUT = recorder.DEFAULT_TIMEOUT = shutdown.DEFAULT_TIMEOUT = 0.5
    shutdown._SIGTERM_SECONDS = 0.5
    torch.set_num_threads(1)
    torch.optim.SGD([torch.ones(1)]).step()  # imports what every step needs
    kept = []

    def send_soon(number):
        threading.Timer(0.2, os.kill, [os.getpid(), number]).start()

    def ends(run):
        kept.append(run)

    def drops_it(run):
        pass

    def leaves_a_block(run):
        with run.optimizer:
            pass

    def interrupted_in_close(run):
        send_soon(signal.SIGINT)
        run.optimizer.close()

    def interrupted_in_a_block(run):
        with run.optimizer:
            raise KeyboardInterrupt

    def interrupted_with_no_close(run):
        kept.append(run)
        raise KeyboardInterrupt

    def terminated_in_close(run):
        send_soon(signal.SIGTERM)
        run.optimizer.close()

    def handles_sigterm_in_close(run):
        signal.signal(signal.SIGTERM, lambda *_: None)
        run.settle(32)
        send_soon(signal.SIGTERM)
        run.optimizer.close(0.5)

    children = {}
    for name in sys.argv[2:]:
        if not (child := os.fork()):
            file = open(f"{sys.argv[1]}/{name}", "wb", buffering=0)
            sink = lambda record: (time.sleep(0.05), file.write(b"."))
            globals()[name](Run(sinks=[sink]).settle(100))
            sys.exit()
        children[name] = child
    ended = {name: os.waitpid(child, 0)[1] for name, child in children.items()}
    print(json.dumps({name: os.waitstatus_to_exitcode(each) for name, each in ended.items()}))
"""
WAITING = dict.fromkeys(("ends", "drops_it", "leaves_a_block"), 0)
STOPPED = {
    "interrupted_in_close": -signal.SIGINT,
    "interrupted_in_a_block": -signal.SIGINT,
    "interrupted_with_no_close": -signal.SIGINT,
    "terminated_in_close": -signal.SIGTERM,
    "handles_sigterm_in_close": 0,
}


@pytest.mark.slow
@pytest.mark.timeout(150)
def test_every_record_arrives_unless_the_program_was_told_to_stop(tmp_path):
    statuses = WAITING | STOPPED
    assert json.loads(run_python(PROGRAMS, tmp_path, *statuses).stdout) == statuses
    delivered = {name: (tmp_path / name).stat().st_size for name in statuses}
    assert {name for name, count in delivered.items() if count >= 100} == set(WAITING)
