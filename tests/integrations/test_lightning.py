import functools
import math

import pytest
import torch

from pymonitor import Policy
from tests.support import assert_bit_identical, make_batch, read_steps

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
SCALE = 256
FP16_ROUNDING = 5e-3  # on a card the wrapper fuses the step, so two runs round differently
UNADAPTIVE = Policy(on_spike="log")


@pytest.fixture
def fit(device):
    return functools.partial(fit_on, device)


def fit_on(
    device,
    folder,
    kind="Automatic",
    monitor=None,
    precision="32",
    nan_at=None,
    resume=None,
    module=(),
    **settings,
):
    import lightning
    from lightning.pytorch.plugins import MixedPrecision
    from lightning.pytorch.plugins.environments import LightningEnvironment

    from pymonitor.integrations.lightning import MonitorCallback
    from tests.integrations import lightning_modules

    # Left to find its environment, Lightning starts MPI wherever mpi4py is installed.
    plugins = [LightningEnvironment()]
    if precision == "16-mixed":  # asked for by name on a CPU, it would become bfloat16
        scaler = torch.amp.GradScaler(device.type, SCALE)
        plugins.append(MixedPrecision(precision, device.type, scaler))
    else:
        settings["precision"] = precision
    callbacks = [] if monitor is None else [MonitorCallback(**monitor)]
    trainer = lightning.Trainer(
        accelerator=device.type,
        devices=1,
        plugins=plugins,
        callbacks=[lightning_modules.Watcher(), *callbacks],
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_epochs": 1, **settings},
    )
    batches = [make_batch(seed, math.nan if seed == nan_at else None) for seed in range(12)]
    module = getattr(lightning_modules, kind)(**dict(module))
    trainer.fit(module, torch.utils.data.DataLoader(batches, None), ckpt_path=resume)
    assert not {"clip_gradients", "optimizer_step"} & set(vars(trainer.precision_plugin))
    return module, [monitor for callback in callbacks for monitor in callback.monitors]


@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_true_loss_and_the_trainers_own_clipping(fit, tmp_path, precision, algorithm):
    settings = {
        "precision": precision,
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 0.1,
        "gradient_clip_algorithm": algorithm,
    }
    plain, _ = fit(tmp_path, **settings)
    ours, _ = fit(tmp_path, monitor={"policy": UNADAPTIVE, "log_dir": tmp_path}, **settings)
    steps = read_steps(tmp_path)
    expected = torch.tensor(ours.losses).view(6, 2).mean(dim=1).tolist()
    assert [line["loss"] for line in steps] == pytest.approx(expected, rel=1e-5)
    assert {line["reason"] for line in steps} == {"max_norm" if algorithm == "norm" else None}
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("precision", ["32", "16-mixed"])
def test_nan_batch_is_skipped_with_its_statistics(fit, tmp_path, precision):
    module, (monitor,) = fit(
        tmp_path, monitor={}, precision=precision, nan_at=4, gradient_clip_val=1
    )
    assert monitor.summary()["skipped"] == 1
    assert monitor.sync_free
    assert all(value.isfinite().all() for value in module.state_dict().values())


def test_resume(fit, tmp_path):
    whole, (expected,) = fit(tmp_path / "whole", monitor={}, nan_at=4, max_epochs=2)
    fit(tmp_path, monitor={}, nan_at=4)
    (checkpoint,) = tmp_path.glob("checkpoints/*")
    resumed, (monitor,) = fit(tmp_path, monitor={}, nan_at=4, max_epochs=2, resume=checkpoint)
    assert monitor.summary() == expected.summary()
    assert_bit_identical(resumed.state_dict(), whole.state_dict())


