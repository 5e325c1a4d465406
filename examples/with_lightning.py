"""A Lightning module, monitored by a callback."""

import math
import os

import lightning
import torch
from torch import Tensor, nn

from pymonitor.integrations.lightning import MonitorCallback


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))

    def training_step(self, x: Tensor) -> Tensor:
        return nn.functional.mse_loss(self.net(x), x[:, :1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


torch.manual_seed(0)
data = torch.randn(1600, 16)
data[700, 0] = math.nan  # an injected fault
trainer = lightning.Trainer(
    callbacks=[callback := MonitorCallback(log_dir="runs/lightning")],
    gradient_clip_val=1.0,
    accumulate_grad_batches=2,
    max_epochs=1,
    default_root_dir="runs",
    devices="auto" if torch.cuda.is_available() else int(os.environ.get("WORLD_SIZE", 1)),
)
trainer.fit(Regression(), torch.utils.data.DataLoader(data, batch_size=16))
print(callback.monitors[0].summary())
