"""Wide tables, and the columns beside the chosen loss."""

import json
import math

import pytest

from pymonitor import diagnose
from tests.logs.logs import write
from tests.logs.trainers import dead_at, diverging, dying, each, falling, read, told
from tests.support import only

LOSSES, DYING, NAN = falling(40), dying(40, 30), math.nan
SHAPES = {
    "CSV": lambda name, *columns: f"epoch,box_loss,{name}\n" + each("{n},{0},{1}", *columns),
    "console": lambda name, *columns: each(f"epoch {{n}} box_loss={{0}} {name}={{1}}", *columns),
    "JSON": lambda name, *columns: json.dumps(
        {"epoch": list(range(1, len(columns[0]) + 1)), "box_loss": columns[0], name: columns[1]}
    ),
}
EACH_SHAPE = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


@EACH_SHAPE
@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("cls_loss", DYING, [("error", "nonfinite", 31)]),
        ("cls_loss", [*LOSSES[:9], math.inf, *LOSSES[10:]], [("warning", "nonfinite", 10)]),
        ("cls_loss", [NAN] * 5 + LOSSES[5:], []),
        ("cls_loss", diverging(40, 20), [("warning", "divergence", 21)]),
        ("kl_loss", diverging(40, 20), []),
        ("val_loss", [NAN] * 40, [("warning", "nonfinite", 1)]),
        ("val_loss", DYING, [("warning", "nonfinite", 31)]),
        ("val_loss", [NAN, NAN, 0.5, NAN] * 10, []),
        ("best_val_loss", [math.inf] * 40, []),
        ("val_acc", [0.5] * 30 + [0] * 10, [("warning", "dead_run", 31)]),
        ("val_acc", [0] * 40, []),
    ],
)
def test_column_beside_the_loss(tmp_path, shape, name, values, expected):
    report = read(tmp_path, shape(name, LOSSES, values))
    assert told(report) == expected
    assert all(repr(name) in finding.message for finding in report.findings)


@EACH_SHAPE
def test_losses_that_die_together_are_told_once(tmp_path, shape):
    assert told(read(tmp_path, shape("cls_loss", DYING, DYING))) == dead_at(31)


@EACH_SHAPE
def test_held_out_nan_is_seen_late_in_a_long_log(tmp_path, shape):
    report = read(tmp_path, shape("val_loss", falling(6000), dying(6000, 5900)))
    assert told(report) == [("warning", "nonfinite", 5901)]


def test_late_held_out_nan_is_seen_though_early_ones_only_filled_a_gap(tmp_path):
    held_out = [math.nan] * 10 + dying(6000, 5900)[10:]
    text = "step,loss,val_loss\n" + each("{n},{0},{1}", falling(6000), held_out)
    assert [finding[:2] for finding in told(read(tmp_path, text))] == [("warning", "nonfinite")]


def test_total_is_found_and_nans_are_seen_behind_hundreds_of_columns(tmp_path):
    names = ",".join(f"loss_class_{number}" for number in range(450))
    text = f"step,{names},loss\n" + each("{n}," + "1," * 449 + "{0},{1}", DYING, LOSSES)
    report = read(tmp_path, text)
    assert report.curve["loss"].tolist() == LOSSES
    assert report.findings[0].evidence["column"] == "loss_class_449"


@pytest.mark.parametrize(
    ("first", "head", "delimiter"),
    [("step", "{}", ","), ("", "{}", "\t"), ("metric", "epoch_{}", ","), ("Step", "{}", ";")],
)
def test_row_for_each_metric(tmp_path, first, head, delimiter):
    rows = [[first, *map(head.format, range(1, 41))], ["accuracy", *LOSSES], ["loss", *DYING]]
    text = "".join(delimiter.join(map(str, row)) + "\n" for row in rows)
    report = read(tmp_path, text.replace(".", ",") if delimiter == ";" else text)
    assert (report.points, told(report)) == (40, dead_at(31))


@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("step,key,value\n", "{n},loss,{0}\n{n},accuracy,77"),
        ("", '{{"step":{n},"tag":"loss","value":{0}}}\n{{"step":{n},"tag":"lr","value":77}}'),
    ],
)
def test_row_for_each_value(tmp_path, header, template):
    report = read(tmp_path, header + each(template, LOSSES))
    assert (report.curve["loss"].tolist(), told(report)) == (LOSSES, [])


def test_lines_that_are_not_quite_json_are_not_lost(tmp_path):
    template = '{{"step": {n}, "loss": {0}}}'
    assert told(read(tmp_path, each(template, DYING))) == dead_at(31)
    crashed = each(template, LOSSES) + "FloatingPointError: gradients are Nan/Inf\n"
    assert told(read(tmp_path, crashed)) == [("error", "nonfinite", 40)]


def test_words_under_the_epochs_and_a_header_alone(tmp_path):
    assert read(tmp_path, "epoch,loss\n" + each("{n},{0}", LOSSES) + "```\n").points == 40
    with pytest.raises(ValueError, match="no rows"):
        read(tmp_path, "epoch,loss\n")


def test_rows_under_each_repeat_of_a_header_are_read(tmp_path):
    assert read(tmp_path, each("epoch  train_loss\n{n}  {0}", LOSSES)).points == 40


def test_loss_that_turns_into_empty_cells_is_doubted(tmp_path):
    text = "epoch,loss,lr\n" + each("{n},{0},0.1", DYING).replace("nan", "")
    assert told(read(tmp_path, text)) == [("warning", "uncertain_reading", 30)]


def lightning_csv(losses, every=1, term="train_loss"):
    rows = [f"0,{n},,{loss},{2 - n / 99}" for n, loss in enumerate(losses)][::every]
    last = f"0,{len(losses) - 1},{sum(losses) / len(losses)},,"
    total = "" if term == "train_loss" else "train_loss"
    return "\n".join([f"epoch,step,{term}_epoch,{term}_step,{total or 'other'}", *rows, last, ""])


@pytest.mark.parametrize("term", ["train_loss", "kl_loss"])
@pytest.mark.parametrize(("every", "step"), [(1, 31), (5, 59)])
def test_one_nan_step_is_one_warning_though_it_spoils_the_epochs_mean(tmp_path, term, every, step):
    losses = falling(60)
    losses[31] = math.nan
    assert told(read(tmp_path, lightning_csv(losses, every, term))) == [
        ("warning", "nonfinite", step)
    ]


def test_running_mean_that_never_recovers_is_no_error_while_the_loss_does(tmp_path):
    losses = falling(60)
    losses[30] = math.nan
    report = read(tmp_path, each("step {n} loss {0} avg_loss {1}", losses, dying(60, 30)))
    assert told(report) == [("warning", "nonfinite", 31)]


@pytest.mark.parametrize("template", ["{},{},{},{}\n", "step {} cls_loss {} box_loss {} acc {}\n"])
def test_long_columns_are_checked_to_their_end(tmp_path, template):
    def row(step):
        loss = 2 - step / 30_000 + step % 7 / 100
        other = loss if step < 25_000 else 50 + step % 5
        return template.format(step, loss, other, 0.5 * (step < 27_000))

    header = "step,cls_loss,box_loss,acc\n" if "," in template else ""
    findings = diagnose(write(tmp_path, header + "".join(map(row, range(30_000)))))
    assert only(findings, "divergence").evidence["column"] == "box_loss"
    assert only(findings, "divergence").step == pytest.approx(25_000, abs=10)
    assert only(findings, "dead_run").step == pytest.approx(27_000, abs=10)
