"""What torchtitan's trainer calls: `load` before the loop, `save` after each step, and `close`."""

import logging
import sys
from contextlib import suppress
from dataclasses import fields
from typing import Any

from torchtitan.components.checkpointer import MODEL, ModelWrapper
from torchtitan.components.checkpointer import CheckpointManager as DcpManager
from torchtitan.tools import filesystem

import distckpt
from distckpt import CheckpointError, CheckpointNotFoundError, InvalidArgumentError, StateMismatchError
from distckpt.integrations.torchtitan import folders
from distckpt.integrations.torchtitan.config import TitanCheckpointConfig, manager_options
from distckpt.integrations.torchtitan.entries import TitanEntries
from distckpt.integrations.torchtitan.internals import CheckpointerHooks

log = logging.getLogger("distckpt")
LATEST = -1  # torchtitan's `load_step` for the newest checkpoint
RNG = "rng"


class TitanCheckpointManager(CheckpointerHooks):
    """Takes the place of torchtitan's CheckpointManager. It belongs to the trainer's thread, and all is collective.

    distckpt saves and resumes the training state. torchtitan's own code still writes the seed checkpoint and the
    model-only last save, and converts from and to Hugging Face's layout, so that its other tools can take those.
    """

    Config = TitanCheckpointConfig

    def __init__(self, config: TitanCheckpointConfig, *, sd_adapter: Any, base_folder: str = "", **objects: Any):
        """`objects` are `dataloader`, `model_parts`, `optimizers`, `lr_schedulers` and `states`."""
        self.enable, self.save_future = False, None
        if not config.enable:
            return
        self._config, self._sd_adapter, self._objects = config, sd_adapter, objects
        self._folder = filesystem.join(base_folder, config.folder)
        self._export_folder = filesystem.join(base_folder, config.export_folder or config.folder)
        self._exports = config.last_save_model_only and not config.load_only
        self._entries = TitanEntries(**objects)
        self._check_config()
        self._manager = distckpt.CheckpointManager(self._folder, self._entries.own, **manager_options(config))
        self.enable = True

    def _check_config(self) -> None:
        config, names = self._config, [*self._entries.own, RNG]
        if unknown := [name for name in config.exclude_from_loading if name not in names]:
            raise InvalidArgumentError(f"checkpoint.exclude_from_loading has {unknown}, but the state has only {names}")
        if (config.initial_load_in_hf or config.last_save_in_hf) and self._sd_adapter is None:
            raise InvalidArgumentError("Hugging Face's format needs a state_dict_adapter, and this model has none")
        if self._exports and config.last_save_in_hf and filesystem.is_remote(self._export_folder):
            raise InvalidArgumentError(
                "last_save_in_hf cannot write to a URL: set --checkpoint.export_folder to a path"
            )
        if self._exports and not folders.is_shared(self._export_folder):
            raise InvalidArgumentError(
                f"the model-only last save needs a folder that all ranks see, and {self._export_folder} is not one. "
                "Set --checkpoint.export_folder, or pass --checkpoint.no-last-save-model-only"
            )

    def on_load(self, step: int) -> bool:
        try:
            is_loaded = self._load_latest() if step == LATEST else self._load_step(step)
        except StateMismatchError as error:
            raise StateMismatchError(f"{error}\nIn torchtitan, `skip` is --checkpoint.exclude_from_loading") from None
        if self._entries.position:
            self._entries.position.restore()
        if self._config.load_only:
            self._manager.close()
        elif self._manager.restored and self._is_exported(self._manager.restored.step):
            self._finish_export(self._manager.restored)
        return is_loaded

    def _load_latest(self) -> bool:
        """In torchtitan's order: the run's own folder, and only if that is empty the initial checkpoint."""
        dcp_steps = folders.dcp_steps(self._folder)
        self._manager.resume(skip=self._config.exclude_from_loading)
        if ours := self._manager.restored:
            newer = [step for step, time in dcp_steps.items() if step > ours.step and time > ours.created.timestamp()]
            if later := [step for step in newer if not self._is_exported(step)]:
                raise CheckpointError(
                    f"torchtitan's own checkpointer has saved step {max(later)} in {self._folder} since distckpt saved "
                    f"step {ours.step}. Choose one of them with --checkpoint.load_step"
                )
        elif dcp_steps:
            self._load_dcp_step(max(dcp_steps))
        else:
            return self._load_initial()
        return True

    def _load_step(self, step: int) -> bool:
        skip, is_dcp_step = self._config.exclude_from_loading, step in folders.dcp_steps(self._folder)
        if not is_dcp_step and step == 0:
            raise CheckpointNotFoundError(f"checkpoint.load_step is 0, but {self._folder} has no seed checkpoint")
        if not is_dcp_step:
            self._manager.resume(step, skip=skip)
            return True
        with suppress(CheckpointNotFoundError):
            self._manager.resume(step, skip=skip)
        if not self._manager.restored and step:
            self._manager.resume(0, skip=skip)  # after a restart of this job, that takes what it has saved since
        if not self._manager.restored:
            self._load_dcp_step(step)
        return True

    def _load_dcp_step(self, step: int) -> None:
        path = folders.step_path(self._folder, step)
        try:
            self._load_from(path, model_only=step == 0)
        except StateMismatchError as error:
            raise StateMismatchError(
                f"{error}\nIf {path} is a model-only last save, name an earlier step with --checkpoint.load_step, or "
                "give it as --checkpoint.initial_load_path to a run in another folder"
            ) from error

    def _load_initial(self) -> bool:
        config = self._config
        path = config.initial_load_path
        if config.initial_load_in_hf:
            path = path or self._sd_adapter.hf_assets_path
            if not (path and filesystem.isdir(path)):
                raise CheckpointNotFoundError(f"checkpoint.initial_load_in_hf needs a folder, and {path} is not one")
            log.info("Loading the model from %s", path)
            weights = ModelWrapper(self._objects["model_parts"]).state_dict()
            self._dcp_manager(path).dcp_load(weights, path, True, config.initial_load_in_hf_quantized)
        elif path:
            self._load_from(path, model_only=config.initial_load_model_only)
        return bool(path)

    def _load_from(self, path: str, *, model_only: bool) -> None:
        others = [name for name in (*self._entries.own, RNG) if name != MODEL]
        skip = others if model_only else self._config.exclude_from_loading
        if folders.is_dcp(path):
            distckpt.load_checkpoint(path, self._entries.for_dcp(), skip=skip)
        else:
            self._manager.load(path, skip=skip)

    def on_save(self, step: int, is_last: bool) -> bool:
        config = self._config
        if config.load_only:
            return False
        if config.create_seed_checkpoint:
            return bool(self._dcp_manager(self._folder).save(step, last_step=True))
        self._entries.note_step(step)
        pending = self._manager.save(step, blocking=True) if is_last else self._manager.maybe_save(step)
        if not pending and step == 1 and config.enable_first_step_checkpoint:
            pending = self._manager.save(step)
        if pending and config.async_mode == "disabled":
            pending.result()
        if is_last and self._exports:
            self._export(step)
        self.save_future = pending or self.save_future  # type: ignore[assignment]
        return pending is not None

    def _is_exported(self, step: int) -> bool:
        """Whether this job's model-only last save is of that step."""
        progress = self._entries.progress
        return bool(self._config.last_save_model_only and progress and step == progress.final_step)

    def _export(self, step: int) -> None:
        self._manager.wait()  # it raises if the weights have diverged
        with self._manager.paused():
            self._dcp_manager(self._export_folder).save(step, last_step=True)

    def _finish_export(self, last: distckpt.CheckpointInfo) -> None:
        """A job that was killed between its last checkpoint and its export has no step left that would write it.

        An export that is older than the checkpoint is from before a rollback, and has other weights.
        """
        mark = folders.HF_MARK if self._config.last_save_in_hf else folders.DCP_MARK
        if not folders.is_finished_since(folders.step_path(self._export_folder, last.step), mark, last.created):
            self._export(last.step)

    def _dcp_manager(self, folder: str) -> Any:
        """torchtitan's own, made for one use since it keeps copies of some weights. It deletes nothing."""
        values = {field.name: getattr(self._config, field.name) for field in fields(DcpManager.Config)}
        values |= {"folder": folder, "keep_latest_k": 0, "async_mode": "disabled"}
        objects = self._objects | {"states": dict(self._objects["states"])}  # it adds to them
        return DcpManager(DcpManager.Config(**values), sd_adapter=self._sd_adapter, **objects)

    def on_close(self) -> None:
        # torchtitan also closes while it handles an error, when the other ranks may never get here.
        self._manager.__exit__(*sys.exc_info())
