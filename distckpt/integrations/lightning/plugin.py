"""The plug-in, which saves and loads the dict that Lightning hands it."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import fsspec
import lightning.pytorch as pl
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch.plugins.io import CheckpointIO, TorchCheckpointIO

from distckpt import InvalidArgumentError
from distckpt.extend import SaveQueue
from distckpt.integrations import lightning_internals
from distckpt.integrations.lightning.values import LEFT_OUT, read_checkpoint, to_entries

Location = str | os.PathLike[str]
T = TypeVar("T", bound=pl.LightningModule | pl.LightningDataModule)


class DistckptIO(CheckpointIO):
    """Makes each `.ckpt` a distckpt folder. Only rank 0 is asked to save, so no method talks to other ranks."""

    def __init__(self) -> None:
        super().__init__()
        self._queue = SaveQueue()
        self.is_fitting = True  # a teardown is to come, which waits and reports
        self._loading_stats: dict[str, float] = {}

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Location, storage_options: Any = None) -> None:
        """Copy the checkpoint, and write it in the background unless `storage_options` is {"blocking": True}."""
        options = storage_options or {}
        if not isinstance(options, Mapping) or set(options) - {"blocking"}:
            raise InvalidArgumentError(f"the only storage option is 'blocking', but got {storage_options!r}")
        try:
            self._queue.save(path, to_entries(checkpoint), checkpoint.get("global_step", 0))
            # Lightning has SLURM requeue the job as soon as this returns from an "hpc" checkpoint.
            if options.get("blocking") or Path(path).name.startswith("hpc_ckpt_"):
                self.wait()
        finally:
            if not self.is_fitting:
                self.teardown()

    def load_checkpoint(self, path: Location, map_location: Any = None, weights_only: bool | None = None) -> Any:
        """A distckpt folder, verified; or a file that Lightning itself wrote, which Lightning reads."""
        self.wait()
        filesystem, name = fsspec.core.url_to_fs(os.fspath(path))
        if filesystem.isfile(name):
            options = {} if weights_only is None else {"weights_only": weights_only}
            device: Any = map_location or "cpu"
            return TorchCheckpointIO().load_checkpoint(os.fspath(path), device, **options)
        began = time.perf_counter()
        checkpoint = read_checkpoint(os.fspath(path))
        self._loading_stats = {
            "resumed_step": float(checkpoint.get("global_step", 0)),
            "resume_seconds": time.perf_counter() - began,
        }
        moved = isinstance(map_location, str | torch.device)
        return move_data_to_device(checkpoint, map_location) if moved else checkpoint

    def remove_checkpoint(self, path: Location) -> None:
        """Remove it once the saves before this call are committed, and not at all if one fails."""
        self._queue.remove(path)

    def wait(self) -> None:
        """Return once this process's saves and removals are done, or raise the failure of one."""
        self._queue.wait()

    def stats(self) -> dict[str, float]:
        """As `CheckpointManager.stats`, over all of this process's checkpoints."""
        return self._queue.stats() | self._loading_stats

    def teardown(self) -> None:
        self.is_fitting = False
        self._queue.close()


def load_from_checkpoint(cls: type[T], path: Location, *, strict: bool | None = None, **overrides: Any) -> T:
    """Build a LightningModule or LightningDataModule, on the CPU, from its saved hyper-parameters and state."""
    checkpoint = DistckptIO().load_checkpoint(path)
    left_out = checkpoint.get(LEFT_OUT, {}).get(cls.CHECKPOINT_HYPER_PARAMS_KEY, ())
    if missing := [name for name in left_out if name not in overrides]:
        raise InvalidArgumentError(
            f"the hyper-parameters {missing} are not in the checkpoint, since they would need pickle: "
            "pass them to load_from_checkpoint as keywords"
        )
    return cast(T, lightning_internals.build_from(cls, checkpoint, os.fspath(path), strict, overrides))
