"""Each rank names the bad samples that it drew, under each trainer."""

import lightning
import torch
from torch.utils.data import DataLoader

from pymonitor.integrations.lightning import MonitorCallback
from tests.integrations import lightning_modules, test_lightning_data, test_transformers_data

BAD = [0, 9, 17, 30, 43]


def gather(monitor, key="indices"):
    findings = monitor.findings()
    assert "repeated_data" not in [finding.code for finding in findings]
    mine = [x for f in findings if f.code == "bad_samples" for x in f.evidence[key]]
    torch.distributed.all_gather_object(everyones := [None, None], mine)
    return everyones


def under_transformers():
    module = test_transformers_data
    trainer = module.make_trainer("map", module.rows(BAD), ddp_backend="gloo")
    trainer.train()
    first, second = gather(trainer.monitor)
    assert sorted({*first, *second}) == BAD

    # Here the first rank reads for both.
    trainer = module.make_trainer("stream", module.Stream(module.rows([29])), max_steps=2)
    trainer.train()
    assert gather(trainer.monitor, "positions") == [[], [[1, 1]]]


def under_lightning():
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        callbacks=[callback := MonitorCallback()],
        max_epochs=2,
        accumulate_grad_batches=2,
        logger=False,
    )
    loader = DataLoader(test_lightning_data.rows(BAD), 4, shuffle=True)
    trainer.fit(lightning_modules.Plain(), loader)
    first, second = gather(callback.monitors[0])
    assert sorted({*first, *second}) == BAD


if __name__ == "__main__":
    under_transformers()
    under_lightning()
    print("all named")
    torch.distributed.destroy_process_group()
