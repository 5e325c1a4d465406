import math

import pytest
import torch

from pymonitor import Policy
from tests.support import assert_bit_identical, make_batch, read_steps

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def fit(
    folder, kind="Automatic", monitor=None, precision="32", nan_at=None, resume=None, **settings
):
    import lightning
    from lightning.pytorch.plugins import MixedPrecision

    from pymonitor.integrations.lightning import MonitorCallback
    from tests.integrations import lightning_modules

    if precision == "16-mixed":  # asked for by name on a CPU, it would become bfloat16
        settings["plugins"] = MixedPrecision(precision, "cpu", torch.amp.GradScaler("cpu", 256))
    else:
        settings["precision"] = precision
    callbacks = [] if monitor is None else [MonitorCallback(**monitor)]
    trainer = lightning.Trainer(
        accelerator="cpu",
        callbacks=list(callbacks),
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_epochs": 1, **settings},
    )
    batches = [make_batch(seed, math.nan if seed == nan_at else None) for seed in range(12)]
    module = getattr(lightning_modules, kind)()
    trainer.fit(module, torch.utils.data.DataLoader(batches, None), ckpt_path=resume)
    return module, [monitor for callback in callbacks for monitor in callback.monitors]


@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_true_loss_and_the_trainers_own_clipping(tmp_path, precision, algorithm):
    settings = {
        "precision": precision,
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 0.1,
        "gradient_clip_algorithm": algorithm,
    }
    plain, _ = fit(tmp_path, **settings)
    ours, _ = fit(
        tmp_path, monitor={"policy": Policy(on_spike="log"), "log_dir": tmp_path}, **settings
    )
    steps = read_steps(tmp_path)
    expected = torch.tensor(ours.losses).view(6, 2).mean(dim=1).tolist()
    assert [line["loss"] for line in steps] == pytest.approx(expected, rel=1e-5)
    assert {line["reason"] for line in steps} == {"max_norm" if algorithm == "norm" else None}
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("precision", ["32", "16-mixed"])
def test_nan_batch_is_skipped_with_its_statistics(tmp_path, precision):
    module, (monitor,) = fit(
        tmp_path, monitor={}, precision=precision, nan_at=4, gradient_clip_val=1
    )
    assert monitor.summary()["skipped"] == 1
    assert all(value.isfinite().all() for value in module.state_dict().values())


def test_resume(tmp_path):
    whole, (expected,) = fit(tmp_path / "whole", monitor={}, nan_at=4, max_epochs=2)
    fit(tmp_path, monitor={}, nan_at=4)
    (checkpoint,) = tmp_path.glob("checkpoints/*")
    resumed, (monitor,) = fit(tmp_path, monitor={}, nan_at=4, max_epochs=2, resume=checkpoint)
    assert monitor.summary() == expected.summary()
    assert_bit_identical(resumed.state_dict(), whole.state_dict())


def test_manual_optimization_gives_each_optimizer_its_own_loss_and_ceiling(tmp_path):
    fit(tmp_path, "Manual", monitor={"log_dir": tmp_path})
    first, second = (read_steps(tmp_path / f"optimizer{index}") for index in range(2))
    assert all(line["loss"] < 10 and line["reason"] != "max_norm" for line in first)
    assert all(line["loss"] > 100 and line["reason"] == "max_norm" for line in second)
    assert len(first) == len(second) == 12
