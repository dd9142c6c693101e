"""Choose what `train()` continues from, and load it. Every function here is collective."""

import json
import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NoReturn, cast

from distckpt import (
    CheckpointManager,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StateMismatchError,
    open_checkpoint,
)
from distckpt.extend import public_url
from distckpt.integrations.transformers.experiment import Experiment
from distckpt.integrations.transformers.progress import ENTRY, Saved, TrainerEntry, TrainerProgress
from distckpt.integrations.transformers.ranks import from_rank_zero

log = logging.getLogger("distckpt")

_OPTIMIZATION = ("optimizer", "scheduler", "scaler")
_STOCK_FOLDER = re.compile(r"checkpoint-([0-9]+)")
_OWN_FOLDER = re.compile(r"step-([0-9]{8,})")
_STOCK_STATE = "trainer_state.json"
ADDITIONS_MARK = ".distckpt-additions"  # in a `checkpoint-N` that is no checkpoint


@dataclass(frozen=True)
class Start:
    """What was loaded."""

    saved: Saved
    skipped: list[str]
    origin: str | None  # the checkpoint outside the run that it came from, or else that the run once came from
    is_own: bool = True  # it is of this run
    stock_folder: Path | None = None


@dataclass(frozen=True)
class _ResumeSource:
    path: str
    saved: Saved
    entries: list[str]


@dataclass(frozen=True)
class Loader:
    """Fills the entries of one `train()`. It belongs to the training thread."""

    manager: CheckpointManager
    entries: Mapping[str, object]
    required: Collection[str]  # the entries that a checkpoint of ours must have. Others start afresh if it lacks them
    layout_entries: Collection[str]  # those that fit only the layout on which they were saved
    directory: Path  # resolved
    now: TrainerProgress

    def load(self, asked: str | bool | None) -> Start | None:
        """`asked` is `resume_from_checkpoint`. None means that the run starts afresh."""
        if asked is False:
            return self._go_back(0)
        path = None
        if isinstance(asked, str):
            path = asked if "://" in asked else str(Path(asked).resolve())
            if Path(path).parent == self.directory and (step := own_step(path)) is not None:
                return self._go_back(step)
        newest = peek_saved(self.manager)
        if path and not from_rank_zero(lambda: self._names_this_run(Path(path))):
            # A script that names its starting point names it again at each restart.
            origin = newest.progress.origin if newest and newest.progress else None
            if origin is None or public_url(origin) != self._as_origin(path):
                source = from_rank_zero(lambda: _describe(path))
                self._leave_history()
                return self._take_over(source)
            asked = None
        if newest:
            if asked is None and (changes := self._changes_since(newest)):
                self._refuse(f"step {newest.state['global_step']} of another experiment", changes)
            return self._resume(newest, None)
        return self._resume(None, None) or self._take_over_newest_stock(is_asked=asked is not None)

    def _names_this_run(self, path: Path) -> bool:
        """`get_last_checkpoint` also finds a `checkpoint-N` that holds only a subclass's own files."""
        is_stock_name = path.parent == self.directory and _STOCK_FOLDER.fullmatch(path.name)
        return path == self.directory or bool(is_stock_name and (path / ADDITIONS_MARK).exists())

    def _go_back(self, step: int) -> Start | None:
        """After a restart the manager goes on from where the job that went back had got to."""
        saved = self._load_trainer_entry(step)
        if saved and self.manager.restored and self.manager.restored.step != step:
            if not self._changes_since(saved):
                return self._resume(saved, None)
            saved = self._load_trainer_entry(step)  # that was a later `train()` of the script. A second call goes back
        return self._resume(saved, step) if saved else None

    def _leave_history(self) -> None:
        if self._load_trainer_entry(0):  # after a restart, only a second call goes back
            self._load_trainer_entry(0)

    def _load_trainer_entry(self, step: int) -> Saved | None:
        """Alone, to learn which checkpoint the manager takes, and what else of it fits."""
        self.manager.resume(step, skip=["rng", *(name for name in self.entries if name != ENTRY)])
        return from_rank_zero(self._loaded) if self.manager.restored else None

    def _changes_since(self, saved: Saved) -> list[str]:
        progress = cast(TrainerProgress, saved.progress)
        return Experiment(**self.now.experiment).changes_since(Experiment(**progress.experiment))

    def _refuse(self, what: str, changes: list[str]) -> NoReturn:
        raise StateMismatchError(
            f"{self.directory} holds {what}: {'; '.join(changes)}. To train afresh, use another output_dir, or call "
            "train(resume_from_checkpoint=False), whose checkpoints will replace those. To continue the saved run with "
            "the present settings and data, call train(resume_from_checkpoint=True)"
        )

    def _as_origin(self, path: str) -> str:
        """A folder inside the run goes by its name, since it moves with the run."""
        return Path(path).name if Path(path).parent == self.directory else public_url(path)

    def _resume(self, expected: Saved | None, step: int | None) -> Start | None:
        progress = expected.progress if expected else None
        skipped = self._to_skip(progress, progress.entries) if progress else []
        self.manager.resume(step, skip=skipped)
        if self.manager.restored is None:
            return None
        saved = from_rank_zero(self._loaded)
        loaded = cast(TrainerProgress, saved.progress)
        if skipped and progress and (loaded.layout, loaded.entries) != (progress.layout, progress.entries):
            # The newest checkpoint was damaged, and this older one may have what did not fit there.
            return self._resume(saved, self.manager.restored.step)
        return Start(saved, skipped, loaded.origin and public_url(loaded.origin))

    def _take_over_newest_stock(self, *, is_asked: bool) -> Start | None:
        folders, damage = from_rank_zero(lambda: _finished_stock_folders(self.directory)), None
        if folders and not is_asked:
            name = Path(folders[0]).name
            self._refuse(
                f"the stock Trainer's {name}, which may be of another experiment", ["it has no record of its data"]
            )
        for folder in folders:
            try:
                return self._take_over(from_rank_zero(partial(_describe, folder)))
            except CorruptCheckpointError as error:
                log.warning("Passing over %s: %s", folder, error)
                damage = damage or error
        if damage:
            raise CorruptCheckpointError(
                f"{self.directory} has the stock Trainer's checkpoints, but none that can be used: {damage}. "
                "To start afresh, pass resume_from_checkpoint=False"
            ) from damage
        return None

    def _take_over(self, source: _ResumeSource) -> Start:
        skipped = self._to_skip(source.saved.progress, source.entries)
        self.manager.load(source.path, skip=[*skipped, ENTRY])
        start = Start(source.saved, skipped, self._as_origin(source.path), is_own=False)
        return start if source.saved.progress else replace(start, stock_folder=Path(source.path))

    def _to_skip(self, progress: TrainerProgress | None, saved: list[str]) -> list[str]:
        """The stock Trainer has none of the user's entries, and `save_only_model` leaves out the optimizer."""
        live = [name for name in self.entries if name != ENTRY]
        skipped = {name for name in live if name not in saved and not (progress and name in self.required)}
        if progress and progress.layout != self.now.layout:
            skipped.update(self.layout_entries)
            if progress.layout["samples"] != self.now.layout["samples"]:
                skipped.add("dataloader")
        return [name for name in live if name in skipped]

    def _loaded(self) -> Saved:
        return cast(Saved, cast(TrainerEntry, self.entries[ENTRY]).loaded)


