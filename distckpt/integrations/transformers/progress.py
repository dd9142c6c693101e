"""The Trainer's own part of a checkpoint: its `TrainerState`, its callbacks' state and its place in the epoch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from transformers import EarlyStoppingCallback, TrainerState
from transformers.trainer_callback import ExportableState

ENTRY = "trainer"
# The fields of TrainerState that follow from the arguments or the rank, and so are not restored.
_SETTINGS = {"max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps", "train_batch_size"}
_SETTINGS |= {"is_local_process_zero", "is_world_process_zero", "is_hyper_param_search", "trial_name", "trial_params"}


@dataclass
class TrainerProgress:
    """What TrainerState lacks for an exact resume. It is the same on all ranks."""

    epoch: int = 0
    steps_in_epoch: int = 0  # optimizer steps that are done
    was_epoch_cut: bool = False  # by a callback, or because a stream has run out
    ended_epoch: bool = False  # the epoch's closing evaluation and callbacks have run
    layout: dict[str, int] = field(default_factory=dict)  # all that the position in the data depends on
    entries: list[str] = field(default_factory=list)
    directory: str = ""  # where the run was when it saved
    origin: str | None = None  # the checkpoint of another run from which this one began
    best_saved_metric: float | None = None  # that of `best_model_checkpoint`
    samples_per_step: int = 0  # on all ranks together
    counts_steps_apart: bool = False  # `global_step` does not follow from the place in the data
    experiment: dict[str, Any] = field(default_factory=dict)  # the fields of an Experiment

    @property
    def is_epoch_over(self) -> bool:
        """No step is left of it."""
        return self.was_epoch_cut or 0 < self.layout["steps_per_epoch"] <= self.steps_in_epoch


@dataclass
class Saved:
    """A checkpoint's entry, decoded. Without `progress`, it is from the stock Trainer's `trainer_state.json`."""

    state: dict[str, Any]
    progress: TrainerProgress | None

    @staticmethod
    def from_entry(entry: Mapping[str, Any]) -> "Saved":
        state = json.loads(entry["state"]) | {"log_history": json.loads(entry["log_history"])}
        return Saved(state, TrainerProgress(**json.loads(entry["progress"])))


class TrainerEntry:
    """The entry that rank 0 saves for all. What it loads waits in `loaded`, to be given to every rank.

    Its parts are JSON, as in `trainer_state.json`. It belongs to the training thread.
    """

    def __init__(self, trainer: Any, progress: TrainerProgress) -> None:
        self.loaded: Saved | None = None
        self._trainer = trainer
        self._progress = progress
        self._log_lines: list[str] = []  # so that a snapshot at each step need not encode the whole history again

    def state_dict(self) -> dict[str, str]:
        state = self._trainer.state
        del self._log_lines[len(state.log_history) :]
        self._log_lines += map(_to_json, state.log_history[len(self._log_lines) :])
        values = {each.name: getattr(state, each.name) for each in fields(state) if each.name != "log_history"}
        values["stateful_callbacks"] = TrainerState(stateful_callbacks=_exportable(self._trainer)).stateful_callbacks
        return {
            "state": _to_json(values),
            "log_history": f"[{','.join(self._log_lines)}]",
            "progress": _to_json(vars(self._progress)),
        }

    def load_state_dict(self, entry: Mapping[str, Any]) -> None:
        self.loaded, self._log_lines = Saved.from_entry(entry), []


def restore_state(trainer: Any, saved: Mapping[str, Any]) -> None:
    """The Trainer's counters and its callbacks' attributes. Both keep the arguments that they were given now."""
    for name in {each.name for each in fields(trainer.state)}.intersection(saved) - _SETTINGS:
        setattr(trainer.state, name, saved[name])
    for name, states in trainer.state.stateful_callbacks.items():
        namesakes = [callback for callback in _exportable(trainer) if type(callback).__name__ == name]
        # The stock Trainer appends to such a list at every save.
        latest = states[-len(namesakes) :] if isinstance(states, list) else [states]
        for callback, state in zip(namesakes, latest, strict=False):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)


def has_finished(trainer: Any) -> bool:
    """Whether the restored run had come to its end. A stop by another callback, as for a time limit, is a pause."""
    stoppers = [each for each in trainer.callback_handler.callbacks if isinstance(each, EarlyStoppingCallback)]
    stopped_early = any(
        each.early_stopping_patience_counter >= max(1, each.early_stopping_patience) for each in stoppers
    )
    return stopped_early or bool(trainer.state.global_step >= trainer.state.max_steps)


def _exportable(trainer: Any) -> list[Any]:
    return [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, ExportableState)]


def _to_json(value: object) -> str:
    """What was logged must not cost a checkpoint, so an unknown object is kept as its text."""
    return json.dumps(value, default=lambda obj: obj.tolist() if hasattr(obj, "tolist") else str(obj))
