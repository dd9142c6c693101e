"""When a `fit` saves, and with which metrics."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import lightning.pytorch as pl
import torch

from distckpt import CheckpointManager, InvalidArgumentError, Keep
from distckpt.integrations.lightning.stats import StatsLog


def ranking_of(options: Mapping[str, Any]) -> Keep | None:
    keep = options.get("keep")
    return keep if isinstance(keep, Keep) and keep.metric else None


class FitSaver:
    """Calls the manager at the points from which a `fit` can continue. Its methods are collective.

    A checkpoint gets only the metrics that were logged since the point before, so no old score is taken for its own.
    """

    def __init__(self, trainer: pl.Trainer, manager: CheckpointManager, options: Mapping[str, Any]) -> None:
        self._trainer = trainer
        self._manager = manager
        self._ranking_metric = ranking.metric if (ranking := ranking_of(options)) else None
        self._saves_at_end = options.get("every") != timedelta.max
        self._seen: dict[str, Any] = {}  # the metrics at the last point
        self._metrics: dict[str, Any] = {}  # those that were new there
        self._is_saved = True  # the last point
        self._saved_step: int | None = None
        self._stats = StatsLog()

    def begin(self) -> None:
        self._seen = dict(self._trainer.callback_metrics)

    def reach_point(self, *, has_evaluated: bool) -> None:
        """`has_evaluated` is true after a validation or an epoch. A new score from there is always saved."""
        trainer, step, new = self._trainer, self._trainer.global_step, self._new_metrics()
        is_scored = self._ranking_metric in new
        self._metrics = new if has_evaluated or is_scored else {}  # reading them waits for the device
        self._is_saved = False
        is_wanted = has_evaluated and self._ranking_metric and self._on_any_rank(is_scored)
        if is_wanted and not self._manager.should_save(step):
            self._save()
        if self._manager.maybe_save(step, metrics=self._metrics):
            self._is_saved, self._saved_step = True, step
        if self._is_saved or step % max(trainer.log_every_n_steps, 1) == 0:  # type: ignore[attr-defined]
            self.log_stats()

    def pass_point(self) -> None:
        """The state has moved on, to where only the end of `fit` is a reason to save."""
        self._is_saved, self._metrics = False, {}

    def save_end(self, *, is_accumulating: bool = False) -> None:
        if not self._saves_at_end or self._is_saved:
            return
        self._saves_at_end = False
        self._metrics |= self._new_metrics()
        if not is_accumulating:
            return self._save()
        # An engine's summed gradients cannot be saved. `close` keeps to a copy from before them, if there is one.
        step = self._trainer.global_step
        if step == self._saved_step and self._metrics:
            self._manager.record(step, self._metrics)
        self._manager.maybe_save(step, metrics=self._metrics)
        self._manager.close()

    def record_late_metrics(self) -> None:
        """Those of an epoch that the end of `fit` has cut short, and that was saved before its last hooks."""
        if self._is_saved and (metrics := self._new_metrics()):
            self._manager.record(self._trainer.global_step, metrics)

    def check_ranking_metric(self) -> None:
        """Call it when a validation and an epoch have ended."""
        name, logged = self._ranking_metric, self._trainer.callback_metrics
        if name and not self._on_any_rank(name in logged):
            self._manager.save(self._trainer.global_step, blocking=True)
            raise InvalidArgumentError(
                f"the best checkpoint is kept by {name!r}, but the module logs only {list(logged)}: "
                f"call self.log({name!r}, ...), or give Keep another metric"
            )

    def log_stats(self) -> None:
        self._stats.log(self._trainer, self._manager.stats())

    def _save(self) -> None:
        self._manager.save(self._trainer.global_step, metrics=self._metrics)
        self._is_saved, self._saved_step = True, self._trainer.global_step

    def _new_metrics(self) -> dict[str, Any]:
        before, self._seen = self._seen, dict(self._trainer.callback_metrics)
        new = {name: value for name, value in self._seen.items() if value is not before.get(name)}
        return {name: value for name, value in new.items() if isinstance(value, torch.Tensor) and value.numel() == 1}

    def _on_any_rank(self, condition: bool) -> bool:
        return self._trainer.strategy.reduce_boolean_decision(condition, all=False)
