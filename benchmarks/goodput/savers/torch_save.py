"""torch.save: rank 0 writes and syncs one file, and every rank reads it."""

import os
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.goodput.savers.peer import PeerSaver


class Saver(PeerSaver):
    def save(self, path: Path) -> None:
        if dist.get_rank() == 0:
            path.mkdir(exist_ok=True)
            with (path / "state.pt").open("wb") as file:
                torch.save((self.model.state_dict(), self.optimizer.state_dict()), file)
                file.flush()
                os.fsync(file.fileno())

    def load(self, path: Path) -> None:
        model, optimizer = torch.load(path / "state.pt", weights_only=False)  # the faster unpickler
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)
