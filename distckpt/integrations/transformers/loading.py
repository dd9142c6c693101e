"""Choose what `train()` continues from, and load it. Every function here is collective."""

import json
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

from accelerate import PartialState
from accelerate.utils import broadcast_object_list

from distckpt.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError, StateMismatchError
from distckpt.integrations.transformers.progress import ENTRY, Progress, Saved, TrainerEntry
from distckpt.manager import CheckpointManager
from distckpt.restore.checkpoint import open_checkpoint
from distckpt.run.run import is_checkpoint

T = TypeVar("T")
log = logging.getLogger("distckpt")

PER_RANK = ("dataloader", "running_loss")  # entries that fit only the layout on which they were saved
_OPTIMIZATION = ("optimizer", "scheduler", "scaler")
_STOCK_FOLDER = re.compile(r"checkpoint-([0-9]+)")
_OWN_FOLDER = re.compile(r"step-([0-9]{8,})")
_STOCK_STATE = "trainer_state.json"


@dataclass(frozen=True)
class Start:
    """What was loaded."""

    saved: Saved
    skipped: list[str]
    origin: str | None  # the checkpoint outside the run that it came from, or else that the run once came from


@dataclass(frozen=True)
class _Source:
    path: str
    saved: Saved
    entries: list[str]


class Loader:
    """Fills the entries of one `train()`. It belongs to the training thread."""

    def __init__(
        self, manager: CheckpointManager, entries: Mapping[str, object], directory: str, layout: Mapping[str, int]
    ) -> None:
        self._manager = manager
        self._entries = entries
        self._directory = Path(directory).resolve()
        self._layout = layout

    def load(self, asked: str | bool | None) -> Start | None:
        """`asked` is `resume_from_checkpoint`. None means that the run starts afresh."""
        if asked is False:
            self._manager.resume(step=0)
            return None
        newest = peek_saved(self._manager)
        if isinstance(asked, str):
            path = asked if "://" in asked else str(Path(asked).resolve())
            if Path(path).parent == self._directory and (step := own_step(path)) is not None:
                is_newest = newest is not None and newest.state["global_step"] == step
                return self._resume(newest if is_newest else self._load_trainer_entry(step), step)
            # A script that names its starting point names it again at each restart.
            origin = newest.progress.origin if newest and newest.progress else None
            if Path(path) != self._directory and origin != self._as_origin(path):
                self._manager.resume(step=0)
                return self._take_over(from_rank_zero(lambda: _describe(path)))
        if newest:
            return self._resume(newest, None)
        return self._take_over_newest_stock() if self._resume(None, None) is None else None

    def _load_trainer_entry(self, step: int) -> Saved:
        """Alone, to learn what else of that step fits. `peek` gives only the newest checkpoint's."""
        self._manager.resume(step, skip=["rng", *(name for name in self._entries if name != ENTRY)])
        return from_rank_zero(self._loaded)

    def _as_origin(self, path: str) -> str:
        """A folder inside the run goes by its name, since it moves with the run."""
        return Path(path).name if Path(path).parent == self._directory else path

    def _resume(self, expected: Saved | None, step: int | None) -> Start | None:
        progress = expected.progress if expected else None
        skipped = self._to_skip(progress, progress.entries) if progress else []
        self._manager.resume(step, skip=skipped)
        if self._manager.restored is None:
            return None
        saved = from_rank_zero(self._loaded)
        loaded = cast(Progress, saved.progress)
        if skipped and progress and (loaded.layout, loaded.entries) != (progress.layout, progress.entries):
            # The newest checkpoint was damaged, and this older one may have what did not fit there.
            return self._resume(saved, self._manager.restored.step)
        return Start(saved, skipped, loaded.origin)

    def _take_over_newest_stock(self) -> Start | None:
        damage = None
        for folder in from_rank_zero(lambda: _finished_stock_folders(self._directory)):
            try:
                return self._take_over(from_rank_zero(lambda folder=folder: _describe(folder)))  # type: ignore[misc]
            except CorruptCheckpointError as error:
                log.warning("Passing over %s: %s", folder, error)
                damage = damage or error
        if damage:
            raise CorruptCheckpointError(
                f"{self._directory} has the stock Trainer's checkpoints, but none that can be used: {damage}. "
                "To start afresh, pass resume_from_checkpoint=False"
            ) from damage
        return None

    def _take_over(self, source: _Source) -> Start:
        skipped = self._to_skip(source.saved.progress, source.entries)
        self._manager.load(source.path, skip=[*skipped, ENTRY])
        return Start(source.saved, skipped, self._as_origin(source.path))

    def _to_skip(self, progress: Progress | None, saved: list[str]) -> list[str]:
        """The stock Trainer has none of the user's entries, and `save_only_model` leaves out the optimizer."""
        live = [name for name in self._entries if name != ENTRY]
        skipped = [name for name in live if name not in saved and (not progress or name in (*_OPTIMIZATION, *PER_RANK))]
        if progress and progress.layout != self._layout:
            skipped += [name for name in PER_RANK if name in live and name in saved]
        if ("optimizer" in skipped or "optimizer" not in live) and PartialState().is_main_process:
            log.warning("With save_only_model, the optimizer and the schedule of the learning rate start afresh")
        return skipped

    def _loaded(self) -> Saved:
        return cast(Saved, cast(TrainerEntry, self._entries[ENTRY]).loaded)


def peek_saved(manager: CheckpointManager) -> Saved | None:
    """The Trainer's entry in the checkpoint that `resume` would take."""
    entry = manager.peek(ENTRY)
    return None if entry is None else Saved.from_entry(entry)


def own_step(path: str) -> int | None:
    """The step of a distckpt step folder, by its name."""
    match = _OWN_FOLDER.fullmatch(Path(path).name)
    return int(match[1]) if match else None


def from_rank_zero(function: Callable[[], T]) -> T:
    """Its result or its error, on all ranks. The others may have other disks."""
    outcome: list[Any] = [None, None]
    if PartialState().is_main_process:
        try:
            outcome[0] = function()
        except (CheckpointError, OSError) as error:
            outcome[1] = error
    result, failure = broadcast_object_list(outcome)
    if failure:
        raise failure
    return cast(T, result)


def _finished_stock_folders(directory: Path) -> list[str]:
    """Newest first. The stock Trainer writes its state last, so a folder without that was cut short."""
    found = {int(match[1]): path for path in directory.glob("*") if (match := _STOCK_FOLDER.fullmatch(path.name))}
    folders = []
    for _, path in sorted(found.items(), reverse=True):
        if (path / _STOCK_STATE).is_file():
            folders.append(str(path))
        else:
            log.warning("Passing over %s: it lacks %s, so its save was cut short", path, _STOCK_STATE)
    return folders


def _describe(path: str) -> _Source:
    if is_checkpoint(path):
        checkpoint = open_checkpoint(path)
        if ENTRY not in checkpoint.entries:
            raise StateMismatchError(f"{path} was not saved by a Trainer. Take its weights with distckpt.load_weights")
        return _Source(path, Saved.from_entry(checkpoint.read(ENTRY)), list(checkpoint.entries))
    folder = Path(path)
    try:
        state = json.loads((folder / _STOCK_STATE).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise CheckpointNotFoundError(f"{path} is no checkpoint of distckpt, and has no {_STOCK_STATE}") from None
    except ValueError as error:
        raise CorruptCheckpointError(f"{folder / _STOCK_STATE} is damaged: {error}") from error
    parts = [name for name in _OPTIMIZATION if any(folder.glob(f"{name}[._]*"))]
    return _Source(path, Saved(state, None), ["model", *parts])
