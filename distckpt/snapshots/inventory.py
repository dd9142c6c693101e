"""Snapshots at rest, in memory or in the run folder: which there are, which may be resumed, and removing them.

`docs/format.md` lists the files.
"""

import errno
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from distckpt.comm.ranks import lowest
from distckpt.errors import UnreachableError
from distckpt.format.manifest import Commit
from distckpt.format.seal import NewerFormatError
from distckpt.format.snapshot import FOLDER_NAME, MAX_NOTE_BYTES, NOTE, SNAPSHOTS, SnapshotNote, parse_note
from distckpt.run.catalog import Catalog
from distckpt.run.folder import MANIFEST, RunFolder, inside, is_damage
from distckpt.run.run import DIRECTORY, Run
from distckpt.storage import Item, Storage

IN_MEMORY, WRITTEN = 2, 3  # tiers, after a manager's own
# A snapshot is given up after this many attempts have raised on it, or this many have ended on it in any way. The
# second takes more, since an abort cannot be told from a kill that has nothing to do with the snapshot.
MOST_RAISED, MOST_DIED = 2, 3
RAISED, BEGAN = "raised", "began"
_TOKEN = re.compile(r"([0-9a-f]{16})\.([0-9a-f]{16})\.(token|held)")
_SIGN = re.compile(r"snapshots-[0-9a-f]{16}\.distckpt")
_MARK = re.compile(rf"([0-9a-f]{{8}})\.([0-9a-f]{{16}})\.({RAISED}|{BEGAN})")
_FAILED = re.compile(r"[0-9a-f]{16}\.failed")
_SMALL_FILE_BYTES = 4096
_ODD_FILE = errno.EFBIG, errno.EINVAL, errno.ENOTDIR, errno.ELOOP, errno.ENXIO  # too large, or no regular file


@dataclass(frozen=True)
class Token:
    """Says that a keeper may hold snapshots of this run, and that those with its value count."""

    value: str
    keeper: str
    needs_sign: bool = True  # not those that the first release with snapshots wrote

    @property
    def file(self) -> str:
        return f"{SNAPSHOTS}/{self.value}.{self.keeper}.{'held' if self.needs_sign else 'token'}"

    @property
    def sign(self) -> str:
        """A file that is not hidden, so that `rm -rf run/*` does away with the snapshots too."""
        return f"snapshots-{self.value}.distckpt"


@dataclass(frozen=True)
class Mark:
    """An attempt has loaded a snapshot, and has then RAISED before its next, or BEGAN a step and not completed it."""

    snapshot: str
    attempt: str
    kind: str

    @property
    def file(self) -> str:
        return f"{SNAPSHOTS}/{self.snapshot}.{self.attempt}.{self.kind}"


@dataclass(frozen=True)
class FailedWrite:
    reason: str


@dataclass(frozen=True)
class Inventory:
    """What some folders and slots hold together. A pure table."""

    notes: list[SnapshotNote]
    tokens: list[Token]
    marks: list[Mark]
    failures: list[FailedWrite]

    @property
    def given_up(self) -> set[str]:
        return _given_up(self.marks)

    def note_of(self, snapshot: str | None) -> SnapshotNote | None:
        return next((note for note in self.notes if note.id == snapshot), None)

    def current(self, catalog: Catalog) -> list[SnapshotNote]:
        """The snapshots that have their token and follow the newest of the commits in `catalog`, newest first."""
        tokens = {token.value for token in self.tokens}
        notes = (note for note in self.notes if note.token in tokens and not is_outdated(note, catalog))
        return sorted(notes, key=lambda note: (note.number, note.id), reverse=True)


def commit_before(note: SnapshotNote, catalog: Catalog) -> Commit | None:
    """The newest commit, less those that have diverged, and those that the snapshot's job knew to be lost."""
    sound = (commit for commit in reversed(catalog.all_commits) if not commit.diverged)
    return next((commit for commit in sound if commit.id not in note.lost), None)


def is_outdated(note: SnapshotNote, catalog: Catalog) -> bool:
    if note.rollback < catalog.heeded_rollback:
        return True
    newest = commit_before(note, catalog)
    if newest is None:
        return note.last_commit is not None
    return newest.id == note.id or newest.id not in (note.last_commit, note.owed)