def peek_saved(manager: CheckpointManager) -> Saved | None:
    """The Trainer's entry in the checkpoint that `resume` would take."""
    entry = manager.peek(ENTRY)
    return None if entry is None else Saved.from_entry(entry)


def step_folder(step: int) -> str:
    return f"step-{step:08}"


def own_step(path: str) -> int | None:
    """The step of a distckpt step folder, by its name."""
    match = _OWN_FOLDER.fullmatch(Path(path).name)
    return int(match[1]) if match else None


def _finished_stock_folders(directory: Path) -> list[str]:
    """Newest first. The stock Trainer writes its state last, so a folder without that was cut short."""
    found = {int(match[1]): path for path in directory.glob("*") if (match := _STOCK_FOLDER.fullmatch(path.name))}
    folders = []
    for _, path in sorted(found.items(), reverse=True):
        if (path / _STOCK_STATE).is_file():
            folders.append(str(path))
        elif not (path / ADDITIONS_MARK).exists():
            log.warning("Passing over %s: it lacks %s, so its save was cut short", path, _STOCK_STATE)
    return folders


def _describe(path: str) -> _ResumeSource:
    try:
        checkpoint = open_checkpoint(path)
    except CheckpointNotFoundError:
        return _describe_stock(path)
    if ENTRY not in checkpoint.entries:
        raise StateMismatchError(f"{path} was not saved by a Trainer. Take its weights with distckpt.load_weights")
    return _ResumeSource(path, Saved.from_entry(checkpoint.read(ENTRY)), list(checkpoint.entries))


def _describe_stock(path: str) -> _ResumeSource:
    folder = Path(path)
    try:
        state = json.loads((folder / _STOCK_STATE).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise CheckpointNotFoundError(f"{path} is no checkpoint of distckpt, and has no {_STOCK_STATE}") from None
    except ValueError as error:
        raise CorruptCheckpointError(f"{folder / _STOCK_STATE} is damaged: {error}") from error
    parts = [name for name in _OPTIMIZATION if any(folder.glob(f"{name}[._]*"))]
    if any(folder.glob("*/*mp_rank_00_model_states.pt")):  # DeepSpeed keeps them in a folder of its own
        parts += ["optimizer", "scheduler", "engine"]
    return _ResumeSource(path, Saved(state, None), ["model", *parts])
