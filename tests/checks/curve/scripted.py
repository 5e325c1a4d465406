"""A guarded run whose norms and losses are given."""

import random

from tests.support import Run


def scripted_findings(steps, **arguments):
    """`steps` are pairs of a norm and a loss."""
    run, noise = Run(**arguments), random.Random(0)
    for norm, loss in steps:
        run.step(norm * noise.uniform(0.9, 1.1), loss and loss * noise.uniform(0.9, 1.1))
    run.optimizer.close()
    return run.optimizer.findings()


def every(period, event, steps=300):
    return [event if step % period == period - 1 else (1, 1) for step in range(steps)]