def owed_save(note: SnapshotNote, catalog: Catalog) -> str | None:
    """The snapshot that must be committed before this one is resumed."""
    return None if note.owed in catalog.folders else note.owed


def tokens_in(storage: Storage) -> list[Token]:
    """Those that count."""
    tokens = _token_files(storage)
    signs = {sign for sign in {each.sign for each in tokens} if _read(storage, sign, _SMALL_FILE_BYTES) is not None}
    return [token for token in tokens if token.sign in signs or not token.needs_sign]


def write_token(storage: Storage, token: Token) -> None:
    storage.write(token.sign, [b""])
    storage.write(token.file, [b""])


def marks_in(storage: Storage) -> list[Mark]:
    return [Mark(*found.groups()) for found in map(_MARK.fullmatch, _files_in(storage)) if found]


def report_failure(storage: Storage, keeper: str, reason: str) -> None:
    """A keeper's job has ended, so only the next one can be told. On a full disk there may be room for a name only."""
    for text in (reason.encode(errors="replace")[:_SMALL_FILE_BYTES], b""):
        with suppress(OSError):
            return storage.write(f"{SNAPSHOTS}/{keeper}.failed", [text])


def _files_in(storage: Storage, folder: str = SNAPSHOTS) -> list[str]:
    return sorted(name for name, item in _listing(storage, folder).items() if not item.is_folder)


def _listing(storage: Storage, folder: str = SNAPSHOTS) -> dict[str, Item]:
    try:
        return storage.list(folder)
    except NotADirectoryError:
        return {}


def _snapshot_folders(storage: Storage) -> dict[str, str]:
    """By the snapshot's id."""
    names = sorted(name for name, item in _listing(storage).items() if item.is_folder)
    return {found[1]: inside(SNAPSHOTS, found[0]) for found in map(FOLDER_NAME.fullmatch, names) if found}


def _token_files(storage: Storage) -> list[Token]:
    matches = map(_TOKEN.fullmatch, _files_in(storage))
    return [Token(found[1], found[2], needs_sign=found[3] == "held") for found in matches if found]


def _given_up(marks: Collection[Mark]) -> set[str]:
    raised = Counter(mark.snapshot for mark in marks if mark.kind == RAISED)
    died = Counter(snapshot for snapshot, _ in {(mark.snapshot, mark.attempt) for mark in marks})
    return {key for key in died if raised[key] >= MOST_RAISED or died[key] >= MOST_DIED}


def _read(storage: Storage, name: str, limit: int) -> bytes | None:
    """None if the file is lost, or is something that distckpt did not write."""
    try:
        return storage.read(name, limit)
    except OSError as error:
        if is_damage(error, storage.remote) or error.errno in _ODD_FILE:
            return None
        raise


def _items_in(storage: Storage) -> Iterator[SnapshotNote | Token | Mark | FailedWrite]:
    yield from tokens_in(storage)
    yield from marks_in(storage)
    for name in filter(_FAILED.fullmatch, _files_in(storage)):
        reason = _read(storage, inside(SNAPSHOTS, name), _SMALL_FILE_BYTES) or b"the disk was full"
        yield FailedWrite(reason.decode(errors="replace"))
    for folder in _snapshot_folders(storage).values():
        with suppress(ValueError, NewerFormatError):  # a snapshot that is torn is passed over
            yield parse_note(_read(storage, inside(folder, NOTE), MAX_NOTE_BYTES) or b"")


def with_written_tier(run: Run) -> Run:
    """The run with each place of its directory once more, as a place of written snapshots."""
    first = len(run.places)
    numbers = run.only(DIRECTORY).place_numbers
    places = [replace(run.places[index], disk=first + run.places[index].disk, tier=WRITTEN) for index in numbers]
    folders = {first + index: RunFolder(run.folders[index].storage) for index in numbers if index in run.folders}
    return Run(run.group, (*run.places, *places), {**run.folders, **folders}, run.tiers | {WRITTEN})


def snapshot_tiers(run: Run) -> Run:
    return replace(run, tiers=run.tiers & {IN_MEMORY, WRITTEN})


