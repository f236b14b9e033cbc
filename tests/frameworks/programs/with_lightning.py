"""usage: with_lightning.py STRATEGY FAULT [FIX]"""

import sys

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy
from remedy_kit import Net, assert_trained, sgd, target
from torch import nn
from torch.utils.data import DataLoader

strategy, fault, fix = [*sys.argv[1:], None][:3]


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()
        self.side = nn.Linear(4, 1).requires_grad_(fault == "unused")
        self.automatic_optimization = fault != "manual"

    def training_step(self, x, index):
        self.side(x)  # unused
        loss = F.mse_loss(self.net(x), target(x))
        self.latest = loss.detach()
        if fault == "manual":
            self.optimizers().zero_grad()
            if fix:
                self.manual_backward(loss)
            else:
                loss.backward()  # manual
            self.optimizers().step()
        return loss

    def configure_optimizers(self):
        optimizer = sgd(self.net)
        if fault != "plateau":
            return optimizer
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.9, patience=0)
        return [optimizer], [{"scheduler": scheduler, "monitor": "score"}]  # plateau

    def on_train_epoch_start(self):
        if fault == "plateau":
            self.log(
                "score",
                float(self.current_epoch * (3 * self.global_rank - 1)),
                **{"sync_" + "dist": bool(fix)},
            )

    def on_train_epoch_end(self):
        if fault == "log" and (self.trainer.is_global_zero or fix == "everywhere"):  # log
            self.log("latest", self.latest, sync_dist=fix != "alone", rank_zero_only=fix == "alone")  # log

    def on_train_end(self):
        if fix or fault == "none":
            assert_trained(self.net)


if __name__ == "__main__":
    L.seed_everything(0)
    named = {"string": "ddp_find_unused_parameters_true", "object": DDPStrategy(find_unused_parameters=True)}
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(
        accelerator="cpu", devices=2, strategy=named.get(fix, strategy), max_epochs=4, **quiet
    )
    trainer.fit(Model(), DataLoader(torch.randn(320, 4), batch_size=16, shuffle=True))
