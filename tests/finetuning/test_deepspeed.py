"""`pymonitor run` under the real DeepSpeed, on two ranks. deepspeed_ranks.py runs the cases.

The figures that they are held to come from DeepSpeed's public functions, in a run that is not
watched. So these tests fail if DeepSpeed changes anything that compat/deepspeed.py relies on.
"""

import math
import os
import sys
from pathlib import Path

import pytest
import torch

from pymonitor import diagnose
from tests.distributed.launch import torchrun
from tests.finetuning import deepspeed_cases as cases
from tests.run.programs import Watched
from tests.support import codes, only

pytestmark = [pytest.mark.finetuning, pytest.mark.timeout(600)]

MEASURED = [*cases.DIRECT, *cases.THROUGH_ACCELERATE, *cases.THROUGH_TRANSFORMERS]
# DeepSpeed builds its operators with the ninja beside it.
ENVIRONMENT = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
ABOUT_TIME = {"slow_rank", "slowdown", "data_stall"}  # which a busy machine can add


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    root = tmp_path_factory.mktemp("deepspeed")
    torchrun(2, "-m", "tests.finetuning.deepspeed_ranks", str(root), env=ENVIRONMENT, timeout=580)

    def load(name):
        results = [torch.load(root / f"{name}.{rank}.pt") for rank in range(2)]
        for result in results:
            assert "error" not in result, result["error"]
            assert result.get("is_identical", True)
        return Watched(results[0], " ".join(r.get("said", "") for r in results), root / name)

    return load


def warnings_of(run):
    return [code for code in codes(run.findings(), "warning") if code not in ABOUT_TIME]


def assert_has_figures(run, figures, name=""):
    assert run.column("step", name) == list(range(len(figures)))
    assert run.column("action", name) == ["skip" if f["is_skipped"] else "apply" for f in figures]
    assert run.column("lr", name) == [each["lr"] for each in figures]
    losses = [each["loss"] for each in figures]
    assert run.column("loss", name) == pytest.approx(losses, rel=1e-6, nan_ok=True)
    norms = [math.hypot(*each["norms"].values()) for each in figures]
    for norm, expected in zip(run.column("grad_norm", name), norms, strict=True):
        assert norm == pytest.approx(expected, rel=1e-5) or not math.isfinite(expected)
        assert math.isfinite(norm) == math.isfinite(expected)


@pytest.mark.parametrize("name", MEASURED)
def test_each_step_has_deepspeeds_loss_rate_norm_and_skip(case, name):
    run = case(name)
    assert_has_figures(run, run.result["figures"])
    assert "pymonitor run: " not in run.said
    assert "pymonitor has stopped" not in run.said


# With no ZeRO, DeepSpeed's own norm in float16 is not unscaled.
@pytest.mark.parametrize("name", [name for name in cases.HEALTHY if name != "0-fp16"])
def test_norm_is_the_engines_global_norm_from_before_clipping(case, name):
    run = case(name)
    pairs = zip(run.column("grad_norm"), run.result["figures"], strict=True)
    pairs = [(norm, each["grad_norm"]) for norm, each in pairs if not each["is_skipped"]]
    assert [ours for ours, _ in pairs] == pytest.approx([theirs for _, theirs in pairs], rel=1e-4)
    assert pairs[0][0] > 1  # and the ceiling is 0.1


@pytest.mark.parametrize("name", MEASURED)
def test_norms_by_name_are_those_of_the_full_gradients(case, name):
    run = case(name)
    sampled = [step for step in run.steps() if "param_norms" in step]
    assert {step["step"] for step in sampled} >= set(range(0, len(run.steps()), 100))
    for step in sampled:
        expected = run.result["figures"][step["step"]]["norms"]
        assert step["param_norms"].keys() == expected.keys()
        for key, norm in step["param_norms"].items():
            if math.isfinite(expected[key]):
                assert norm == pytest.approx(expected[key], rel=1e-5)
            else:
                assert step["nonfinite"][key] > 0


@pytest.mark.parametrize(
    "name", ["0-fp32", "0-long", "1-fp32-accumulation", "2-long", "2-round-robin-offload", "3-bf16"]
)
def test_weight_norms_and_updates_are_those_of_the_master_weights(case, name):
    run = case(name)
    for number in (2, 100)[: 1 + (len(run.steps()) > 100)]:
        step, expected = run.steps()[number], run.result["figures"][number]
        assert step["weight_norms"] == pytest.approx(expected["weight_norms"], rel=1e-5)
        # It is estimated from the first rank's share.
        ratio = step["update_ratios"]["first.weight"]
        assert ratio == pytest.approx(expected["ratios"]["first.weight"], rel=0.3)


@pytest.mark.parametrize("name", [*cases.HEALTHY, *cases.THROUGH_TRANSFORMERS])
def test_healthy_run_gets_no_warning(case, name):
    run = case(name)
    assert warnings_of(run) == []
    assert set(codes(run.findings())) <= ABOUT_TIME


@pytest.mark.parametrize("name", ["2-overflows", "3-overflows"])
def test_overflows_of_a_loss_scale_are_routine_steps_of_their_own(case, name):
    run = case(name)
    assert run.column("reason")[:2] == ["overflow"] * 2
    assert "apply" in run.column("action")
    assert all(map(math.isfinite, run.column("loss")))


