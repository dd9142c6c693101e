"""One `fit` with a manager behind it.

It saves at two kinds of point: between two batches, after the optimizer's step and any validation, and between two
epochs. At Lightning's hooks, some of a step's work is always still to come, and a resume would skip or repeat it.
So this wraps the stages of the loop instead, and puts the loop back where it was.
"""

import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import callbacks
from lightning.pytorch.strategies import DeepSpeedStrategy

from distckpt import CheckpointManager, Preempted
from distckpt.extend import LoaderPosition
from distckpt.integrations import lightning_internals
from distckpt.integrations.lightning import requeue
from distckpt.integrations.lightning.data import DATA, TrainingData
from distckpt.integrations.lightning.entries import CheckpointDump, Collected, training_entries
from distckpt.integrations.lightning.generators import set_random_state
from distckpt.integrations.lightning.loading import FitLoader
from distckpt.integrations.lightning.plugin import Location
from distckpt.integrations.lightning.saving import FitSaver
from distckpt.integrations.lightning.values import NOTES, VALUES

log = logging.getLogger("distckpt")
Stage = Callable[[], None]  # Lightning's own method
# Their `on_train_epoch_start` sets up what no checkpoint holds, and may be called twice.
_NEED_EPOCH_START = (
    callbacks.GradientAccumulationScheduler,
    callbacks.ProgressBar,
    callbacks.StochasticWeightAveraging,
)
_AVERAGING = (callbacks.StochasticWeightAveraging, callbacks.WeightAveraging)