def take_inventory(run: Run) -> Inventory:
    """Collective. One rank looks at each place in the tiers of snapshots."""
    led = [index for index in snapshot_tiers(run).place_numbers if lowest(run.places[index].ranks) == run.group.rank]

    def look() -> list[object]:
        try:
            return [item for index in led for item in _items_in(run.folders[index].storage)]
        except OSError as error:
            raise UnreachableError(f"cannot list the snapshots in {run.where}: {error}") from error

    found = run.group.all_gather("list the snapshots", lambda: run.group.with_timeout(look))
    return Inventory(
        found.distinct(SnapshotNote), found.distinct(Token), found.distinct(Mark), found.distinct(FailedWrite)
    )


def with_snapshots(run: Run, catalog: Catalog, notes: Collection[SnapshotNote]) -> Catalog:
    """Collective. `catalog`, which is of the checkpoints, with the files of these snapshots."""
    found = snapshot_tiers(run).survey_folders([note.folder for note in notes], every_host=True)
    return Catalog([*catalog.listings, *found.listings[len(catalog.listings) :]], catalog.labels)


def whole_commit(note: SnapshotNote | None, catalog: Catalog) -> Commit | None:
    """What the snapshot's manifest says, if `catalog` has that and all its shards."""
    commit = next((commit for commit in catalog.all_commits if note and commit.id == note.id), None)
    return commit if commit and catalog.is_whole(commit) else None


@dataclass(frozen=True)
class Survey:
    """The snapshots that follow a run's checkpoints."""

    inventory: Inventory
    checkpoints: Catalog
    files: Catalog  # of the checkpoints and those snapshots

    @staticmethod
    def of(run: Run, inventory: Inventory, checkpoints: Catalog) -> "Survey":
        """Collective."""
        return Survey(inventory, checkpoints, with_snapshots(run, checkpoints, inventory.current(checkpoints)))

    def resumable(self) -> list[SnapshotNote]:
        """Those that have all their files, as has any save that they owe. Newest first."""
        return [
            note
            for note in self.inventory.current(self.checkpoints)
            if whole_commit(note, self.files)
            and (not owed_save(note, self.checkpoints) or whole_commit(self.inventory.note_of(note.owed), self.files))
        ]


def survey_written(run: Run, checkpoints: Catalog) -> tuple[Run, Survey]:
    """Collective. The snapshots that keepers have written, and the run in which they are a tier."""
    run = with_written_tier(run)
    return run, Survey.of(run, take_inventory(run), checkpoints)


def has_written(storage: Storage) -> bool:
    return bool(_snapshot_folders(storage))


def remove_snapshot(storage: Storage, folder: str) -> None:
    for file in sorted(_files_in(storage, folder), key=lambda file: file != MANIFEST):
        storage.remove(inside(folder, file))
    storage.remove_folder(folder)


def remove_written(storage: Storage, spared: Collection[str] = ()) -> bool:
    """Remove the written snapshots but those in `spared`, with their marks. Says if there were any. Not collective."""
    folders = [folder for key, folder in _snapshot_folders(storage).items() if key not in spared]
    for folder in folders:
        remove_snapshot(storage, folder)
    for mark in marks_in(storage):
        if mark.snapshot not in spared:
            storage.remove(mark.file)
    return bool(folders)


def remove_tokens(storage: Storage, spared: Collection[Token] = ()) -> None:
    """Not collective. Also removes reports of failures, temporary files, and the folder if it is empty then."""
    kept = {name for token in spared for name in (token.file, token.sign)}
    hidden = [name for name in _files_in(storage) if name.endswith((".token", ".held", ".failed", ".tmp"))]
    for name in (*filter(_SIGN.match, sorted(storage.names())), *(inside(SNAPSHOTS, name) for name in hidden)):
        if name not in kept:
            storage.remove(name)
    storage.remove_folder(SNAPSHOTS)


def withdraw(storage: Storage, keeper: str) -> None:
    """A keeper has nothing left to keep. Without any token, nothing else counts either."""
    own = [token for token in _token_files(storage) if token.keeper == keeper]
    for token in own:
        storage.remove(token.file)
    if own and not tokens_in(storage):
        remove_written(storage, _given_up(marks_in(storage)))
        remove_tokens(storage)


def drop_outdated(storage: Storage, *, with_tokens: bool) -> None:
    """After a job's first commit, which is newer than whatever keepers have written. Not collective."""
    if _listing(storage):
        remove_written(storage)
        if with_tokens:
            remove_tokens(storage)
