"""A Lightning module that draws from every generator, and a Trainer for it."""

import copy
import enum
import random

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from torch import nn
from torch.optim.swa_utils import get_ema_avg_fn
from torch.utils.data import DataLoader

from distckpt import ResumableLoader
from distckpt.integrations.lightning import DistckptIO, RandomState
from tests.support.training import seed_everything, tiny_model

ROWS = torch.linspace(-1, 1, 24 * 4).reshape(24, 4).sin()


class Loss(enum.Enum):
    SQUARE = "square"
    ABSOLUTE = "absolute"


class Net(pl.LightningModule):
    def __init__(self, width=8, loss=Loss.SQUARE, optimizer=torch.optim.AdamW, extra=None, loader="shuffled"):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.layers = tiny_model(0, width)
        self.losses = {}

    def training_step(self, batch, _):
        output = self.layers(batch * random.random() + np.random.rand())
        loss = (output.square() if self.hparams.loss is Loss.SQUARE else output.abs()).mean()
        self.losses[self.global_step] = loss.item()
        return loss

    def validation_step(self, batch, _):
        self.log("score", [3.0, 1.0, 2.0, 4.0, 0.5][self.current_epoch % 5], batch_size=1, sync_dist=True)

    def on_train_epoch_start(self):
        if self.hparams.extra == "draws between epochs":
            torch.rand(1)

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5)]

    def train_dataloader(self):
        if self.hparams.loader == "resumable":
            return ResumableLoader(ROWS, 4)
        workers = {"num_workers": 1, "multiprocessing_context": "fork"} if self.hparams.loader == "workers" else {}
        return DataLoader(ROWS, 4, shuffle=True, **workers)

    def val_dataloader(self):
        return DataLoader(ROWS[:4], 4)


class Holder(pl.LightningModule):
    def __init__(self, layer):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.weight = nn.Parameter(torch.ones(1))

    def training_step(self, batch, _):
        raise AssertionError("training must not begin")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def trainer_for(folder, epochs, *, callbacks=(), plugin=DistckptIO, random_state=False, saving=None, **options):
    saving = {"save_top_k": -1, "filename": "{step}"} if saving is None else saving
    return pl.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        default_root_dir=folder,
        plugins=[plugin(), *options.pop("plugins", ())],
        callbacks=[ModelCheckpoint(folder, **saving), *[RandomState()] * random_state, *callbacks],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def fit(folder, epochs, seed, resume=None, model=None, **options):
    """Everything that a run with an average of its weights ends with."""
    net, average = Net(**model or {}), WeightAveraging(avg_fn=get_ema_avg_fn(0.9))
    seed_everything(seed)
    trainer = trainer_for(folder, epochs, callbacks=[average], **options)
    trainer.fit(net, ckpt_path=resume)
    ending = {
        "averaged": net.state_dict(),
        "optimizer": trainer.optimizers[0].state_dict(),
        "scheduler": trainer.lr_scheduler_configs[0].scheduler.state_dict(),
        "next": [torch.rand(1), random.random(), np.random.rand()],
    }
    return copy.deepcopy(ending), net.losses
