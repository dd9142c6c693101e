"""The callback that the package `pytorch_lightning` adds to each Trainer, through an entry point."""

import pytorch_lightning as pl

from distckpt.integrations.lightning_internals import continue_loaders


class DistckptLoaders(pl.Callback):
    """Does nothing unless the Trainer trains from a `ResumableLoader`."""

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        continue_loaders(trainer)
