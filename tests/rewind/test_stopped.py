"""A run that ends on TrainingDiverged has failed, however little its curve shows."""

import copy
import math

import pytest

from pymonitor import Policy, TrainingDiverged, diagnose
from pymonitor.cli import main
from tests.rewind.training import RAISE, REWIND, Training, sgd, spoil
from tests.support import codes, only

FAULTS = {
    "explosion": (RAISE, lambda run: run.set_rate(0.6)),
    "broken weight": (RAISE, lambda run: spoil(run.model[0].weight)),
    "rewinds in vain": (
        REWIND,
        lambda run: run.optimizer.register_step_pre_hook(lambda *_: spoil(run.model[0].weight)),
    ),
    "first NaN": (
        Policy(on_nonfinite="raise"),
        lambda run: setattr(run, "relabel", lambda targets: targets * math.nan),
    ),
}


def stopped_by(fault, folder):
    policy, cause = FAULTS[fault]
    run = Training(sgd, policy, log_dir=folder).until(100)
    checkpoint = copy.deepcopy((run.model.state_dict(), run.optimizer.state_dict()))
    cause(run)
    with pytest.raises(TrainingDiverged) as caught:
        run.until(200)
    return run, caught.value, checkpoint


@pytest.mark.parametrize("fault", FAULTS)
def test_the_report_says_that_it_failed_and_why(fault, tmp_path, capsys):
    run, error, _ = stopped_by(fault, tmp_path)
    run.optimizer.close()
    finding = only(diagnose(tmp_path), "dead_run")
    assert finding == only(run.optimizer.findings(), "dead_run")
    assert (finding.severity, finding.step) == ("error", error.step)
    assert str(error) in finding.message
    assert main(["report", str(tmp_path), "--fail-on", "error"]) == 1
    assert capsys.readouterr().out.startswith("The run has failed")


def test_a_broken_weight_is_named_and_no_batch_is_blamed(tmp_path, capsys):
    stopped_by("broken weight", tmp_path)[0].optimizer.close()
    assert "nonfinite" not in codes(diagnose(tmp_path))
    main(["report", str(tmp_path)])
    assert "Find out what broke 0.weight" in capsys.readouterr().out


@pytest.mark.parametrize("how", ["at once", "after close", "in a new process"])
def test_a_run_that_goes_on_from_a_checkpoint_has_not_failed(how, tmp_path):
    run, _, (weights, state) = stopped_by("broken weight", tmp_path)
    if how != "at once":
        run.optimizer.close()
    if how == "in a new process":
        run = Training(sgd, RAISE, log_dir=tmp_path)
    run.model.load_state_dict(weights)
    run.optimizer.load_state_dict(state)
    run.steps = 100
    run.until(150).optimizer.close()
    assert "dead_run" not in codes([*diagnose(tmp_path), *run.optimizer.findings()])
