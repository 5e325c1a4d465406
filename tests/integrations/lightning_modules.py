import lightning
import torch

from tests.support import loss_on, make_norm_model


class Automatic(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.losses = make_norm_model(), []

    def training_step(self, batch):
        self.losses.append((loss := loss_on(self.net, batch)).item())
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01, eps=0.01)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Manual(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.nets = torch.nn.ModuleList([make_norm_model(), make_norm_model()])

    def training_step(self, batch):
        for index, optimizer in enumerate(self.optimizers()):
            optimizer.zero_grad()
            self.manual_backward(loss_on(self.nets[index], batch) + 100 * index)
            if index:
                self.clip_gradients(optimizer, 0.01)
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.AdamW(net.parameters()) for net in self.nets]
