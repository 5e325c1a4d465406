"""What is said of a rewind, and of one that was not asked for."""

import math

import pytest

from pymonitor import Policy, diagnose
from pymonitor._native import Cause
from pymonitor.rewind import wording
from tests.rewind.training import Training, sgd, spoil
from tests.support import codes, only, read_events, read_steps


def rate_jump(**arguments):
    run = Training(sgd, **arguments).until(100)
    run.set_rate(0.6)
    return run


@pytest.mark.logs_findings
def test_a_rewind_is_logged_and_is_in_the_findings_the_steps_and_tensorboard(tmp_path, caplog):
    heard = []
    run = rate_jump(log_dir=tmp_path, on_finding=heard.append).until(200)
    run.optimizer.close()
    (finding,) = run.found()
    from_step, to_step = (finding.evidence[key] for key in ("from_step", "to_step"))
    assert to_step < 100 < from_step < 125
    assert caplog.text.count(finding.message) == 1
    assert only(heard, "rewind") == only(diagnose(tmp_path), "rewind") == finding
    assert codes(diagnose(tmp_path), "warning") == codes(run.optimizer.findings(), "warning")
    assert not {"divergence", "loss_spike", "lr_schedule"} & set(codes(diagnose(tmp_path)))
    (mark,) = (line["rewind"] for line in read_steps(tmp_path) if "rewind" in line)
    assert mark == {"from_step": from_step, "to_step": to_step, "kept": True}
    assert [lost for _, lost in read_events(tmp_path)["pymonitor/rewind"]] == [
        from_step + 1 - to_step
    ]

    (tmp_path / "findings.json").unlink()
    assert only(diagnose(tmp_path), "rewind").evidence == mark


def test_by_default_the_finding_names_the_setting_and_the_step_at_which_it_acts():
    acted = rate_jump().until_rewound().found()[0].evidence["from_step"]
    run = rate_jump(policy=Policy()).until(acted + 5)
    finding = only(run.optimizer.findings(), "divergence")
    assert finding.evidence["rewind_step"] == acted
    assert f'"rewind") would have tried earlier weights after step {acted}' in finding.message


def test_by_default_broken_weights_name_the_setting():
    run = Training(policy=Policy()).until(40)
    spoil(run.model[0].weight)
    assert 'on_divergence="rewind"' in only(run.until(55).optimizer.findings(), "dead_run").message


def test_another_programs_log_says_when_a_rewind_would_have_come(tmp_path):
    losses = [0.5 + 2 * math.exp(-n / 20) + (n % 3) / 50 for n in range(200)]
    losses += [10.0**n for n in range(3, 30)]
    rows = [f"{10 * row},{loss}" for row, loss in enumerate(losses)]
    (path := tmp_path / "log.csv").write_text("\n".join(["step,loss", *rows]))
    assert only(diagnose(path), "divergence").evidence["rewind_step"] == 2020


def test_a_run_that_gives_no_loss_is_told_what_it_misses(caplog):
    run = Training()
    for step in range(12):
        run.optimizer.zero_grad()
        run.loss_at(step).backward()
        run.optimizer.step()
    assert caplog.text.count("can notice only broken weights") == 1


@pytest.mark.parametrize(
    ("cause", "began", "advice"),
    [
        (Cause.bad_weights, 0, "how it is initialised"),
        (Cause.dead_units, 0, "Start again"),
        (Cause.creep, 500, "before the loss began to rise"),
    ],
)
def test_raise_names_no_checkpoint_that_would_not_help(cause, began, advice):
    event = wording.DivergenceEvent(cause, began, began, 0, 1, 2)
    assert advice in wording.why_raised(event, "a rewind")
