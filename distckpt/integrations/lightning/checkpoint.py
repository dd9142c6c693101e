"""The callback that puts a CheckpointManager behind a Trainer."""

import inspect
import math
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch

from distckpt import CheckpointInfo, CheckpointManager, InvalidArgumentError, list_checkpoints
from distckpt.integrations import lightning_internals
from distckpt.integrations.lightning.fitting import FitRun
from distckpt.integrations.lightning.loading import restore_for_evaluation
from distckpt.integrations.lightning.plugin import Location
from distckpt.integrations.lightning.saving import ranking_of
from distckpt.integrations.lightning.values import VALUES


class DistckptCheckpoint(pl.callbacks.Checkpoint):
    """Saves a `fit` in the background, and has `fit` resume by itself, under any strategy and on any number of ranks.

    Args:
        directory: The run's folder or URL. It need not be shared between nodes.
        skip: Entries that a resume leaves as they are, such as "optimizer", "scheduler" or "data".
        manager_options: Those of `CheckpointManager`. Steps are the Trainer's `global_step`.
    """

    def __init__(self, directory: Location, *, skip: Iterable[str] = (), **manager_options: Any) -> None:
        inspect.signature(CheckpointManager).bind(directory, {}, **manager_options)  # raises for an unknown option
        self.directory = directory
        self._skip = [skip] if isinstance(skip, str) else list(skip)
        if VALUES in self._skip:
            raise InvalidArgumentError(f"{VALUES!r} cannot be skipped: to start afresh, use another directory")
        self._options = manager_options
        self._attached = ExitStack()
        self._ended_fits = 0  # of its Trainer

    @property
    def best_model_path(self) -> str:
        """What `ckpt_path="best"` loads: the best checkpoint by `Keep`'s metric, or without one, the newest."""
        best = self._best()
        return best.path if best else ""

    @best_model_path.setter
    def best_model_path(self, _: str) -> None:
        """A launcher that spawns the ranks hands their answer back. The directory gives the same."""

    @property
    def best_model_score(self) -> torch.Tensor | None:
        ranking, best = ranking_of(self._options), self._best()
        return torch.tensor(best.metrics[ranking.metric]) if best and ranking and ranking.metric else None

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if not isinstance(trainer, pl.Trainer):
            raise InvalidArgumentError("DistckptCheckpoint needs the Trainer of lightning.pytorch: import that package")
        callbacks: list[pl.Callback] = trainer.callbacks  # type: ignore[attr-defined]
        if sum(isinstance(each, DistckptCheckpoint) for each in callbacks) > 1:
            raise InvalidArgumentError("a Trainer can resume from one run only: give it one DistckptCheckpoint")
        if not ranking_of(self._options):  # "best" is asked of the first checkpoint callback, so let another answer
            trainer.callbacks = sorted(callbacks, key=lambda each: each is self)  # type: ignore[attr-defined]

        if stage != "fit":
            restore = partial(restore_for_evaluation, trainer)
            self._attached.enter_context(lightning_internals.stages_wrapped(trainer, self, restore_module=restore))
        elif not trainer.fast_dev_run:  # type: ignore[attr-defined]
            if not trainer.global_step:  # a new Trainer, or one whose tuner has undone its trial
                self._ended_fits = 0
            run = FitRun(trainer, self._make_manager, self.directory, self._skip, self._options, self._ended_fits)
            self._attached.enter_context(run.attach(self))

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._attached.close()
        if stage == "fit":
            self._ended_fits += 1

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._attached.__exit__(type(exception), exception, exception.__traceback__)

    def _make_manager(self, state: dict[str, Any]) -> CheckpointManager:
        """`LightningCLI` learns from this call which options a config file may give, and their types."""
        return CheckpointManager(self.directory, state, **self._options)

    def _best(self) -> CheckpointInfo | None:
        sound = [each for each in list_checkpoints(self.directory) if not (each.diverged or each.rolled_back)]
        ranking = ranking_of(self._options)
        if not (ranking and ranking.metric):
            return sound[-1] if sound else None
        metric = ranking.metric
        scored = [each for each in sound if not math.isnan(each.metrics.get(metric, math.nan))]
        return (max if ranking.mode == "max" else min)(scored, key=lambda each: each.metrics[metric], default=None)
