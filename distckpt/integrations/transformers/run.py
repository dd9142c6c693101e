"""One `train()` of a Trainer: what it saves, where it continues, and which checkpoint is its best."""

import math
import numbers
import os
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerControl
from transformers.trainer_utils import has_length

from distckpt import (
    CheckpointManager,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    InvalidArgumentError,
    Trainable,
    load_weights,
)
from distckpt.extend import global_generators
from distckpt.integrations.accelerate import entries_of_model
from distckpt.integrations.loader_position import PreparedPosition
from distckpt.integrations.transformers.arguments import manager_options, ranking_metric
from distckpt.integrations.transformers.experiment import Experiment
from distckpt.integrations.transformers.gradients import LooseGradients
from distckpt.integrations.transformers.loading import Loader, Start, own_step, step_folder
from distckpt.integrations.transformers.place import continue_schedule, go_to_saved_place, scheduler_of
from distckpt.integrations.transformers.progress import (
    ENTRY,
    TrainerEntry,
    TrainerProgress,
    has_finished,
    restore_state,
)
from distckpt.integrations.transformers.ranks import from_rank_zero, warn_on_rank_zero
from distckpt.integrations.transformers.subclasses import subclass_of
from distckpt.publish import keep_tokenizer


class TrainingRun:
    """Owns the manager while a Trainer trains. It belongs to the training thread, and its methods are collective.

    The Trainer's loop has two moments at which it may save: after an optimizer step, and after the evaluation and
    callbacks that close an epoch. A checkpoint from the first at an epoch's last step resumes into that epoch with no
    batch left, so that its close is not lost.
    """

    def __init__(self, trainer: Any, directory: str, options: Mapping[str, Any]) -> None:
        self._trainer = trainer
        self._directory = directory
        self._entries: dict[str, object] = {}
        self._progress = TrainerProgress(directory=directory)
        self._options = manager_options(trainer.args, options)
        self._saves_at_end = self._options["every"] != timedelta.max
        self._subclass = subclass_of(trainer)
        self._position: PreparedPosition | None = None
        self._generators: list[tuple[Any, Any]] = []  # as loaded, until the loop is where they were saved
        self._last_step = 0
        self._saved_step = 0  # the last that was saved or resumed
        self._step_offset = 0  # a recount may set `global_step` back, but no step folder must be written over
        self._batches_per_epoch = 0  # 0 for a stream
        self._has_saved = False
        self._logged_stats: dict[str, float] = {}
        self.is_resuming = False  # until the first epoch begins
        self.had_evaluated = False  # before the checkpoint
        self.manager = CheckpointManager(directory, self._entries, **self._options)

    # Starting

    def start(
        self,
        asked: str | bool | None,
        loader: Any,
        follows_loader: bool,
        steps_per_epoch: int,
        running_loss: object,
        has_adapters: bool,
    ) -> None:
        """Once the model and the optimizer are prepared: load whatever `resume_from_checkpoint` leads to."""
        trainer, progress = self._trainer, self._progress
        self._position = PreparedPosition.of(loader) if follows_loader else None
        if self._position:
            self._position.is_placed_by_loop = True
        layout_entries = {"running_loss": running_loss, **self._subclass.layout_entries()}
        # DeepSpeed's optimizer holds flat copies of the model's parameters, and clears their gradients itself.
        if not trainer.is_deepspeed_enabled and (gradients := LooseGradients(trainer)).parameters:
            layout_entries["loose_gradients"] = gradients
        own, users = self._trainer_entries(has_adapters) | layout_entries, trainer.checkpoint_entries()
        if taken := [name for name in users if name in own or name == ENTRY]:
            raise InvalidArgumentError(
                f"checkpoint_entries() has {taken}, which are names of the Trainer's own entries"
            )
        listed = set(map(id, users.values()))
        self._entries |= own | {name: obj for name, obj in self._subclass.entries().items() if id(obj) not in listed}
        self._entries |= users
        self._describe(loader, steps_per_epoch)
        if trainer.is_world_process_zero():
            self._entries[ENTRY] = TrainerEntry(trainer, progress)
        directory = Path(self._directory).resolve()
        start = Loader(self.manager, self._entries, ["model", *users], layout_entries, directory, progress).load(asked)
        self._keep_tokenizer()
        if start:
            self._continue_from(start)

    def _trainer_entries(self, has_adapters: bool) -> dict[str, object]:
        trainer = self._trainer
        entries = {
            "model": None,
            "optimizer": trainer.optimizer,
            "scheduler": scheduler_of(trainer),
            "scaler": trainer.accelerator.scaler,
            "dataloader": self._position,
        }
        entries |= entries_of_model(trainer.model_wrapped)
        if has_adapters:
            entries["model"] = Trainable(entries["model"])
        if trainer.args.save_only_model:
            del entries["optimizer"], entries["scaler"]
            if isinstance(entries["scheduler"], LambdaLR):  # which follows from the step
                del entries["scheduler"]
        return {name: obj for name, obj in entries.items() if obj is not None}

    def _describe(self, loader: Any, steps_per_epoch: int) -> None:
        trainer, progress = self._trainer, self._progress
        self._batches_per_epoch = len(loader) if has_length(loader) else 0
        progress.entries = list(self._entries)
        progress.layout = {
            "world_size": trainer.args.world_size,
            "batch_size": trainer.state.train_batch_size,
            "accumulation_steps": trainer.args.gradient_accumulation_steps,
            "steps_per_epoch": steps_per_epoch if has_length(loader) else 0,
            "samples": trainer.num_examples(loader) if has_length(loader) else 0,
        }
        progress.samples_per_step = trainer.get_total_train_batch_size(trainer.args)
        settings, seeds = self._subclass.settings(), self._position.data_seeds() if self._position else ""
        progress.experiment = from_rank_zero(lambda: vars(Experiment.of(trainer, loader, settings, seeds)))

    def _continue_from(self, start: Start) -> None:
        trainer, progress, saved = self._trainer, self._progress, start.saved.progress
        device = trainer.args.device
        generators = global_generators(None if device.type == "cpu" else device).values()
        self._generators = [(generator, generator.get()) for generator in generators]
        restore_state(trainer, start.saved.state)
        if start.stock_folder:
            self._subclass.load_stock(start.stock_folder)
        self.had_evaluated = any(key.startswith("eval_") for logs in trainer.state.log_history for key in logs)
        progress.origin = start.origin
        progress.best_saved_metric = saved.best_saved_metric if saved else trainer.state.best_metric
        self._find_best_checkpoint(saved.directory if saved and start.is_own else None)
        go_to_saved_place(trainer, start, progress, self._position, self._batches_per_epoch)
        if "optimizer" in start.skipped or "optimizer" not in self._entries:
            continue_schedule(trainer, is_loaded="scheduler" in self._entries and "scheduler" not in start.skipped)

        self.is_resuming = True
        self._last_step = self._saved_step = trainer.state.global_step
        if start.is_own and self.manager.restored:
            self._step_offset = max(0, self.manager.restored.step - trainer.state.global_step)
        if has_finished(trainer):
            warn_on_rank_zero(
                f"The run had finished at step {trainer.state.global_step}, so nothing is trained. To train afresh, "
                "pass resume_from_checkpoint=False or another output_dir"
            )

    def _find_best_checkpoint(self, old_directory: str | None) -> None:
        """The run folder may have been moved, or be named otherwise on this host."""
        state = self._trainer.state
        if state.best_model_checkpoint:
            best = Path(state.best_model_checkpoint)
            here = Path(self._directory, best.name)
            was_in_run = old_directory is not None and best.parent == Path(old_directory)
            if was_in_run or (here.is_dir() and not best.is_dir()):
                state.best_model_checkpoint = str(here)

    def _keep_tokenizer(self) -> None:
        trainer = self._trainer
        tokenizer = trainer.processing_class
        if tokenizer is None:
            tokenizer = getattr(trainer.data_collator, "tokenizer", None)
        if hasattr(tokenizer, "save_pretrained") and trainer.args.should_save:
            keep_tokenizer(self._directory, tokenizer)

    # The loop

    @property
    def epochs_done(self) -> int:
        return self._progress.epoch

    def epochs_left(self, num_train_epochs: int) -> int:
        """With the current one. They are as many as the steps that are left need."""
        progress, state = self._progress, self._trainer.state
        if not (progress.counts_steps_apart and self._batches_per_epoch):
            return num_train_epochs - progress.epoch
        steps: int = state.max_steps - state.global_step + progress.steps_in_epoch
        return math.ceil(steps / progress.layout["steps_per_epoch"])

    @property
    def steps_ahead(self) -> int:
        """By how many steps the place in a stream is ahead of `global_step`."""
        if self._batches_per_epoch or self._progress.is_epoch_over:
            return 0
        return max(0, self._progress.steps_in_epoch - int(self._trainer.state.global_step))

    @property
    def batches_done(self) -> int:
        """In the current epoch, as the Trainer counts them: a short last accumulation counts in full."""
        return int(self._progress.steps_in_epoch * self._trainer.args.gradient_accumulation_steps)

    def begin_epoch(self, epoch: int, loader: Any, steps_per_epoch: int) -> int | None:
        """Returns how many of its batches to pass over, or None if the epoch is not to run at all."""
        progress, trainer = self._progress, self._trainer
        all_batches = int(steps_per_epoch * trainer.args.gradient_accumulation_steps)
        if not self.is_resuming:
            progress.epoch, progress.steps_in_epoch = epoch, 0
            progress.was_epoch_cut = progress.ended_epoch = False
            return 0
        self.is_resuming = False
        self.restore_generators()
        if has_finished(trainer):
            trainer.control = TrainerControl(should_training_stop=True)
            return None if progress.ended_epoch or not progress.steps_in_epoch else all_batches
        progress.ended_epoch = False
        if not progress.is_epoch_over:
            return self.batches_done
        if self._position and self._position.is_in_pass:
            next(iter(loader), None)  # the loop will ask for no batch, but the sampler must have been through them
            self.restore_generators()
        return all_batches

    def restore_generators(self) -> None:
        """Again, since callbacks, an evaluation and the skipping of batches may have drawn from them."""
        for generator, state in self._generators:
            generator.set(state)

    @property
    def replays_loader(self) -> bool:
        """Otherwise the Trainer skips the used batches itself."""
        return self._position is not None

    def reach_save_point(self) -> bool:
        """Note that the loop has completed a step, and return True, or that it has closed an epoch."""
        progress, trainer = self._progress, self._trainer
        stepped, self._last_step = trainer.state.global_step != self._last_step, trainer.state.global_step
        if stepped:
            progress.steps_in_epoch += 1
            progress.was_epoch_cut = trainer.control.should_epoch_stop
            return True
        progress.ended_epoch = True
        # An epoch that was cut short by the end of training goes on if the run is extended.
        if progress.is_epoch_over or not trainer.control.should_training_stop:
            progress.epoch, progress.steps_in_epoch, progress.was_epoch_cut = progress.epoch + 1, 0, False
            if self._position:
                self._position.end_pass()
        return False

    @property
    def _step(self) -> int:
        """The manager's."""
        return int(self._trainer.state.global_step) + self._step_offset

    def maybe_save(self) -> None:
        if self.manager.maybe_save(self._step):
            self._saved_step = self._trainer.state.global_step

    def save(self) -> None:
        """A save that the TrainingArguments ask for. Only those can be the best, as in the stock Trainer."""
        state, progress = self._trainer.state, self._progress
        metrics, name = self._evaluation_metrics(), ranking_metric(self._trainer.args)
        if name and state.best_global_step == state.global_step:
            metrics[name] = progress.best_saved_metric = state.best_metric
            state.best_model_checkpoint = os.path.join(self._directory, step_folder(self._step))
        elif name in metrics and self._beats_best_saved(metrics[name]):
            # The Trainer's best evaluation was not saved, and it keeps to an older checkpoint, which must stay.
            metrics = {}
        if not self._has_saved:
            self._subclass.before_first_save()
        self.manager.save(self._step, metrics=metrics)
        self._has_saved, self._saved_step = True, state.global_step

    def _evaluation_metrics(self) -> dict[str, float]:
        state = self._trainer.state
        metrics: dict[str, float] = {}
        for logs in reversed(state.log_history):
            if logs.get("step") != state.global_step:
                break
            found = {key: value for key, value in logs.items() if key.startswith("eval_")}
            metrics = {key: float(value) for key, value in found.items() if isinstance(value, numbers.Real)} | metrics
        return metrics

    def _beats_best_saved(self, value: float) -> bool:
        best = self._progress.best_saved_metric
        return best is not None and (value > best if self._trainer.args.greater_is_better else value < best)

    def new_stats(self) -> dict[str, float]:
        """The manager's figures, if they have changed since they were last logged. Not collective."""
        stats, before = self.manager.stats(), self._logged_stats
        self._logged_stats = stats
        return {} if stats == before else {f"distckpt/{name}": value for name, value in stats.items()}

    # Ending

    def save_last_step(self) -> None:
        """Not left to `close`: by then the loader has been left, and the best model may have replaced the weights."""
        if self._saves_at_end and self._saved_step != self._trainer.state.global_step:
            self.manager.save(self._step)
            self._saved_step = self._trainer.state.global_step

    def load_best_model(self) -> None:
        best, model = self._trainer.state.best_model_checkpoint, entries_of_model(self._trainer.model_wrapped)["model"]
        step = own_step(best)
        sources = [best]
        if step is not None:  # a rank need not have the step folder on its own disk
            sources = [str(Path(best).parent), *filter(None, [self._options.get("mirror")])]
        failures = []
        for source in sources:
            try:
                load_weights(model, source, step=step)
                return self._subclass.best_model_was_loaded()
            except (CheckpointNotFoundError, CorruptCheckpointError) as error:
                failures.append(error)
        for failure in failures:
            if isinstance(failure, CorruptCheckpointError):
                raise CorruptCheckpointError(
                    f"Training is complete and saved, but the best model cannot be loaded: {failure}"
                ) from failure
        # As in the stock Trainer, for a run that went on from a copy of only its last checkpoint.
        self._trainer.state.best_model_checkpoint = None
        warn_on_rank_zero(f"The best checkpoint is gone, so the model keeps the last step's weights: {failures[0]}")
