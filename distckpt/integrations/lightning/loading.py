"""Where a Trainer's state comes from, and how Lightning's hooks get their part of it in Lightning's own order."""

import logging
import os
from collections.abc import Callable, Collection
from typing import Any

import fsspec
import lightning.pytorch as pl

import distckpt
from distckpt.integrations import lightning_internals
from distckpt.integrations.lightning.entries import Collected, has_hook, live_weights, training_entries
from distckpt.integrations.lightning.generators import random_state
from distckpt.integrations.lightning.plugin import DistckptIO, Location
from distckpt.integrations.lightning.values import NOTES, VALUES, is_of_callback

log = logging.getLogger("distckpt")
Restore = Callable[..., None]  # Lightning's own, which takes a `ckpt_path`


class FitLoader:
    """Loads the state for one `fit`. Its methods wrap the Trainer's stages of their names, and are collective.

    The run's own checkpoint wins over a `ckpt_path`, which a restarted script passes again. Only one of the run's step
    folders is a wish to go back.

    A further `fit` of one Trainer goes on from what is in memory, which the script may have changed in between. It
    resumes only if it has saved a checkpoint itself, before a restart.

    Under DDP and on one device, Lightning calls the hooks before it makes the optimizers, and callbacks rely on that.
    So there the hooks' part is read ahead.
    """

    def __init__(
        self,
        trainer: pl.Trainer,
        manager: distckpt.CheckpointManager,
        directory: Location,
        skip: Collection[str],
        complete_state: Callable[[], dict[str, Any]],
        earlier_fits: int,
    ) -> None:
        """`complete_state` gives the manager its entries, and returns them."""
        self._trainer = trainer
        self._manager = manager
        self._directory = directory
        self._skip = skip
        self._complete_state = complete_state
        self._earlier_fits = earlier_fits
        self._newest: dict[str, Any] | None = None  # Lightning's part of the checkpoint that `resume` would take
        self._has_path = False
        self._path: Location | None = None  # a `ckpt_path` that leads to a checkpoint of a DistckptCheckpoint
        self._step: int | None = None  # to go back to
        self._read_ahead: dict[str, Any] | None = None  # the loops of the checkpoint that the hooks were given
        self.checkpoint: dict[str, Any] = {}  # Lightning's part of what was loaded
        self.random_state: dict[str, Any] = {}  # as it was loaded

    def restore_module(self, own: Restore, path: Location | None = None, *options: Any) -> None:
        if path and _is_same(path, self._directory):
            path = None
        elif path and is_saved_by_callback(path):
            self._path = path
            if _is_same(os.path.dirname(os.fspath(path).rstrip("/")), self._directory):
                self._step = distckpt.list_checkpoints(path)[-1].step
        self._has_path = bool(path)
        self._newest = self._manager.peek(VALUES) if self._step is None else None

        is_set_up = self._trainer.strategy.restore_checkpoint_after_setup
        is_found = self._resume() if is_set_up else self._call_hooks_ahead()
        if not is_found:
            _restore_from_lightnings(self._trainer, own, path, *options)

    def restore_training(self, own: Callable[[], None]) -> None:
        # Before Lightning loads a `.ckpt` into the optimizers, since `resume` notes what the script has given them.
        if not self._trainer.strategy.restore_checkpoint_after_setup:
            self._resume()
        if self.checkpoint:
            lightning_internals.restore_loops_and_precision(self._trainer, self.checkpoint)
        else:
            own()

    def _call_hooks_ahead(self) -> bool:
        read: Callable[[str], Any] = self._manager.peek
        checkpoint = None if self._is_of_earlier_fit() else self._newest
        if checkpoint is None and self._path:
            read = distckpt.open_checkpoint(self._path).read
            checkpoint = read(VALUES)
        if checkpoint is None:
            return False
        if "state_dict" not in checkpoint and has_hook(self._trainer, "on_load_checkpoint"):
            checkpoint["state_dict"] = read("model")
        self._read_ahead = checkpoint["loops"]
        _call_hooks(self._trainer, checkpoint)
        return True

    def _resume(self) -> bool:
        entries, manager = self._complete_state(), self._manager
        values, skip = entries[VALUES], set(self._skip)
        if self._is_of_earlier_fit():
            skip |= {*entries, "rng"}
        elif self._is_past_the_end():  # nothing is trained, and the stage that saved may optimize other parameters
            skip |= entries.keys() - {"model", VALUES}
        manager.resume(self._step, skip=skip)
        has_resumed, self._newest = bool(values.loaded), None
        if self._path and not has_resumed:
            manager.load(self._path, skip=self._skip)
        self.checkpoint, values.loaded = values.loaded, {}
        self.random_state = random_state(self._trainer)
        # They differ from what was read ahead if that checkpoint has turned out to be damaged.
        if self.checkpoint and self.checkpoint["loops"] != self._read_ahead:
            _call_hooks(self._trainer, self.checkpoint)
        if has_resumed and self._step is None and self._has_path and self._trainer.is_global_zero:
            log.warning("The run has its own checkpoint, so it continues from that and not from ckpt_path")
        return bool(self.checkpoint)

    def _is_of_earlier_fit(self) -> bool:
        return self._newest is not None and self._newest[NOTES]["earlier_fits"] < self._earlier_fits

    def _is_past_the_end(self) -> bool:
        if (newest := self._newest) is None:
            return False
        begun_epochs, max_epochs = newest["epoch"] + newest[NOTES]["is_mid_epoch"], self._trainer.max_epochs
        is_past_epochs = max_epochs is not None and 0 <= max_epochs < begun_epochs
        return is_past_epochs or 0 <= self._trainer.max_steps < newest["global_step"]


