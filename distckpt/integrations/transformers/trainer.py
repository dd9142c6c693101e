"""The mixin, and with it every private name of the Trainer that distckpt relies on. A test fails when one changes."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch.utils.data import DataLoader

from distckpt import CheckpointError, CheckpointManager, InvalidArgumentError
from distckpt.integrations.accelerate import check_supported
from distckpt.integrations.loader_position import PreparedPosition
from distckpt.integrations.transformers.arguments import check_arguments, check_options
from distckpt.integrations.transformers.loading import ADDITIONS_MARK, peek_saved
from distckpt.integrations.transformers.run import TrainingRun
from distckpt.integrations.transformers.subclasses import subclass_of

if TYPE_CHECKING:
    _Base: Any = transformers.Trainer
else:
    _Base = object

# The private methods that the mixin overrides or calls, with the parameters that it needs them to begin with.
METHODS = {
    "_inner_training_loop": "batch_size args resume_from_checkpoint trial",
    "_init_training_state": "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial",
    "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    "_run_epoch": "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial ignore_keys_for_eval "
    "start_time resume_from_checkpoint epochs_trained steps_trained_in_current_epoch",
    "_maybe_log_save_evaluate": "",
    "_evaluate": "trial ignore_keys_for_eval",
    "_save_checkpoint": "model trial",
    "_load_rng_state": "checkpoint",
    "_load_callback_state": "",
    "_load_best_model": "",
    "_finalize_training": "",
    "_get_output_dir": "trial",
    "set_initial_training_values": "args dataloader",
    "get_resumed_dataloader": "dataloader num_batches",
}
# The private attributes that `_inner_training_loop` sets.
ATTRIBUTES = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged")
# Nothing calls these any more. A subclass that overrides one keeps state in files of its own.
BYPASSED = ["_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state"]
BYPASSED += ["_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_scaler"]
ADAPTER_FLAG = "_hf_peft_config_loaded"  # of a model
_NOT_PUSHED = ("/step-*/", "/.distckpt*", "/distckpt-*")


def check_version(trainer_class: Any = transformers.Trainer) -> None:
    changed = []
    for name, expected in METHODS.items():
        method, names = getattr(trainer_class, name, None), expected.split()
        if method is None or list(inspect.signature(method).parameters)[1 : len(names) + 1] != names:
            changed.append(name)
    if "_inner_training_loop" not in changed:
        code = inspect.unwrap(trainer_class._inner_training_loop).__code__
        changed += [name for name in ATTRIBUTES if name not in code.co_names]
    if changed:
        raise ImportError(
            f"distckpt does not work with the Trainer of transformers {transformers.__version__}, which lacks or has "
            f"changed {', '.join(changed)}. Install transformers 5.27, with which it was tested, or a newer distckpt"
        )


class DistckptMixin(_Base):  # type: ignore[misc]
    """Has a Trainer save and resume with distckpt: `class Mine(DistckptMixin, SFTTrainer)`.

    `output_dir` is the run folder. `checkpoint_options` are keyword arguments for the CheckpointManager, such as
    `mirror`, `copies`, `overlap` and `snapshot_every`. All other arguments are the Trainer's.
    """

    _distckpt_run: TrainingRun | None = None  # during `train`

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(DistckptMixin)]:
            raise TypeError(f"DistckptMixin must come before the Trainer among the bases of {cls.__name__}")

    def __init__(self, *args: Any, checkpoint_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        check_version()
        self.checkpoint_options = dict(checkpoint_options or {})
        check_options(self.checkpoint_options)
        super().__init__(*args, **kwargs)

    @property
    def checkpoint_manager(self) -> CheckpointManager | None:
        """The manager of the `train` in progress, as for `paused` or `stats` in a callback."""
        return self._distckpt_run.manager if self._distckpt_run else None

    def checkpoint_entries(self) -> dict[str, object]:
        """Override this to save more: a teacher, an average of the weights, a dict of counters."""
        return {}

    # The Trainer's public methods

    def create_accelerator_and_postprocess(self) -> None:
        check_arguments(self.args)
        super().create_accelerator_and_postprocess()
        check_supported(self.accelerator)  # `accelerate launch` can choose an engine too

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """Continue from the newest checkpoint in `output_dir`, which must be of the same experiment, if there is one.

        True continues whatever is there, False starts afresh, and a path starts there.
        """
        asked = resume_from_checkpoint
        if asked is None and self.hp_search_backend is not None:
            asked = False  # a trial's folder may hold an earlier search's trial
        self._distckpt_asked = str(asked) if isinstance(asked, Path) else asked
        self._refuse_bypassed_overrides()
        return super().train(None, *args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._paused():
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._paused():
            return super().predict(*args, **kwargs)

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        loader = super().get_eval_dataloader(*args, **kwargs)
        if run := self._distckpt_run:
            PreparedPosition.prepare_workers(loader, was_used=run.had_evaluated)
        return loader

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """The manager's stats go to the loggers beside the loss, but not into the history that is saved."""
        run = self._distckpt_run
        stats = run.new_stats() if run and ("loss" in logs or "train_loss" in logs) else {}
        logs.update(stats)
        before = len(self.state.log_history)
        super().log(logs, *args, **kwargs)
        for record in (logs, *self.state.log_history[before:]):
            for name in stats:
                record.pop(name, None)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        """It uploads `output_dir`, and leaves out only `checkpoint-N` and what a `.gitignore` there names."""
        if self.is_world_process_zero():
            path = Path(self.args.output_dir, ".gitignore")
            lines = path.read_text().splitlines() if path.exists() else []
            path.write_text("".join(f"{line}\n" for line in [*lines, *(x for x in _NOT_PUSHED if x not in lines)]))
        return super().push_to_hub(*args, **kwargs)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        self._distckpt_loader = dataloader
        return super().set_initial_training_values(args, dataloader)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._distckpt_run and self._distckpt_run.replays_loader:
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    # Its private ones, in the order of a run

    def _inner_training_loop(
        self, batch_size: Any = None, args: Any = None, resume_from_checkpoint: Any = None, trial: Any = None, **kw: Any
    ) -> Any:
        run = TrainingRun(self, self._get_output_dir(trial), self.checkpoint_options)
        self._distckpt_run = run
        try:
            with run.manager:
                is_resumed = self._distckpt_asked is not False
                if args.auto_find_batch_size and is_resumed and (saved := peek_saved(run.manager)):
                    batch_size = min(batch_size, saved.state["train_batch_size"])
                return super()._inner_training_loop(batch_size, args, None, trial, **kw)
        finally:
            self._distckpt_run = self._distckpt_loader = self._distckpt_prepared = None

    def _init_training_state(
        self, max_steps: int, num_update_steps_per_epoch: int, num_train_epochs: int, _: Any, trial: Any
    ) -> tuple[int, int]:
        """The Trainer prepares the model after this. It is done here, since only the load tells where the run is."""
        run, loader = self._running(), self._distckpt_loader
        super()._init_training_state(max_steps, num_update_steps_per_epoch, num_train_epochs, None, trial)
        self._distckpt_prepared = super()._prepare_for_training(max_steps, loader, None)
        self._distckpt_loss = _RunningLoss(self)
        # A subclass that skips batches in its own way, or has a loader of its own kind, goes on doing so.
        follows = isinstance(loader, DataLoader) and not self._overridden("get_resumed_dataloader")
        # A PeftModel, or a transformers model after its own `add_adapter`.
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        has_adapters = hasattr(type(model), "get_base_model") or getattr(model, ADAPTER_FLAG, False)
        run.start(self._distckpt_asked, loader, follows, num_update_steps_per_epoch, self._distckpt_loss, has_adapters)
        if run.is_resuming:
            self._load_callback_state()
            self.control = transformers.TrainerControl()
        # The Trainer's count of epochs serves only to end its loop, which must not come before `max_steps`.
        first_epoch = num_train_epochs - run.epochs_left(num_train_epochs)
        self._distckpt_epoch_offset = run.epochs_done - first_epoch
        return first_epoch, run.batches_done

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        return self._distckpt_prepared

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        if self._distckpt_run and self._distckpt_run.is_resuming:
            return {}  # `eval_on_start` is for the start of the run: at each restart it would use up patience
        with self._paused():  # a subclass's `evaluate` need not call ours
            return super()._evaluate(*args, **kwargs)

    def _run_epoch(self, *, epoch: int, train_dataloader: Any, **kwargs: Any) -> None:
        run = self._running()
        is_resumed = run.is_resuming
        self._distckpt_loss.apply_loaded()
        epoch += self._distckpt_epoch_offset
        if (batches := run.begin_epoch(epoch, train_dataloader, kwargs["num_update_steps_per_epoch"])) is not None:
            kwargs["num_update_steps_per_epoch"] += run.steps_ahead
            kwargs["steps_in_epoch"] += run.steps_ahead * self.args.gradient_accumulation_steps
            kwargs["resume_from_checkpoint"] = self.args.output_dir if is_resumed else None
            kwargs |= {"epochs_trained": epoch, "steps_trained_in_current_epoch": batches}
            super()._run_epoch(epoch=epoch, train_dataloader=train_dataloader, **kwargs)

    def _load_rng_state(self, checkpoint: Any) -> None:
        if not (run := self._running()).replays_loader:
            run.restore_generators()

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        run = self._running()
        has_stepped = run.reach_save_point()
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if has_stepped:
            run.maybe_save()
        elif self.control.should_training_stop:
            run.save_last_step()

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self.store_flos()
        self._running().save()
        if type(self)._save_checkpoint is not DistckptMixin._save_checkpoint:  # it may go on to write files there
            folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            if not folder.exists():
                folder.mkdir(parents=True, exist_ok=True)
                (folder / ADDITIONS_MARK).touch()

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        with self._paused(), self._stock_folders_kept():
            self._running().save_last_step()
            self._running().manager.wait()
            return super()._finalize_training(*args, **kwargs)

    def _load_best_model(self) -> None:
        self._running().load_best_model()

    # Helpers

    def _running(self) -> TrainingRun:
        if self._distckpt_run is None:
            raise CheckpointError("distckpt's Trainer saves checkpoints only during train(). After it, use save_model")
        return self._distckpt_run

    def _paused(self) -> AbstractContextManager[None]:
        return self._distckpt_run.manager.paused() if self._distckpt_run else nullcontext()

    @contextmanager
    def _stock_folders_kept(self) -> Iterator[None]:
        """With a limit of 1, the Trainer ends by deleting every `checkpoint-N` but the best."""
        limit = self.args.save_total_limit
        self.args.save_total_limit = None if limit == 1 else limit
        try:
            yield
        finally:
            self.args.save_total_limit = limit

    def _overridden(self, name: str) -> bool:
        return any(name in vars(cls) for cls in type(self).__mro__ if cls not in (DistckptMixin, transformers.Trainer))

    def _refuse_bypassed_overrides(self) -> None:
        """A class that defines `checkpoint_entries` answers for itself and for the classes after it."""
        is_after_mixin = False
        for cls in type(self).__mro__:
            if cls is DistckptMixin:
                is_after_mixin = True
            elif cls is transformers.Trainer or "checkpoint_entries" in vars(cls):
                return
            elif not subclass_of(self).replaces_overrides_in(cls):
                bypassed = [*BYPASSED, "_save_checkpoint"] if is_after_mixin else BYPASSED
                if names := [name for name in bypassed if name in vars(cls)]:
                    raise InvalidArgumentError(
                        f"{cls.__name__} overrides {' and '.join(names)}, which distckpt does not call, so what that "
                        f"saves would be lost. Give {type(self).__name__} a method checkpoint_entries() that returns "
                        "that state, or {} if there is none"
                    )


# The mixin names only the arguments that it uses, and passes on the others.
class Trainer(DistckptMixin, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, with `output_dir` as a distckpt run. See `DistckptMixin`."""


class _RunningLoss:
    """This rank's loss since the last log, so that the first log after a resume is that of an undisturbed run."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._loaded: Mapping[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "sum": getattr(trainer, "_tr_loss", torch.zeros(())),
            "since_step": getattr(trainer, "_globalstep_last_logged", 0),
            "flos": float(trainer.current_flos),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loaded = state

    def apply_loaded(self) -> None:
        """Collective. The Trainer makes these attributes after the load."""
        trainer, loaded, self._loaded = self._trainer, self._loaded, None
        if loaded:
            trainer._tr_loss.copy_(loaded["sum"])
            trainer._globalstep_last_logged, trainer.current_flos = loaded["since_step"], loaded["flos"]
            # `train_loss` is the mean over the steps of this call alone.
            trainer._total_loss_scalar -= trainer.accelerator.gather(trainer._tr_loss.reshape(1)).mean().item()