@pytest.mark.parametrize("name", [*cases.BAD_SAMPLES, *cases.THROUGH_ACCELERATE])
def test_bad_sample_is_named_on_whichever_rank_it_is(case, name):
    run, setup = case(name), (cases.DIRECT | cases.THROUGH_ACCELERATE)[name]
    assert only(run.findings(), "bad_samples").evidence["indices"] == [setup.bad_sample]
    assert run.column("action").count("skip") == 1
    assert "dead_run" not in codes(run.findings())


@pytest.mark.parametrize("name", cases.BAD_GRADIENTS)
def test_skip_without_a_loss_scale_is_a_warning_that_blames_no_rank_for_its_share(case, name):
    step = (run := case(name)).steps()[3]
    assert (step["action"], step["reason"], step.get("ranks")) == ("skip", "nonfinite_grad", None)
    assert warnings_of(run) == ["nonfinite"]
    assert "dtype" not in only(run.findings(), "nonfinite").evidence


def test_skip_of_finite_gradients_whose_squares_overflow_is_recorded(case):
    step, figures = (run := case("huge_gradient")).steps()[3], run.result["figures"][3]
    assert (figures["is_skipped"], figures["grad_norm"]) == (True, math.inf)
    assert (step["action"], step["grad_norm"]) == ("skip", "Infinity")
    assert step["param_norms"] == pytest.approx(figures["norms"])


@pytest.mark.parametrize("name", cases.SPOILED)
def test_nan_that_deepspeed_applies_is_a_dead_run(case, name):
    run = case(name)
    assert "skip" not in run.column("action")
    assert only(run.findings(), "dead_run").step == 3
    assert "applied a gradient that was not finite at step 3" in run.said
    assert "--guard" not in run.said
    assert only(run.findings(), "bad_samples").evidence["indices"] == [27]


def test_guard_says_that_it_guards_nothing(case):
    run = case("guarded")
    assert "guards nothing under DeepSpeed" in run.said
    assert "is watching" in run.said
    assert "DeepSpeed skipped 1 step (at 3)." in run.said
    assert_has_figures(run, run.result["figures"])


def test_trace_names_the_line(case):
    evidence = only(case("traced").findings(), "nonfinite").evidence
    assert evidence["file"].endswith("deepspeed_programs.py")
    assert "sqrt" in evidence["op"].lower()


@pytest.mark.parametrize("name", [name for name in cases.RESUMED if "lost" not in name])
def test_resume_goes_on_with_its_run(case, name):
    run = case(name)
    assert run.column("step") == list(range(48))
    assert run.steps()[24]["resume"]["step"] == 24
    assert warnings_of(run) == []


@pytest.mark.parametrize("name", [name for name in cases.RESUMED if "lost" in name])
def test_resume_without_the_optimizers_state_is_named(case, name):
    assert only(case(name).findings(), "bad_resume").evidence["lost"] == ["optimizer"]


@pytest.mark.parametrize("name", cases.THROUGH_TRANSFORMERS)
def test_trainers_resume_goes_on_with_its_run(case, name):
    steps, run = (
        len(case(name).steps()),
        case(name)._replace(folder=Path(f"{case(name).folder}-resumed")),
    )
    (resume,) = (step["resume"] for step in run.steps() if "resume" in step)
    assert (resume["step"], resume["compared"]) == (steps // 2, ["weights", "optimizer"])
    assert warnings_of(run) == []


def test_engine_that_was_made_before_a_block_is_watched_in_each(case):
    run = case("made_before_a_block")
    assert run.column("step", "4") + run.column("step", "None") == list(range(8))
    losses = [each["loss"] for each in run.result["figures"]]
    assert run.column("loss", "4") + run.column("loss", "None") == pytest.approx(losses)
    assert run.findings("None") == []


def test_two_engines_each_get_their_own_steps(case):
    run = case("two_engines")
    for name, figures in zip(("", "optimizer1"), run.result["figures"], strict=True):
        assert_has_figures(run, figures, name)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("pipeline", "cannot measure DeepSpeed in a pipeline"),
        ("renamed_step", "does not know how this version of DeepSpeed steps AdamW"),
        ("moved_gradients", "cannot measure DeepSpeed in this version (KeyError"),
        ("other_gradients", "and DeepSpeed has"),
        ("one_rank_watched", "unless every rank is watched"),
    ],
)
def test_what_cannot_be_measured_is_said_and_not_recorded(case, name, words):
    run = case(name)
    assert words in run.said
    assert "missed" not in run.said
    assert not (run.folder / "steps.jsonl").exists() or run.steps() == []


def test_failure_on_one_rank_ends_the_records_on_both(case):
    run = case("failure_on_one_rank")
    assert run.column("step") == [0, 1, 2]
    assert run.said.count("neither records nor guards") == 2


@pytest.mark.parametrize("stage", range(4))
def test_wrapper_refuses_deepspeed(case, stage):
    errors = case(f"wrapped-{stage}").result["errors"]
    assert len(errors) == 3
    assert all("cannot guard DeepSpeed" in error and "pymonitor run" in error for error in errors)


def test_command_watches_a_single_rank_that_imports_deepspeed_itself(tmp_path):
    (tmp_path / "train.py").write_text(
        "from tests.finetuning.deepspeed_programs import Setup, deepspeed, train\n"
        "deepspeed.init_distributed('gloo')\n"
        "train(Setup(3, bad_sample=27))\n"
    )
    torchrun(
        1,
        *("-m", "pymonitor", "run", "--log-dir", "log", "train.py"),
        env=ENVIRONMENT,
        cwd=tmp_path,
    )
    assert only(diagnose(tmp_path / "log"), "bad_samples").evidence["indices"] == [27]
