import logging
import math

from tests.support import Run


def test_skip_is_reported_with_step_reason_and_tensor(caplog):
    run = Run(name="critic").settle(3)
    run.step(poison=math.nan)
    run.optimizer.flush()
    assert caplog.record_tuples == [
        (
            "pymonitor",
            logging.WARNING,
            "pymonitor (critic) skipped step 3 (nonfinite_grad): 1 non-finite value in the "
            "gradient of 2.weight.",
        )
    ]


def test_each_reason_is_told_once_and_counted_at_the_end(caplog):
    run = Run()
    for _ in range(60):
        run.step(poison=math.nan)
    run.step(loss=math.inf)
    run.optimizer.flush()
    assert len(caplog.messages) == 2
    assert "step 60 (nonfinite_loss): the loss is inf" in caplog.messages[1]
    run.optimizer.close()
    assert "skipped 60 steps in all (nonfinite_grad). The last was step 59" in caplog.messages[2]
    run.settle(1).optimizer.close()
    assert len(caplog.messages) == 3


def test_clipped_spike_is_no_warning(caplog):
    caplog.set_level(logging.INFO)
    run = Run().settle()
    run.step(poison=1e6)
    run.optimizer.flush()
    assert [record.levelno for record in caplog.records] == [logging.INFO]
    assert "clipped step 30 (grad_spike)" in caplog.text
    assert "largest in 2.weight" in caplog.text
