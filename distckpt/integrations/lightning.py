"""Lightning: a plug-in that writes checkpoints in the background, and a callback for every rank's random state."""

import json
import os
import secrets
import time
from collections.abc import Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any, TypeVar, cast

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.apply_func import move_data_to_device
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.core.saving import _load_state
from lightning.pytorch.plugins.io import CheckpointIO, TorchCheckpointIO
from lightning.pytorch.utilities.migration.utils import _pl_migrate_checkpoint

from distckpt.data import ResumableLoader
from distckpt.errors import InvalidArgumentError
from distckpt.integrations import named_files
from distckpt.integrations.lightning_exchange import send_to_rank_zero
from distckpt.integrations.lightning_values import check_savable, from_entries, to_entries
from distckpt.monitor.stats import Stats
from distckpt.run.run import Location
from distckpt.state.generators import Generator, global_generators

__all__ = ["DistckptIO", "RandomState", "load_from_checkpoint"]

T = TypeVar("T", bound=pl.LightningModule | pl.LightningDataModule)


class DistckptIO(CheckpointIO):
    """Makes each `.ckpt` a distckpt folder. Only rank 0 is asked to save, so no method talks to other ranks."""

    def __init__(self) -> None:
        super().__init__()
        self._queue: named_files.Queue | None = None  # only between a save and the teardown: the plug-in gets pickled
        self._running = True  # a teardown is to come, which waits and reports
        self._stats = Stats()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Location, storage_options: Any = None) -> None:
        """Copy the checkpoint, and write it in the background unless `storage_options` is {"blocking": True}."""
        options = storage_options or {}
        if not isinstance(options, Mapping) or set(options) - {"blocking"}:
            raise InvalidArgumentError(f"the only storage option is 'blocking', but got {storage_options!r}")
        self._queue = self._queue or named_files.Queue(self._stats)
        began, stalled_before = time.perf_counter(), self.stats().get("total_stall_seconds", 0.0)
        try:
            self._queue.save(os.fspath(path), to_entries(checkpoint), checkpoint.get("global_step", 0))
            stall = time.perf_counter() - began  # with any wait for an earlier save, which the queue does not count
            self._stats.set(stall_seconds=stall, total_stall_seconds=stalled_before + stall)
            # Lightning has SLURM requeue the job as soon as this returns from an "hpc" checkpoint.
            if options.get("blocking") or Path(path).name.startswith("hpc_ckpt_"):
                self.wait()
        finally:
            if not self._running:
                self.teardown()

    def load_checkpoint(self, path: Location, map_location: Any = None, weights_only: bool | None = None) -> Any:
        """A distckpt folder, verified; or a file that Lightning itself wrote, which Lightning reads."""
        self.wait()
        if get_filesystem(os.fspath(path)).isfile(os.fspath(path)):
            options = {} if weights_only is None else {"weights_only": weights_only}
            device: Any = map_location or "cpu"
            return TorchCheckpointIO().load_checkpoint(os.fspath(path), device, **options)
        began = time.perf_counter()
        checkpoint = from_entries(named_files.open_named(os.fspath(path)))
        self._stats.set(resumed_step=checkpoint.get("global_step", 0), resume_seconds=time.perf_counter() - began)
        moved = isinstance(map_location, str | torch.device)
        return move_data_to_device(checkpoint, map_location) if moved else checkpoint

    def remove_checkpoint(self, path: Location) -> None:
        """Remove it once the saves before this call are committed, and not at all if one fails."""
        (self._queue.remove if self._queue else named_files.remove)(os.fspath(path))

    def wait(self) -> None:
        """Return once this process's saves and removals are done, or raise the failure of one."""
        if self._queue:
            self._queue.wait()

    def stats(self) -> dict[str, float]:
        """As `CheckpointManager.stats`, over all of this process's checkpoints."""
        return self._stats.read()

    def teardown(self) -> None:
        queue, self._queue, self._running = self._queue, None, False
        if queue:
            queue.close()


