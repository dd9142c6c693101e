"""One run folder on one storage: the names in it, and what its step folders hold now."""

import errno
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from distckpt.background import Workers
from distckpt.errors import CorruptCheckpointError
from distckpt.format import labels as labels_file
from distckpt.format.labels import Labels, dump_labels, merge_labels, parse_labels
from distckpt.format.manifest import MAX_MANIFEST_BYTES, Commit, parse_commit
from distckpt.format.seal import NewerFormatError, read_sealed
from distckpt.storage import Item, Storage

MANIFEST = "manifest.json"
LABELS = "labels.json"
TOKENIZER = "distckpt-tokenizer.zip"  # beside the step folders. One file changes atomically, and a zip has checksums.
MAX_TOKENIZER_BYTES = 1 << 30
_STEP = re.compile(r"step-[0-9]{8,}")
_SHARD = re.compile(r"([0-9a-f]{8})-([0-9]{5}|[1-9][0-9]{5,6})\.safetensors")
_TEMPORARY = re.compile(rf"(manifest\.json|labels\.json|first|{_SHARD.pattern})(\.[0-9a-f]{{8}}\.tmp)+")
_REMOTE_THREADS = 16
_LABEL_ATTEMPTS = 5
_EUCLEAN = 117  # what ext4 and XFS report for a damaged inode


def step_folder(step: int) -> str:
    return f"step-{step:08d}"


def is_step_folder(name: str) -> bool:
    return bool(_STEP.fullmatch(name))