def test_manual_optimization_gives_each_optimizer_its_own_loss_and_ceiling(fit, tmp_path):
    fit(tmp_path, "Manual", monitor={"log_dir": tmp_path})
    first, second = (read_steps(tmp_path / f"optimizer{index}") for index in range(2))
    assert all(line["loss"] < 10 and line["reason"] != "max_norm" for line in first)
    assert all(line["loss"] > 100 and line["reason"] == "max_norm" for line in second)
    assert len(first) == len(second) == 12


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("kind", ["Automatic", "Manual"])
def test_fp16_hooks_see_what_they_see_without_the_monitor(fit, tmp_path, kind, fused):
    settings = {"precision": "16-mixed", "module": {"fused": fused}}
    if kind == "Manual":  # there, Lightning itself would clip the scaled values
        settings["module"]["clips"] = False
    plain, _ = fit(tmp_path, kind, **settings)
    ours, monitors = fit(tmp_path, kind, {"policy": UNADAPTIVE}, **settings)
    assert ours.seen_by_callback == pytest.approx(plain.seen_by_callback, rel=FP16_ROUNDING)
    assert ours.seen_by_module == ours.seen_by_callback
    true_norm = monitors[-1].last_step().grad_norm
    assert ours.seen_by_module[-1] == pytest.approx(true_norm * (SCALE if fused else 1), rel=1e-5)


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Automatic", {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}),
        ("ManualByValue", {}),
    ],
)
def test_fp16_clipping_by_value_is_in_true_units(fit, tmp_path, kind, settings, fused):
    norms = {}
    for precision in ("32", "16-mixed"):
        monitor = {"policy": UNADAPTIVE}
        _, monitors = fit(tmp_path, kind, monitor, precision, module={"fused": fused}, **settings)
        norms[precision] = [monitor.last_step().grad_norm for monitor in monitors]
    assert max(norms["32"]) <= 0.01 * math.sqrt(49)  # of 49 elements
    assert norms["16-mixed"] == pytest.approx(norms["32"], rel=0.05)


def test_fp16_module_may_unscale_for_itself(fit, tmp_path):
    module, (monitor, _) = fit(tmp_path, "ManualUnscaling", {}, "16-mixed")
    assert monitor.last_step().grad_norm == pytest.approx(module.unscaled_norm, rel=1e-5)


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_fp16_step_that_gives_none_leaves_nothing_behind(fit, tmp_path, algorithm):
    settings = {
        "precision": "16-mixed",
        "module": {"gives_none_at": 3},
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 0.1,
        "gradient_clip_algorithm": algorithm,
    }
    plain, _ = fit(tmp_path, **settings)
    ours, _ = fit(tmp_path, monitor={"policy": UNADAPTIVE, "log_dir": tmp_path}, **settings)
    expected = torch.tensor(ours.losses).view(6, 2).mean(dim=1).tolist()
    del expected[1]
    assert [line["loss"] for line in read_steps(tmp_path)] == pytest.approx(expected, rel=1e-5)
    assert ours.seen_by_module == pytest.approx(plain.seen_by_module, rel=FP16_ROUNDING)


@pytest.mark.parametrize(("fused", "clip"), [(None, None), (None, 0.1), (True, None)])
def test_fp16_with_the_wrapper_alone_trains_as_the_bare_optimizer(fit, tmp_path, fused, clip):
    settings = {"precision": "16-mixed", "gradient_clip_val": clip}
    plain, _ = fit(tmp_path, module={"fused": fused}, **settings)
    ours, _ = fit(tmp_path, "Wrapping", module={"fused": fused, "policy": UNADAPTIVE}, **settings)
    assert ours.seen_by_module == pytest.approx(plain.seen_by_module, rel=FP16_ROUNDING)
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-4)


def test_callbacks_arguments_join_those_of_a_wrapper(fit, tmp_path):
    records = []
    arguments = {"policy": Policy(max_norm=0.01), "log_dir": tmp_path, "mute": "all"}
    own = {"sinks": [records.append], "mute": ["all"]}
    module, (monitor,) = fit(tmp_path, "Wrapping", arguments, module=own)
    assert monitor is module.wrapper
    assert [line["reason"] for line in read_steps(tmp_path)] == ["max_norm"] * len(records)
    assert (len(records), monitor.param_groups[0]["lr"]) == (12, 0.01 / 2**6)


def test_callbacks_argument_that_contradicts_the_wrappers_is_refused(fit, tmp_path):
    with pytest.raises(ValueError, match=r"already a MonitoredOptimizer with policy=.*max_norm=2"):
        fit(tmp_path, "Wrapping", {"policy": UNADAPTIVE}, module={"policy": Policy(max_norm=2)})
