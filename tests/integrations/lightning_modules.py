import lightning
import torch
from torch.utils._pytree import tree_leaves

from pymonitor import MonitoredOptimizer
from tests.support import loss_on, make_norm_model


def norm_of(optimizer):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return torch.nn.utils.get_total_norm([p.grad for p in params if p.grad is not None]).item()


class Watcher(lightning.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.seen_by_callback.append(norm_of(optimizer))


class Watched(lightning.LightningModule):
    def __init__(self, fused=None):
        super().__init__()
        self.fused, self.seen_by_callback, self.seen_by_module = fused, [], []

    def on_before_optimizer_step(self, optimizer):
        self.seen_by_module.append(norm_of(optimizer))


class Automatic(Watched):
    def __init__(self, fused=None, gives_none_at=None):
        super().__init__(fused)
        self.net, self.losses, self.gives_none_at = make_norm_model(), [], gives_none_at

    def training_step(self, batch, index):
        self.losses.append((loss := loss_on(self.net, batch)).item())
        return None if index == self.gives_none_at else loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01, eps=0.01, fused=self.fused)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Manual(Watched):
    def __init__(self, fused=None, clips=True):
        super().__init__(fused)
        self.automatic_optimization, self.clips = False, clips
        self.nets = torch.nn.ModuleList([make_norm_model(), make_norm_model()])

    def training_step(self, batch):
        for index, optimizer in enumerate(self.optimizers()):
            optimizer.zero_grad()
            self.manual_backward(loss_on(self.nets[index], batch) + 100 * index)
            if index and self.clips:
                self.clip_gradients(optimizer, 0.01)
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.AdamW(n.parameters(), eps=0.01, fused=self.fused) for n in self.nets]


class ManualByValue(Manual):
    """Clips for both optimizers before either steps."""

    def training_step(self, batch):
        for net, optimizer in zip(self.nets, self.optimizers(), strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss_on(net, batch))
            self.clip_gradients(optimizer, 0.01, "value")
        for optimizer in self.optimizers():
            optimizer.step()


class ManualUnscaling(Manual):
    def training_step(self, batch):
        optimizer = self.optimizers()[0]
        optimizer.zero_grad()
        self.manual_backward(loss_on(self.nets[0], batch))
        self.trainer.precision_plugin.scaler.unscale_(optimizer.optimizer)
        self.unscaled_norm = norm_of(optimizer)
        optimizer.step()


class Plain(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(4, 1))

    def training_step(self, batch):
        return sum(self.net(part).square().mean() for part in tree_leaves(batch))

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Curious(Plain):
    """Starts the loader before the fit does, and looks into it between batches."""

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        return super().configure_optimizers()

    def on_train_batch_start(self, batch, index):
        assert isinstance(self.trainer.train_dataloader, torch.utils.data.DataLoader)
        next(iter(self.trainer.train_dataloader))


class Fetching(Plain):
    def training_step(self, dataloader_iter):
        return super().training_step(next(dataloader_iter)[0])


class Wrapping(Automatic):
    """Returns a wrapper of its own, made with `arguments`."""

    def __init__(self, fused=None, **arguments):
        super().__init__(fused)
        self.arguments = arguments

    def configure_optimizers(self):
        (inner,), schedules = super().configure_optimizers()
        self.wrapper = MonitoredOptimizer(inner, self, **self.arguments)
        schedules[0]["scheduler"] = torch.optim.lr_scheduler.StepLR(self.wrapper, 2, 0.5)
        return [self.wrapper], schedules
