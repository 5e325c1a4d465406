"""What a resume has lost, under `pymonitor run` and through a wrapper's checkpoint."""

import copy
import json
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset

from benchmarks.resumes import held_out, programs
from benchmarks.resumes.cases import Case
from benchmarks.resumes.harness import findings_of, lost_in, start
from benchmarks.resumes.programs import by_epoch, by_step
from pymonitor import MonitoredOptimizer, diagnose, track
from pymonitor.cli import main
from pymonitor.records import as_shared
from pymonitor.run.options import Options
from tests.support import ROOT, codes, make_batch, make_norm_model, only, read_steps, train_step


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


TRAINERS = ("Transformers", "Lightning", "Accelerate")


def marked(case):
    has_trainer = case.name.startswith(TRAINERS)
    return pytest.param(case, id=case.name, marks=[pytest.mark.slow] if has_trainer else [])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", list(map(marked, programs.CASES + held_out.CASES)))
def test_unchanged_program_is_told_what_it_has_lost(case, tmp_path):
    if case.name.startswith(TRAINERS):
        pytest.importorskip(case.name.partition(",")[0].lower())
    assert lost_in(findings_of(case, tmp_path)) == case.lost


def wrapped_twice(program, **arguments):
    """Returns the second start's findings, which must be those of a replay too."""
    made = []

    def wrap(optimizer, model):
        made.append(MonitoredOptimizer(optimizer, model, log_dir="run"))
        return made[-1]

    if program is by_step:
        arguments["follow"] = lambda loader: track(loader, made[-1], progress=False)
    for resumes in (False, True):
        start(partial(program, wrap=wrap, **arguments), resumes, None)
        made[-1].close()
    live, replayed = (
        [f for f in findings if f.code == "bad_resume"]
        for findings in (made[-1].findings(), diagnose("run"))
    )
    assert live == replayed
    return live


@pytest.mark.parametrize(
    ("program", "drops", "lost"),
    [
        (by_epoch, [], ()),
        (by_step, [], ()),
        (by_epoch, ["model"], ("weights",)),
        (by_epoch, ["scheduler"], ("schedule",)),
        (by_step, ["count"], ("schedule",)),
        (by_step, ["scaler", "place"], ("scaler", "data_order")),
    ],
)
def test_wrappers_checkpoint_tells_what_was_lost(program, drops, lost):
    assert lost_in(wrapped_twice(program, drops=drops)) == lost


def fit(steps, saved=None, edit=lambda model, optimizer: None, **settings):
    model = make_norm_model()
    with MonitoredOptimizer(torch.optim.AdamW(model.parameters()), model, **settings) as optimizer:
        if saved:
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(copy.deepcopy(saved["optimizer"]))
            edit(model, optimizer)
        for step in steps:
            train_step(model, optimizer, make_batch(step))
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    return state, [f for f in optimizer.findings() if f.code == "bad_resume"]