class FitRun:
    """Owns the manager. It belongs to the training thread, and the methods that wrap a stage are collective."""

    def __init__(
        self,
        trainer: pl.Trainer,
        make_manager: Callable[[dict[str, Any]], CheckpointManager],
        directory: Location,
        skip: Collection[str],
        options: Mapping[str, Any],
        earlier_fits: int,
    ) -> None:
        """`earlier_fits` is the number of times that `fit` has ended on this Trainer."""
        self._trainer = trainer
        self._earlier_fits = earlier_fits
        self._entries: dict[str, Any] = {}
        self._manager = make_manager(self._entries)
        self._loader = FitLoader(trainer, self._manager, directory, skip, self._complete_state, earlier_fits)
        self._saver = FitSaver(trainer, self._manager, options)
        self._data = TrainingData(trainer)
        self._data_entry: Collected = Collected(
            lambda: self._data_entry.loaded if self._resumed else self._data.state_dict()
        )
        self._stack = ExitStack()
        self._has_own_deadline = options.get("deadline") is not None
        self._requeues_for: list[str] = []  # reasons of `Preempted`

        self._resumed: dict[str, Any] = {}  # the checkpoint's notes, until the loop is back where they were taken
        self._gradients: list[tuple[torch.Tensor, torch.Tensor]] = []  # that were loaded, with their parameters
        self._is_mid_epoch = False
        self._last_step = 0  # at the end of the last batch
        self._is_accumulating = False
        self._has_validated = False  # in this `fit`
        self._has_new_validation = False  # since the last point

    def attach(self, callback: pl.Callback) -> ExitStack:
        """Leaving the stack gives the Trainer back as it was, and ends the manager."""
        self._stack.enter_context(self._manager)
        stages = lightning_internals.stages_wrapped(
            self._trainer,
            callback,
            restore_module=self._loader.restore_module,
            restore_training=self._restore_training,
            handle_signals=self._handle_signals,
            check_sanity=lambda own: None if self._resumed else own(),
            train=self._train,
            set_up_data=self._data.set_up_data,
            load_loaders=self._data.load_loaders,
            begin_epoch=self._begin_epoch,
            begin_batches=self._data.begin_batches,
            fetch=self._data.fetch,
            end_batch=self._end_batch,
            validate=self._validate,
            set_up_validation=self._data.set_up_validation,
            end_epoch=self._end_epoch,
            end_training=self._end_training,
        )
        self._stack.enter_context(stages)
        return self._stack

    # The state

    def _complete_state(self) -> dict[str, Any]:
        dump = CheckpointDump(self._trainer)
        values = Collected(lambda: dump() | {NOTES: self._resumed or self._notes()})
        self._entries |= training_entries(self._trainer) | {VALUES: values, DATA: self._data_entry}
        return self._entries

    def _notes(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "earlier_fits": self._earlier_fits,
            "is_mid_epoch": self._is_mid_epoch,
            "should_stop": trainer.should_stop,
            "metrics": dict(trainer.callback_metrics),
            "sums": lightning_internals.epoch_sums(trainer),
            "loaders": lightning_internals.loader_history(trainer),
            "had_validation_loaders": bool(lightning_internals.validation_loaders(trainer)),
        }

    def _callbacks(self, kinds: type | tuple[type, ...]) -> list[Any]:
        return [each for each in self._trainer.callbacks if isinstance(each, kinds)]  # type: ignore[attr-defined]

    # Starting

    def _restore_training(self, own: Stage) -> None:
        self._loader.restore_training(own)
        self._resumed, self._loader.checkpoint = self._loader.checkpoint.get(NOTES, {}), {}
        parameters = self._trainer.lightning_module.parameters() if self._resumed else ()
        self._gradients = [(each, each.grad) for each in parameters if each.grad is not None]

    def _handle_signals(self, own: Stage) -> None:
        """The manager's handlers take the place of Lightning's, which stop or save in the middle of a step."""
        if number := requeue.requeue_signal(self._trainer):
            self._stack.enter_context(requeue.heard_as_sigusr1(number))
            # The manager stops ahead of SLURM's end time, which may be before the signal comes.
            self._requeues_for = ["SIGUSR1"] if self._has_own_deadline else ["SIGUSR1", "deadline"]

    def _train(self, own: Stage) -> None:
        trainer = self._trainer
        lightning_internals.forget_train_loaders(trainer)  # a tuner may have left an iterator that nobody follows
        if self._resumed:
            self._continue_loop(self._resumed)
        self._last_step = trainer.global_step
        self._saver.begin()
        if self._requeues_for:
            self._manager.should_save(trainer.global_step)  # it listens for signals from its first decision on
        own()
        if self._resumed:
            self._repeat_end()

    def _continue_loop(self, notes: Mapping[str, Any]) -> None:
        trainer = self._trainer
        # Other reasons to stop, such as a time limit, are not a verdict on the run.
        has_verdict = any(each.stopping_reason.value for each in self._callbacks(callbacks.EarlyStopping))
        if trainer.strategy.reduce_boolean_decision(notes["should_stop"] and has_verdict, all=False):
            trainer.should_stop = True
        trainer.callback_metrics.update(move_data_to_device(notes["metrics"], trainer.strategy.root_device))
        self._stack.enter_context(lightning_internals.sums_continued(trainer, dict(notes["sums"])))
        for parameter, gradient in self._gradients:  # Lightning has cleared them since the load
            parameter.grad = gradient
        self._gradients = []

        self._data.continue_from(self._data_entry.loaded, is_mid_epoch=notes["is_mid_epoch"])
        trainer.fit_loop.setup_data()

    def _begin_epoch(self, own: Stage) -> None:
        trainer, notes, self._resumed = self._trainer, self._resumed, {}
        if not notes:
            return own()
        history = notes["loaders"]
        lightning_internals.restore_loader_history(
            trainer, history, makes_validation_loaders=notes["had_validation_loaders"]
        )
        was_used = history["has_validated"] or bool(trainer.num_sanity_val_steps and trainer.enable_validation)
        for loader in lightning_internals.validation_loaders(trainer):
            LoaderPosition.prepare_workers(loader, was_used=was_used)
        if notes["is_mid_epoch"]:
            for callback in self._callbacks(_NEED_EPOCH_START):
                callback.on_train_epoch_start(trainer, trainer.lightning_module)
            lightning_internals.continue_epoch(trainer)
        set_random_state(trainer, self._loader.random_state)  # Lightning's start and the hooks have drawn from it
        if not notes["is_mid_epoch"]:
            own()

    def _repeat_end(self) -> None:
        """The run had finished. Its last checkpoint is from before an average took the place of the weights."""
        trainer = self._trainer
        if trainer.is_global_zero:
            log.warning(
                "The run had finished at step %d, so nothing is trained. To train afresh, use another directory",
                trainer.global_step,
            )
        set_random_state(trainer, self._loader.random_state)
        self._manager.close()
        for callback in self._callbacks(_AVERAGING):
            if not lightning_internals.has_averaged_already(callback):
                callback.on_train_end(trainer, trainer.lightning_module)

    # The loop

    def _validate(self, own: Callable[[], Any]) -> Any:
        self._has_validated = self._has_new_validation = not self._trainer.sanity_checking
        with self._manager.paused():
            return own()

    def _end_batch(self, own: Callable[[Any], None], fetcher: Any) -> None:
        own(fetcher)
        trainer, self._is_mid_epoch = self._trainer, True
        has_stepped, self._last_step = trainer.global_step != self._last_step, trainer.global_step
        if isinstance(trainer.strategy, DeepSpeedStrategy):  # it counts on across the end of an epoch
            self._is_accumulating = self._entries["model"].is_accumulating()
        else:
            self._is_accumulating = not has_stepped
        if self._is_accumulating or lightning_internals.was_last_batch(trainer):
            self._saver.pass_point()
        else:
            self._reach_point(has_evaluated=self._has_new_validation)

    def _end_epoch(self, own: Stage) -> None:
        trainer = self._trainer
        if trainer.fit_loop.epoch_loop.done and not lightning_internals.was_last_batch(trainer):
            # The end of `fit` has cut the epoch short. It goes on if the run is extended.
            self._saver.save_end(is_accumulating=self._is_accumulating)
            own()
            return self._saver.record_late_metrics()
        own()
        self._data.end_epoch()
        self._is_mid_epoch = False
        if self._is_accumulating:
            return self._saver.pass_point()
        if self._has_validated or not trainer.enable_validation:
            self._saver.check_ranking_metric()
        self._reach_point(has_evaluated=True)

    def _reach_point(self, *, has_evaluated: bool) -> None:
        self._has_new_validation = False
        if not isinstance(self._trainer.strategy, DeepSpeedStrategy):
            self._entries |= training_entries(self._trainer)  # a callback may replace an optimizer or a scheduler
        try:
            self._saver.reach_point(has_evaluated=has_evaluated)
        except Preempted as stop:
            if stop.reason in self._requeues_for:
                requeue.requeue(self._trainer)
            raise

    def _end_training(self, own: Stage) -> None:
        """Before `on_train_end`, where an average may replace the weights, and the checkpoints may be opened."""
        self._saver.save_end(is_accumulating=self._is_accumulating)
        self._manager.close()
        self._saver.log_stats()
        own()
