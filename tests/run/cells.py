"""What the tests of `pymonitor.watch` share."""

import torch

from tests.run.programs import as_bytes, loss_on, make_loader, make_network


class Cells:
    """What a notebook's earlier cells have made."""

    def __init__(self, kind=torch.optim.AdamW, has_schedule=False, **arguments):
        torch.manual_seed(0)
        self.model = make_network()
        self.optimizer = kind(self.model.parameters(), lr=0.01, **arguments)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 8) if has_schedule else None

    def train(self, bad=None, epochs=1, clear=None):
        losses = []
        for _ in range(epochs):
            for batch in make_loader(bad):
                (clear or self.optimizer).zero_grad()
                (loss := loss_on(self.model, batch)).backward()
                self.optimizer.step()
                if self.schedule:
                    self.schedule.step()
                losses.append(loss.item())
        return losses

    def as_bytes(self):
        return as_bytes((self.model, self.optimizer.state_dict()))


def faults(run):
    found = (f for f in run.findings() if f.severity != "info")
    return {f.code: f for f in found if f.code not in ("slowdown", "data_stall")}