def test_state_that_is_cleared_after_the_load_is_lost():
    _, findings = fit([5], fit(range(5))[0], lambda model, optimizer: optimizer.state.clear())
    assert lost_in(findings) == ("optimizer",)
    assert as_shared(findings[0]) == findings[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_that_were_saved_in_half_precision_are_kept(dtype):
    saved, _ = fit(range(5))
    saved["model"] = {name: value.to(dtype) for name, value in saved["model"].items()}
    assert not fit([5], saved)[1]


def test_weights_that_each_step_clamps_first_are_kept():
    def clamp(model, optimizer):
        for param in model.parameters():
            param.data.clamp_(-0.1, 0.1)

    assert not fit([5], fit(range(5))[0], clamp)[1]


def test_part_that_a_muted_wrapper_has_passed_on_is_not_compared():
    saved, _ = fit(range(5, 10), fit(range(5))[0], mute="all")
    assert not fit([10], saved)[1]


def test_stored_checkpoint_is_compared():
    saved = torch.load(ROOT / "tests/fixtures/program_1/program_checkpoint.pt")
    assert not fit([3], saved)[1]
    saved["model"] = make_norm_model().state_dict()
    assert lost_in(fit([3], saved)[1]) == ("weights",)


@pytest.mark.parametrize("damage", [{"weights": 3}, {"step": -1}, {"first_lrs": ["a"]}])
def test_damaged_part_costs_only_the_comparison(damage):
    saved, _ = fit(range(5))
    fields = json.loads((group := saved["optimizer"]["param_groups"][0])["pymonitor"])
    group["pymonitor"] = json.dumps(fields | {"program": fields["program"] | damage})
    saved["model"] = make_norm_model().state_dict()
    assert not fit([5], saved)[1]


def test_report_mentions_each_resume_with_the_loss_and_the_rate(capsys):
    saved, _ = fit(range(5), log_dir="run")
    for rate in (1e-3, 1e-4):
        fit([5, 6], saved, lambda _, own, lr=rate: own.param_groups[0].update(lr=lr), log_dir="run")
    main(["report", "run"])
    said = " ".join(capsys.readouterr().out.split())
    before, after = (line["loss"] for line in read_steps(Path("run"))[4:6])
    opening = f"resumed at step 5: the loss went from {before:.4g} to {after:.4g}, and the learning"
    assert f"{opening} rate stayed at 0.001." in said
    assert f"{opening} rate went from 0.001 to 0.0001." in said


@pytest.mark.parametrize("has_weights", [False, True])
def test_jump_on_the_step_of_a_resume_is_put_down_to_it(has_weights):
    def regress(model, steps, scale=1.0, saved=None):
        inner = torch.optim.Adam(model.parameters(), 0.03)
        with MonitoredOptimizer(inner, model, log_dir="run") as optimizer:
            if saved:
                optimizer.load_state_dict(saved)
            for step in range(steps):
                inputs = torch.randn(64, 4)
                targets = inputs.sum(1, True) + 0.1 * torch.randn(64, 1) * (1 if step else scale)
                optimizer.zero_grad()
                (loss := (model(inputs) - targets).square().mean()).backward()
                optimizer.step(loss=loss)
        return optimizer.state_dict()

    saved = regress(model := nn.Linear(4, 1), 300)
    regress(model if has_weights else nn.Linear(4, 1), 200, 30 if has_weights else 1, saved)
    findings = diagnose("run")
    if has_weights:
        assert only(findings, "loss_spike").message.startswith("The run was resumed at step 300")
    else:
        assert only(findings, "bad_resume").step == 300
        assert not {"loss_spike", "divergence"} & set(codes(findings))


@pytest.mark.parametrize(("shift", "status"), [(0, "healthy"), (1, "unclear")])
def test_jump_at_a_resume_that_lost_no_known_part_is_no_all_clear(shift, status, capsys):
    """The words are numbered anew, which no checkpoint shows."""
    torch.manual_seed(0)
    model, saved = nn.Embedding(8, 8), None
    for renumbering in (0, shift):
        with MonitoredOptimizer(
            torch.optim.Adam(model.parameters(), 0.03), model, log_dir="run"
        ) as optimizer:
            if saved:
                optimizer.load_state_dict(saved)
            for _ in range(400):
                words = torch.randint(8, (32,))
                labels = torch.where(torch.rand(32) < 0.1, words.roll(1), words)
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(
                    model(words.where(words > 3, (words + renumbering) % 4)), labels
                )
                loss.backward()
                optimizer.step(loss=loss)
        saved = optimizer.state_dict()
    main(["report", "run", "--json"])
    verdict = json.loads(capsys.readouterr().out)["verdict"]
    assert verdict["status"] == status
    assert ("jumped at the resume at step 400" in verdict["text"]) == bool(shift)


def test_weights_alone_go_on_with_the_run_in_the_default_folder(tmp_path):
    program = partial(by_epoch, drops=programs.WEIGHTS_ALONE)
    for resumes in (False, True):
        options = Options(tmp_path / f"runs/train-{resumes}", is_named_by_clock=True)
        start(program, resumes, options)
    assert read_steps(options.folder)[0]["step"] == 48
    assert only(diagnose(options.folder), "bad_resume").evidence["lost"] == [
        "optimizer",
        "schedule",
    ]


@pytest.mark.parametrize("library", ["torch", "safetensors"])
@pytest.mark.parametrize(("saves_optimizer", "severity"), [(False, "info"), (True, "warning")])
def test_weights_alone_are_a_warning_if_the_optimizer_was_saved_too(
    library, saves_optimizer, severity, tmp_path
):
    module = pytest.importorskip("safetensors.torch") if library == "safetensors" else None

    def program(resumes):
        model = programs.make_model()
        if resumes:
            model.load_state_dict(module.load_file("last") if module else torch.load("last"))
        optimizer, (inputs, labels) = programs.adam(model.parameters()), programs.make_data()
        for _ in range(20):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
        if saves_optimizer:
            torch.save(optimizer.state_dict(), "optimizer")
        (module.save_file if module else torch.save)(model.state_dict(), "last")

    (finding,) = findings_of(Case("", program), tmp_path)
    assert (finding.step, finding.severity) == (20, severity)
    assert finding.evidence["lost"] == ["optimizer"]


def test_second_start_of_a_run_whose_weights_never_moved_is_no_resume(tmp_path):
    def program(resumes):
        by_epoch(False, make=partial(torch.optim.Adam, lr=0.0))

    assert not findings_of(Case("", program), tmp_path)
    assert read_steps(tmp_path / "run")[0]["step"] == 0


@pytest.mark.parametrize(("period", "lost"), [(3, ()), (2, ("schedule",))])
def test_new_step_schedule_is_lost_unless_a_period_has_just_ended(period, lost, tmp_path):
    schedule = partial(lr_scheduler.StepLR, step_size=period)
    program = partial(by_epoch, schedule=schedule, drops=["scheduler"])
    assert lost_in(findings_of(Case("", program), tmp_path)) == lost


class Rows(Dataset):
    """Its length is the program's own code, so it is never asked for."""

    inputs, labels = programs.make_data()

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return self.inputs[index], self.labels[index]


@pytest.mark.parametrize(("steps", "lost"), [(8, ()), (5, ("data_order",))])
def test_epoch_of_unknown_length_is_replayed_only_if_it_goes_past_the_save(steps, lost, tmp_path):
    def program(resumes):
        model = programs.make_model()
        parts = model, (optimizer := programs.adam(model.parameters()))
        for part, state in zip(parts, torch.load("last"), strict=True) if resumes else ():
            part.load_state_dict(state)
        for step, (inputs, labels) in enumerate(DataLoader(Rows(), 8), 1):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            if step == steps and not resumes:
                torch.save([part.state_dict() for part in parts], "last")
                break

    assert lost_in(findings_of(Case("", program), tmp_path)) == lost


def test_scheduler_that_is_watched_is_not_kept_alive():
    references = []

    def schedule(model, optimizer):
        optimizer.param_groups[0].update(initial_lr=0.01)
        references.append(lr_scheduler.CosineAnnealingLR(optimizer, 10))

    model = make_norm_model()
    optimizer = MonitoredOptimizer(torch.optim.AdamW(model.parameters()), model)
    state = fit(range(5))[0]["optimizer"]
    state["param_groups"][0]["initial_lr"] = 0.01
    optimizer.load_state_dict(state)
    schedule(model, optimizer)
    train_step(model, optimizer, make_batch(5))
    scheduler = weakref.ref(references.pop())
    assert scheduler() is None
