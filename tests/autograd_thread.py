"""Runs the CPU's backward passes as a GPU's run: on a C++ thread of autograd's.

That thread has no Python frames and no thread-local state of ours, and it numbers its nodes from
zero. The engine moves a CPU pass there once it is nested deeply enough, so each pass is started
from inside that many empty ones. They run no operator and make no node, so no mode sees them.

Unlike a GPU's thread, this one turns a Python error in the pass into a bare SystemError.
"""

import threading
from unittest import mock

import torch
from torch.autograd import Variable

from pymonitor.torch_internals import is_in_backward, never_compiled

_DEPTH = 61  # one more than MAX_DEPTH in torch/csrc/autograd/engine.h


def backward_on_autograds_thread(is_enabled=True):
    """A context. A pass that is started inside another stays on that one's thread."""
    engine = _MOVING_ENGINE if is_enabled else Variable._execution_engine
    return mock.patch.object(Variable, "_execution_engine", engine)


class _MovingEngine:
    def __init__(self, engine):
        self._engine, self._caller = engine, threading.local()
        self._leaf, self._seed = torch.zeros((), requires_grad=True), torch.zeros(())
        self._leaf.register_hook(lambda _: self._caller.waiting.pop()())

    def __getattr__(self, name):
        return getattr(self._engine, name)

    @never_compiled
    def run_backward(self, *args, **kwargs):
        if is_in_backward():
            return self._engine.run_backward(*args, **kwargs)
        results = []
        self._caller.waiting = [
            lambda: results.append(self._engine.run_backward(*args, **kwargs)),
            *[self._run_empty_pass] * (_DEPTH - 1),
        ]
        self._run_empty_pass()
        return results.pop()

    def _run_empty_pass(self):
        leaves = (self._leaf,)
        self._engine.run_backward(leaves, (self._seed,), False, False, leaves, True, False)


_MOVING_ENGINE = _MovingEngine(Variable._execution_engine)