def inside(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def shard_name(folder: str, checkpoint: str, number: int) -> str:
    return inside(folder, f"{checkpoint}-{number:05d}.safetensors")


def first_save_mark(checkpoint: str) -> str:
    """The name of an empty file beside the shards of a first save, until its commit."""
    return f"first.{checkpoint}.tmp"


def is_damage(error: BaseException, remote: bool) -> bool:
    """Whether a failed read shows that bytes are lost. Storage that cannot be reached may hold them all."""
    if isinstance(error, CorruptCheckpointError | EOFError | FileNotFoundError | IsADirectoryError):
        return True
    return not remote and isinstance(error, OSError) and error.errno in (errno.EIO, errno.EBADMSG, _EUCLEAN)


@dataclass(frozen=True)
class StepFolder:
    """What one step folder of one storage holds."""

    commit: Commit | None = None
    problem: str | None = None  # why the manifest cannot be read, if there is one that cannot
    fatal: bool = False  # the problem is not damage: a newer format, or a failure to read
    labels: Labels | None = None
    shards: dict[str, tuple[int, ...]] = field(default_factory=dict)  # checkpoint id -> numbers
    wrong_size: tuple[int, ...] = ()  # among the commit's shards
    temporary: tuple[str, ...] = ()
    linked: bool = False  # the folder is a symbolic link, so it may be read but never changed

    def holds(self, commit: Commit) -> bool:
        """Whether it has this commit's manifest."""
        return self.commit is not None and self.commit.id == commit.id


Listing = dict[str, StepFolder]  # by folder name; "" when the storage is itself a step folder


class RunFolder:
    """Looks at a storage again and again, and parses each manifest only once. Any thread may use it."""

    def __init__(self, storage: Storage, report_progress: Callable[[], None] = lambda: None) -> None:
        self.storage = storage
        self._report_progress = report_progress  # called after each step of a long listing
        self._parsed: dict[str, tuple[Item, Commit, list[int]]] = {}

    def scan(self, skip: Collection[str] = frozenset()) -> Listing:
        """Every step folder but those in `skip`, which cost no more than their names do."""
        names = self.storage.names()
        named_as_step = _STEP.fullmatch(self.storage.url.rstrip("/").rpartition("/")[2])
        if MANIFEST in names and (named_as_step or any(map(_SHARD.fullmatch, names))):
            return {"": self.look("")}
        return self.look_at(sorted(filter(_STEP.fullmatch, names.difference(skip))))

    def look_at(self, names: Collection[str]) -> Listing:
        """These step folders. One that does not exist is given as empty; a file of that name is left out."""
        if not self.storage.remote or len(names) < 2:
            found = [self._look_if_folder(name) for name in names]
        else:
            threads = Workers("list", _REMOTE_THREADS)
            looks = [threads.submit(partial(self._look_if_folder, name)) for name in names]
            threads.close()
            found = [look.result() for look in looks]
        return {name: folder for name, folder in zip(names, found, strict=True) if folder}

    def look(self, name: str) -> StepFolder:
        items = self.storage.list(name)
        self._report_progress()
        sizes: dict[str, dict[int, int]] = {}
        for match in filter(None, map(_SHARD.fullmatch, sorted(items))):
            sizes.setdefault(match[1], {})[int(match[2])] = items[match[0]].size
        found = StepFolder(
            shards={checkpoint: tuple(numbers) for checkpoint, numbers in sizes.items()},
            temporary=tuple(filter(_TEMPORARY.fullmatch, sorted(items))),
            linked=bool(name) and self.storage.is_link(name),
        )
        if MANIFEST not in items:
            self._parsed.pop(name, None)
        else:
            try:
                commit, expected = self._commit(name, items[MANIFEST])
            except FileNotFoundError:
                pass  # a live job removed it just now
            except (ValueError, OSError, NewerFormatError) as error:
                return self._with_problem(found, inside(name, MANIFEST), error)
            else:
                held = sizes.get(commit.id, {})
                wrong = tuple(number for number, size in enumerate(expected) if held.get(number, size) != size)
                found = replace(found, commit=commit, wrong_size=wrong)
        if LABELS not in items:
            return found
        try:
            return replace(found, labels=self._read_labels(name, found.commit))
        except OSError as error:
            return self._with_problem(found, inside(name, LABELS), error)

    def read_manifest(self, folder: str) -> bytes:
        """Raises ValueError for a file that damage has made huge."""
        return read_sealed(self.storage, inside(folder, MANIFEST), "distckpt", MAX_MANIFEST_BYTES)

    def remember(self, folder: str, commit: Commit, sizes: list[int]) -> None:
        """Spare the next look from parsing a manifest that was just written."""
        if item := self.storage.list(folder).get(MANIFEST):
            self._parsed[folder] = item, commit, sizes

    def remove_first_save_mark(self, folder: str, checkpoint: str) -> None:
        """After the manifest is written. One that stays goes with the next orphans."""
        with suppress(OSError):
            self.storage.remove(inside(folder, first_save_mark(checkpoint)))

    def update_labels(self, folder: str, labels: Labels) -> None:
        """Merge `labels` into the file as it is now, since another process may have changed it."""
        current = self._read_labels(folder, None)
        if current and current.id == labels.id:
            labels = merge_labels([current, labels])
        # A running job takes any temporary file for an orphan, so it may remove this one before it is renamed.
        for _ in range(_LABEL_ATTEMPTS):
            with suppress(FileNotFoundError):
                return self.storage.write(inside(folder, LABELS), [dump_labels(labels)])
        self.storage.write(inside(folder, LABELS), [dump_labels(labels)])

    def remove_manifest_of(self, folder: str, checkpoint: str) -> None:
        """Remove the manifest only if it is still this checkpoint's: a live job may be saving the step again."""
        item = self.storage.list(folder).get(MANIFEST)
        try:
            if item and self._commit(folder, item)[0].id == checkpoint:
                self.storage.remove_if_unchanged(inside(folder, MANIFEST), item.stamp)
        except FileNotFoundError:
            pass
        except ValueError as error:
            raise OSError(f"{self.storage.path(inside(folder, MANIFEST))} cannot be read: {error}") from error

    def remove_labels_of(self, folder: str, checkpoints: Collection[str]) -> None:
        """The file is read first, since it may have been written, or written for another commit, after the listing."""
        current = self._read_labels(folder, None)
        damaged_and_alone = current is None and set(self.storage.list(folder)) == {LABELS}
        if damaged_and_alone or (current and current.id in checkpoints):
            self.storage.remove(inside(folder, LABELS))

    def _look_if_folder(self, name: str) -> StepFolder | None:
        try:
            return self.look(name)
        except NotADirectoryError:
            return None
        except OSError:
            if self.storage.is_link(name):  # to nowhere that can be listed
                return None
            raise

    def _commit(self, name: str, item: Item) -> tuple[Commit, list[int]]:
        known = self._parsed.get(name)
        if not known or known[0] != item:
            known = self._parsed[name] = item, *parse_commit(self.read_manifest(name))
        return known[1:]

    def _read_labels(self, folder: str, commit: Commit | None) -> Labels | None:
        try:
            raw = read_sealed(self.storage, inside(folder, LABELS), labels_file.KIND, labels_file.MAX_LABELS_BYTES)
            return parse_labels(raw)
        except FileNotFoundError:
            return None
        except (ValueError, OSError, NewerFormatError) as error:
            if isinstance(error, OSError) and not is_damage(error, self.storage.remote):
                raise
            return Labels.for_damaged_file(commit) if commit else None

    def _with_problem(self, found: StepFolder, file: str, error: Exception) -> StepFolder:
        damaged = isinstance(error, ValueError) or is_damage(error, self.storage.remote)
        return replace(found, problem=f"{self.storage.path(file)} cannot be read: {error}", fatal=not damaged)
