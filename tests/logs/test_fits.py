"""Several fits in one log, and the restarts that look like them."""

import json

import pytest

from tests.logs.trainers import dead_at, diverging, dying, each, falling, read, told

KERAS = "Epoch {n}/30\n9/9 [=======] - 3s 2ms/step - loss: {0} - val_loss: 0.5"
EVALUATE = "3/3 [=======] - 0s 2ms/step - loss: 9.9\n"


def one_after_another(template, heading="", ending="", header=""):
    return lambda fits: (
        header
        + "".join(
            (heading + each(template, losses) + ending).replace("@", str(number))
            for number, losses in enumerate(fits, 1)
        )
    )


def side_by_side(name):
    header = ",".join(["step", *(name.format(number) for number in (1, 2, 3))])
    return lambda fits: f"{header}\n" + each("{n},{0},{1},{2}", *fits)


def in_epochs(fits):
    return "".join(
        f"Epoch {n // 10} [{n % 10 + 1}/10] loss {loss}\n"
        for losses in fits
        for n, loss in enumerate(losses)
    )


def as_json_lines(fits):
    return "".join(
        json.dumps({"run": name, "step": n + 1, "loss": losses[n]}) + "\n"
        for n in range(30)
        for name, losses in zip("abc", fits, strict=True)
    )


SHAPES = {
    "Keras": (one_after_another(KERAS, ending=EVALUATE), "fit 2 of 3"),
    "folds": (one_after_another("Epoch {n}/30 | Loss: {0}", "Fold @/3\n"), "(Fold 2)"),
    "fold on each line": (one_after_another("fold @ step {n} loss {0}"), "(fold 2)"),
    "trials": (one_after_another("epoch {n} loss {0}", ending="Trial @ done\n"), "fit 2 of 3"),
    "steps": (one_after_another("step {n} loss {0}"), "fit 2 of 3"),
    "steps within epochs": (in_epochs, "fit 2 of 3"),
    "a column of seeds": (one_after_another("@,{n},{0}", header="seed,epoch,loss\n"), "(seed 2)"),
    "interleaved": (
        lambda fits: "run,step,loss\n" + each("a,{n},{0}\nb,{n},{1}\nc,{n},{2}", *fits),
        "(run b)",
    ),
    "interleaved JSON": (as_json_lines, "(run b)"),
    "W&B": (side_by_side("sun-{} - train/loss"), "'sun-2'"),
    "numbered columns": (side_by_side("loss_seed{}"), "'seed2'"),
}


@pytest.mark.parametrize(("shape", "name"), SHAPES.values(), ids=SHAPES)
def test_each_fit_is_judged_on_its_own_and_named(tmp_path, shape, name):
    report = read(tmp_path, shape([falling(30, seed) for seed in range(3)]))
    assert (report.points, len(report.fits), told(report)) == (90, 3, [])
    for losses, expected in (
        (diverging(30, 15), [("error", "divergence", 16)]),
        (dying(30, 15), dead_at(16)),
    ):
        report = read(tmp_path, shape([falling(30), losses, falling(30, 1)]))
        assert (report.points, told(report)) == (90, expected)
        assert name in report.findings[0].message
        assert name in report.findings[0].evidence["fit"]


@pytest.mark.parametrize(
    ("line", "ending"), [("Epoch @ loss {0}", ""), ("batch {n} loss {0}", "Epoch @ is over\n")]
)
def test_fits_that_only_their_epochs_tell_apart(tmp_path, line, ending):
    losses = falling(30)
    fit = one_after_another(line, ending=ending)([losses[:10], losses[10:20], losses[20:]])
    report = read(tmp_path, fit * 2)
    assert [fit.curve["loss"].tolist() for fit in report.fits] == [losses, losses]
    assert told(report) == []


def test_run_beside_others_that_died_at_once_is_seen(tmp_path):
    text = "step,a - loss,b - loss\n" + each("{n},{0},{1}", falling(40), [2, "NaN"] + [""] * 38)
    assert told(read(tmp_path, text)) == dead_at(2)


def test_fits_that_stop_early_are_still_fits(tmp_path):
    fits = [falling(30), dying(12, 11), falling(21)]
    for shape in ("Keras", "trials"):
        assert told(read(tmp_path, SHAPES[shape][0](fits))) == dead_at(12)


def test_run_that_died_and_was_started_over_is_a_restart(tmp_path):
    report = read(tmp_path, SHAPES["steps"][0]([dying(30, 20)[:22], falling(30)]))
    assert (report.points, len(report.curve)) == (52, 30)
    assert told(report) == [("warning", "dead_run", 21), ("warning", "nonfinite", 21)]


def test_resume_at_an_earlier_epoch_of_a_counter_within_epochs(tmp_path):
    lines = in_epochs([falling(50)]).splitlines(keepends=True)
    report = read(tmp_path, "".join(lines[:35] + lines[20:]))
    assert (report.curve["loss"].tolist(), told(report)) == (falling(50), [])