def restore_for_evaluation(trainer: pl.Trainer, own: Restore, path: Location | None = None, *options: Any) -> None:
    """Wraps the stage "restore_module" of `validate`, `test` and `predict`. Collective."""
    if not (path and is_saved_by_callback(path)):
        return _restore_from_lightnings(trainer, own, path, *options)
    values = Collected(dict)
    distckpt.load_checkpoint(path, {"model": training_entries(trainer)["model"], VALUES: values})
    checkpoint = {"state_dict": live_weights(trainer)} | values.loaded
    trainer.lightning_module.on_load_checkpoint(checkpoint)
    trainer.strategy.load_model_state_dict(checkpoint, strict=trainer.lightning_module.strict_loading)
    lightning_internals.restore_data_module_and_callbacks(trainer, checkpoint)


def is_saved_by_callback(path: Location) -> bool:
    filesystem, name = fsspec.core.url_to_fs(os.fspath(path))
    if filesystem.isfile(name):
        return False
    try:
        return is_of_callback(distckpt.open_checkpoint(path))
    except distckpt.CheckpointNotFoundError:
        return False
    except distckpt.CorruptCheckpointError:  # Other nodes may have the rest. If not, the load will say so.
        return not os.fspath(path).endswith(".ckpt")


def _call_hooks(trainer: pl.Trainer, checkpoint: dict[str, Any]) -> None:
    checkpoint.setdefault("state_dict", live_weights(trainer))
    trainer.lightning_module.on_load_checkpoint(checkpoint)
    lightning_internals.restore_data_module_and_callbacks(trainer, checkpoint)


def _restore_from_lightnings(trainer: pl.Trainer, own: Restore, path: Location | None, *options: Any) -> None:
    """A `.ckpt` may be a folder that the plug-in wrote, in a script that has since dropped the plug-in."""
    strategy, plugin = trainer.strategy, trainer.strategy.checkpoint_io
    if path and os.path.isdir(path) and distckpt.list_checkpoints(path):
        strategy.checkpoint_io = DistckptIO()
    try:
        own(path, *options)
    finally:
        strategy.checkpoint_io = plugin


def _is_same(first: Location, second: Location) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)