class RandomState(pl.Callback):
    """Saves every rank's torch, NumPy and Python generators, and restores them when `fit` continues.

    A save starts no collective. A rank that is elsewhere, as in a save from a signal handler, is left out.
    It also hands the plug-in's stats to the Trainer's loggers, since a plug-in does not see the Trainer.
    """

    _KEY = "distckpt.random_state"

    def __init__(self) -> None:
        self._saved: list[torch.Tensor] = []  # by rank: JSON
        self._channel = ""  # names this run's keys in the store, which outlives a restart
        self._logged: dict[str, float] = {}

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._channel = trainer.strategy.broadcast(secrets.token_hex(8))

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if isinstance(plugin := trainer.strategy.checkpoint_io, DistckptIO):
            plugin._running = True
            if trainer.checkpoint_callbacks:
                check_savable(dict(pl_module.hparams), pl_module.CHECKPOINT_HYPER_PARAMS_KEY)

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        self._log_stats(trainer)

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._saved = []
        self._log_stats(trainer)
        trainer.strategy.barrier()  # rank 0 has waited for its last save, which any rank may open after `fit`

    def on_save_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: Any) -> None:
        states = {name: generator.get() for name, generator in _generators(trainer).items()}
        text = json.dumps(states, separators=(",", ":"), default=lambda array: array.tolist()).encode()
        arrived = send_to_rank_zero(trainer, self._channel, text)
        texts = (arrived.get(rank, b"{}") for rank in range(trainer.world_size))
        checkpoint[self._KEY] = [torch.frombuffer(bytearray(each), dtype=torch.uint8) for each in texts]

    def on_load_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: Any) -> None:
        self._saved = checkpoint.get(self._KEY, []) if trainer.state.fn == "fit" else []

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        saved, self._saved = self._saved, []
        if trainer.global_rank < len(saved):  # a new rank keeps its own
            states = json.loads(saved[trainer.global_rank].numpy().tobytes())
            for name, generator in _generators(trainer).items():
                if name in states:
                    _set(generator, states[name])
        if saved:
            fit_loop: Any = trainer.fit_loop
            if stateful := [loader for loader in fit_loop._combined_loader.flattened if hasattr(loader, "state_dict")]:
                _continue_loaders(fit_loop, stateful)
            else:
                _renew_iterator(fit_loop)

    def _log_stats(self, trainer: pl.Trainer) -> None:
        """Whenever they have changed, at the step under which Lightning logs the module's own metrics."""
        plugin = trainer.strategy.checkpoint_io
        if isinstance(plugin, DistckptIO) and trainer.is_global_zero and (stats := plugin.stats()) != self._logged:
            self._logged = stats
            metrics = {f"distckpt/{name}": value for name, value in stats.items()}
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=trainer.fit_loop.epoch_loop._batches_that_stepped)


def _generators(trainer: pl.Trainer) -> dict[str, Generator]:
    device = trainer.strategy.root_device
    return global_generators(None if device.type == "cpu" else device)


def _set(generator: Generator, state: Any) -> None:
    if generator.kind.startswith("torch"):
        state = torch.tensor(state, dtype=torch.uint8)
    generator.set((state[0], tuple(state[1]), state[2]) if generator.kind == "python" else state)


def _continue_loaders(fit_loop: Any, loaders: list[Any]) -> None:
    """Lightning loads a loader's state only in mid-epoch, and ends an epoch by its own count, not by an empty pass."""
    for loader, state in zip_longest(loaders, fit_loop._combined_loader_states_to_load[: len(loaders)]):
        if isinstance(loader, ResumableLoader):
            loader.load_state_dict(state or loader.state_dict())
            loader._roll_over()


def _renew_iterator(fit_loop: Any) -> None:
    """Have a resumed epoch's iterator made where any other epoch's is.

    Lightning makes it before the generators are restored and the sampler knows the epoch, and making it draws seeds.
    """
    loop, epochs = fit_loop.epoch_loop, fit_loop.epoch_progress.total
    if not loop.batch_progress.is_last_batch or epochs.started != epochs.processed:
        return

    def on_run_start(fetcher: Any) -> None:
        del loop.on_run_start
        iter(fetcher)
        loop.on_run_start(fetcher)

    loop.on_run_start = on_run_start


def load_from_checkpoint(cls: type[T], path: Location, *, strict: bool | None = None, **overrides: Any) -> T:
    """Build a LightningModule or LightningDataModule, on the CPU, from its saved hyper-parameters and state."""
    checkpoint = _pl_migrate_checkpoint(DistckptIO().load_checkpoint(path), os.fspath(path))
    checkpoint.setdefault(cls.CHECKPOINT_HYPER_PARAMS_KEY, {}).update(overrides)
    return cast(T, _load_state(cast(Any, cls), checkpoint, strict=strict, **overrides))
