"""One `train()` of a Trainer: what it saves, where it continues, and which checkpoint is its best."""

import logging
import numbers
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import TrainerControl
from transformers.trainer_utils import has_length

from distckpt.errors import CheckpointNotFoundError, CorruptCheckpointError, InvalidArgumentError
from distckpt.integrations.loader_position import LoaderPosition
from distckpt.integrations.transformers.arguments import manager_options, ranking_metric
from distckpt.integrations.transformers.loading import Loader, Start, own_step
from distckpt.integrations.transformers.progress import ENTRY, Progress, TrainerEntry, has_finished, restore_state
from distckpt.manager import CheckpointManager
from distckpt.publish import keep_tokenizer
from distckpt.run.folder import TOKENIZER, step_folder
from distckpt.state.generators import Generator, global_generators
from distckpt.state.pretrained import has_adapters
from distckpt.state.wrappers import Trainable, unwrap
from distckpt.weights import load_weights

log = logging.getLogger("distckpt")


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
        self._progress = Progress(directory=directory)
        self._options = manager_options(trainer.args, options)
        self._position: LoaderPosition | None = None
        self._generators: list[tuple[Generator, Any]] = []  # as loaded, until the loop is where they were saved
        self._last_step = 0
        self._steps_per_epoch = 1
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
        more_entries: Mapping[str, object],
    ) -> None:
        """Once the model and the optimizer are prepared: load whatever `resume_from_checkpoint` leads to."""
        trainer, progress = self._trainer, self._progress
        self._position = LoaderPosition.of(loader) if follows_loader else None
        own = self._trainer_entries()
        if taken := [name for name in more_entries if name in own or name == ENTRY]:
            raise InvalidArgumentError(
                f"checkpoint_entries() has {taken}, which are names of the Trainer's own entries"
            )
        self._entries |= own | dict(more_entries)
        progress.entries = list(self._entries)
        progress.layout = {
            "world_size": trainer.args.world_size,
            "batch_size": trainer.state.train_batch_size,
            "accumulation_steps": trainer.args.gradient_accumulation_steps,
            "steps_per_epoch": steps_per_epoch if has_length(loader) else 0,
            "samples": trainer.num_examples(loader) if has_length(loader) else 0,
        }
        self._steps_per_epoch = steps_per_epoch
        if trainer.is_world_process_zero():
            self._entries[ENTRY] = TrainerEntry(trainer, progress)
        start = Loader(self.manager, self._entries, self._directory, progress.layout).load(asked)
        self._keep_tokenizer()
        if start:
            self._continue_from(start)

    def _trainer_entries(self) -> dict[str, object]:
        trainer = self._trainer
        model = trainer.model_wrapped
        entries: dict[str, object] = {"model": Trainable(model) if has_adapters(unwrap(model)) else model}
        if not trainer.args.save_only_model:
            entries |= {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
            entries["scaler"] = trainer.accelerator.scaler
        entries["dataloader"] = self._position
        return {name: obj for name, obj in entries.items() if obj is not None}

    def _continue_from(self, start: Start) -> None:
        trainer, progress, saved = self._trainer, self._progress, start.saved.progress
        device = trainer.args.device
        generators = global_generators(None if device.type == "cpu" else device).values()
        self._generators = [(generator, generator.get()) for generator in generators]
        restore_state(trainer, start.saved.state)
        self.is_resuming, self._last_step = True, trainer.state.global_step
        self.had_evaluated = any(key.startswith("eval_") for logs in trainer.state.log_history for key in logs)
        if has_finished(trainer) and trainer.is_world_process_zero():
            log.warning(
                "The run had finished at step %d, so nothing is trained. To train afresh, pass "
                "resume_from_checkpoint=False or another output_dir",
                trainer.state.global_step,
            )
        progress.origin = start.origin
        progress.best_saved_metric = saved.best_saved_metric if saved else trainer.state.best_metric
        self._find_best_checkpoint(saved.directory if saved and self.manager.restored else None)

        if saved and saved.layout == progress.layout:
            progress.epoch, progress.steps_in_epoch = saved.epoch, saved.steps_in_epoch
            progress.ended_epoch = saved.ended_epoch
            if self._position and saved.steps_in_epoch and not self._position.is_in_pass:  # a stream has run out
                progress.steps_in_epoch = self._steps_per_epoch
        else:
            progress.epoch, progress.steps_in_epoch = divmod(trainer.state.global_step, self._steps_per_epoch)
            if saved and trainer.is_world_process_zero():
                log.warning(
                    "The run was saved with %s, and now has %s. As in the stock Trainer, the place in the data follows "
                    "from the step, so samples repeat or are missed unless a step has as many as before",
                    saved.layout,
                    progress.layout,
                )
            if self._position and progress.steps_in_epoch:
                self._position.begin_at(progress.epoch, self.batches_done)
        if trainer.args.ignore_data_skip:
            progress.epoch += progress.steps_in_epoch // self._steps_per_epoch
            progress.steps_in_epoch = 0
            if self._position:
                self._position.end_pass()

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
        is_kept = self.manager.restored is not None and Path(self._directory, TOKENIZER).exists()
        if hasattr(tokenizer, "save_pretrained") and trainer.args.should_save and not is_kept:
            keep_tokenizer(self._directory, tokenizer)

    # The loop

    @property
    def epochs_done(self) -> int:
        return self._progress.epoch

    @property
    def batches_done(self) -> int:
        """In the current epoch, as the Trainer counts them: a short last accumulation counts in full."""
        return int(self._progress.steps_in_epoch * self._trainer.args.gradient_accumulation_steps)

    def begin_epoch(self, epoch: int, loader: Any) -> int | None:
        """Returns how many of its batches to pass over, or None if the epoch is not to run at all."""
        progress, trainer = self._progress, self._trainer
        if not self.is_resuming:
            progress.epoch, progress.steps_in_epoch, progress.ended_epoch = epoch, 0, False
            return 0
        self.is_resuming = False
        self.restore_generators()
        if has_finished(trainer):
            trainer.control = TrainerControl(should_training_stop=True)
            if progress.ended_epoch or not progress.steps_in_epoch:
                return None
            return int(self._steps_per_epoch * trainer.args.gradient_accumulation_steps)
        progress.ended_epoch = False
        if self._position and self._position.is_in_pass and progress.steps_in_epoch >= self._steps_per_epoch:
            next(iter(loader), None)  # the loop will ask for no batch, but the sampler must have been through them
            self.restore_generators()
        return self.batches_done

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
            if trainer.control.should_epoch_stop:  # a callback has made this the epoch's last step
                progress.steps_in_epoch = self._steps_per_epoch
            return True
        progress.ended_epoch = True
        # An epoch that was cut short by the end of training goes on if the run is extended.
        if progress.steps_in_epoch >= self._steps_per_epoch or not trainer.control.should_training_stop:
            progress.epoch, progress.steps_in_epoch = progress.epoch + 1, 0
            if self._position:
                self._position.end_pass()
        return False

    def save(self) -> None:
        """A save that the TrainingArguments ask for. Only those can be the best, as in the stock Trainer."""
        state, progress = self._trainer.state, self._progress
        metrics, name = self._evaluation_metrics(), ranking_metric(self._trainer.args)
        if name and state.best_global_step == state.global_step:
            metrics[name] = progress.best_saved_metric = state.best_metric
            state.best_model_checkpoint = os.path.join(self._directory, step_folder(state.global_step))
        elif name in metrics and self._beats_best_saved(metrics[name]):
            # The Trainer's best evaluation was not saved, and it keeps to an older checkpoint, which must stay.
            metrics = {}
        self.manager.save(state.global_step, metrics=metrics)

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

    def load_best_model(self) -> None:
        best, model = self._trainer.state.best_model_checkpoint, self._trainer.model_wrapped
        step = own_step(best)
        sources = [best]
        if step is not None:  # a rank need not have the step folder on its own disk
            sources = [str(Path(best).parent), *filter(None, [self._options.get("mirror")])]
        failures = []
        for source in sources:
            try:
                load_weights(model, source, step=step)
                return
            except (CheckpointNotFoundError, CorruptCheckpointError) as error:
                failures.append(error)
        for failure in failures:
            if isinstance(failure, CorruptCheckpointError):
                raise CorruptCheckpointError(
                    f"Training is complete and saved, but the best model cannot be loaded: {failure}"
                ) from failure
        # As in the stock Trainer, for a run that went on from a copy of only its last checkpoint.
        self._trainer.state.best_model_checkpoint = None
        if self._trainer.is_world_process_zero():
            log.warning("The best checkpoint is gone, so the model keeps the last step's weights: %s", failures[0])
