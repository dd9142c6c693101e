"""distckpt with snapshots. Its checkpoints on disk keep their default interval."""

from datetime import timedelta

import torch
from torch.nn.parallel import DistributedDataParallel

from distckpt import CheckpointManager


class Saver(CheckpointManager):
    def __init__(
        self, folder: str, model: DistributedDataParallel, optimizer: torch.optim.AdamW, interval: int
    ) -> None:
        state = {"model": model, "optimizer": optimizer}
        super().__init__(folder, state, keep=1, snapshot_every=interval, step_timeout=timedelta(minutes=1))
        self.interval = interval
        self.pending = None

    def after_step(self, step: int) -> bool:
        self.pending = self.maybe_save(step) or self.pending
        return step % self.interval == 0

    def is_writing(self) -> bool:
        return self.pending is not None and not self.pending.done()
