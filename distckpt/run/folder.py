"""One run folder: the names in it, what it holds now, and removing checkpoints from it."""

import re
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from distckpt.format.manifest import MAX_MANIFEST_BYTES, Commit, parse_commit
from distckpt.format.schema import parse, plain_float
from distckpt.format.seal import NewerFormatError, read_sealed, seal, unseal
from distckpt.storage import Item, Storage

MANIFEST = "manifest.json"
LABELS = "labels.json"
_STEP = re.compile(r"step-[0-9]{8,}")
_SHARD = re.compile(r"([0-9a-f]{8})-([0-9]{5}|[1-9][0-9]{5,6})\.safetensors")
_TEMPORARY = re.compile(rf"(manifest\.json|labels\.json|{_SHARD.pattern})\.[0-9a-f]{{8}}\.tmp")


def step_folder(step: int) -> str:
    return f"step-{step:08d}"


def inside(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def shard_name(folder: str, checkpoint: str, number: int) -> str:
    return inside(folder, f"{checkpoint}-{number:05d}.safetensors")


@dataclass(frozen=True)
class Labels:
    """What was said of a checkpoint after its commit. Among copies, the highest revision counts."""

    id: str
    revision: int
    pinned: bool
    metrics: dict[str, float]
    abandoned: bool  # a rollback passed over it; consulted only if the manifest that says so is unreadable

    def plain(self) -> dict[str, Any]:
        return {**vars(self), "metrics": {name: plain_float(value) for name, value in self.metrics.items()}}

    def revised(self, **changes: Any) -> "Labels":
        return replace(self, revision=max(self.revision + 1, time.time_ns()), **changes)


@dataclass(frozen=True)
class StepFolder:
    """What one step folder of one storage holds."""

    commit: Commit | None = None
    problem: str | None = None  # why the manifest cannot be read, if there is one that cannot
    fatal: bool = False  # the problem is not damage: a newer format, or a refusal to read
    labels: Labels | None = None
    shards: dict[str, tuple[int, ...]] = field(default_factory=dict)  # checkpoint id -> numbers
    wrong_size: tuple[int, ...] = ()  # among the commit's shards
    temporary: tuple[str, ...] = ()

    def plain(self) -> dict[str, Any]:
        commit, labels = self.commit and self.commit.plain(), self.labels and self.labels.plain()
        return {**vars(self), "commit": commit, "labels": labels}


Listing = dict[str, StepFolder]  # by folder name; "" when the storage is itself a step folder


class RunFolder:
    """Looks at a storage again and again, and reads each manifest only once."""

    def __init__(self, storage: Storage, progress: Callable[[], None] = lambda: None) -> None:
        self.storage = storage
        self._progress = progress  # called after each step of a long listing or removal
        self._read: dict[str, tuple[Item, Commit, list[int]]] = {}

    def scan(self) -> Listing:
        top = self.storage.list()
        named_as_step = _STEP.fullmatch(self.storage.url.rstrip("/").rpartition("/")[2])
        if MANIFEST in top and (named_as_step or any(_SHARD.fullmatch(name) for name in top)):
            return {"": self.look("")}
        names = sorted(name for name, item in top.items() if item.is_folder and _STEP.fullmatch(name))
        self._read = {name: self._read[name] for name in names if name in self._read}
        if self.storage.remote and len(names) > 1:
            with ThreadPoolExecutor(16) as pool:
                return dict(zip(names, pool.map(self.look, names), strict=True))
        return {name: self.look(name) for name in names}

    def read_manifest(self, folder: str) -> bytes:
        return read_sealed(self.storage, inside(folder, MANIFEST), "distckpt", MAX_MANIFEST_BYTES)

    def remember(self, folder: str, commit: Commit, sizes: list[int]) -> None:
        """Spare the next scan from parsing a manifest that was just written."""
        if item := self.storage.list(folder).get(MANIFEST):
            self._read[folder] = item, commit, sizes

    def write_labels(self, folder: str, labels: Labels) -> None:
        self.storage.write(inside(folder, LABELS), [seal("distckpt-labels", labels.plain())])

    def retire(self, listing: Listing, checkpoints: Collection[str]) -> None:
        """Remove the manifests of these checkpoints, durably. Only then may their shards go."""
        for name, folder in listing.items():
            if folder.commit and folder.commit.id in checkpoints:
                self.storage.remove(inside(name, MANIFEST), durable=True)
                self._progress()

    def sweep(self, listing: Listing, unwanted: Callable[[str], bool], *, temporary: bool = False) -> None:
        """Remove the listed files of unwanted checkpoints, by id, and the folders that this empties.

        Only the job that writes here may pass `temporary`, or call unwanted an id that it has not retired.
        """
        for name, folder in listing.items():
            if folder.problem:
                continue  # its manifest may yet be read, and name these shards
            files = [inside(name, file) for file in folder.temporary if temporary]
            for checkpoint in filter(unwanted, folder.shards):
                files += [shard_name(name, checkpoint, number) for number in folder.shards[checkpoint]]
            if folder.labels and unwanted(folder.labels.id):
                files.append(inside(name, LABELS))
            for file in files:
                self.storage.remove(file)
                self._progress()
            if name and (unwanted(folder.commit.id) if folder.commit else temporary or files):
                self.storage.remove_folder(name)

    def look(self, name: str) -> StepFolder:
        items = self.storage.list(name)
        self._progress()
        sizes: dict[str, dict[int, int]] = {}
        for match in filter(None, map(_SHARD.fullmatch, sorted(items))):
            sizes.setdefault(match[1], {})[int(match[2])] = items[match[0]].size
        found = StepFolder(
            shards={checkpoint: tuple(numbers) for checkpoint, numbers in sizes.items()},
            temporary=tuple(filter(_TEMPORARY.fullmatch, sorted(items))),
        )
        commit = None
        if MANIFEST in items:
            try:
                commit, expected = self._commit(name, items[MANIFEST])
                held = sizes.get(commit.id, {})
                wrong = tuple(number for number, size in enumerate(expected) if held.get(number, size) != size)
                found = replace(found, commit=commit, wrong_size=wrong)
            except FileNotFoundError:
                pass  # a live job removed it just now
            except (ValueError, OSError, NewerFormatError) as error:
                unreached = isinstance(error, PermissionError) or (isinstance(error, OSError) and self.storage.remote)
                fatal = unreached or isinstance(error, NewerFormatError)
                problem = f"{self.storage.path(inside(name, MANIFEST))} cannot be read: {error}"
                return replace(found, problem=problem, fatal=fatal)
        return replace(found, labels=self._labels(name, commit)) if LABELS in items else found

    def _commit(self, name: str, item: Item) -> tuple[Commit, list[int]]:
        known = self._read.get(name)
        if not known or known[0] != item:
            known = self._read[name] = item, *parse_commit(self.read_manifest(name))
        return known[1:]

    def _labels(self, name: str, commit: Commit | None) -> Labels | None:
        try:
            return parse(Labels, unseal("distckpt-labels", self.storage.read(inside(name, LABELS), 1 << 24)))
        except FileNotFoundError:
            return None
        except (ValueError, OSError, NewerFormatError):
            # They may have held a pin, so the checkpoint counts as pinned until any readable copy says otherwise.
            return Labels(commit.id, 0, True, commit.metrics, False) if commit else None
