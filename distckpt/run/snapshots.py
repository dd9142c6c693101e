"""Snapshots at rest, in memory or in the run folder: which there are, which may be resumed, and removing them.

`RUN/.distckpt-snapshots/` holds
    TOKEN.KEEPER.token      one for each keeper that may hold snapshots of this run
    snapshot-STEP-ID/       what keepers have written: shards, a manifest and a note
    ID.ATTEMPT.raised       this attempt loaded that snapshot, and raised before it took the next
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from distckpt.comm.ranks import lowest
from distckpt.errors import UnreachableError
from distckpt.format.manifest import Commit
from distckpt.format.seal import NewerFormatError
from distckpt.format.snapshot import FOLDER_NAME, MAX_NOTE_BYTES, NOTE, SNAPSHOTS, Note, parse_note
from distckpt.run.catalog import Catalog
from distckpt.run.folder import MANIFEST, RunFolder, inside, is_damage
from distckpt.run.run import DIRECTORY, Run
from distckpt.storage import Storage

IN_MEMORY, WRITTEN = 2, 3  # tiers, after a manager's own
CRASHES = 2  # attempts that may raise after loading one snapshot, before the checkpoint is taken instead
_TOKEN = re.compile(r"([0-9a-f]{16})\.([0-9a-f]{16})\.token")
_RAISED = re.compile(r"([0-9a-f]{8})\.([0-9a-f]{16})\.raised")


@dataclass(frozen=True)
class Token:
    value: str
    keeper: str

    @property
    def file(self) -> str:
        return f"{SNAPSHOTS}/{self.value}.{self.keeper}.token"


@dataclass(frozen=True)
class Raised:
    snapshot: str
    attempt: str

    @property
    def file(self) -> str:
        return f"{SNAPSHOTS}/{self.snapshot}.{self.attempt}.raised"


@dataclass(frozen=True)
class Inventory:
    """What some folders and slots hold together. A pure table."""

    notes: list[Note]
    tokens: list[Token]
    raised: list[Raised]

    @property
    def given_up(self) -> set[str]:
        """The snapshots after which too many attempts have raised."""
        return {key for key, count in Counter(each.snapshot for each in self.raised).items() if count >= CRASHES}

    def note_of(self, snapshot: str | None) -> Note | None:
        return next((note for note in self.notes if note.id == snapshot), None)

    def current(self, catalog: Catalog) -> list[Note]:
        """The snapshots that have their token and follow the newest of the commits in `catalog`, newest first."""
        tokens = {token.value for token in self.tokens}
        notes = (note for note in self.notes if note.token in tokens and not is_outdated(note, catalog))
        return sorted(notes, key=lambda note: (note.number, note.id), reverse=True)


def commit_before(note: Note, catalog: Catalog) -> Commit | None:
    """The newest commit, less those that the snapshot's job knew to be lost."""
    return next((commit for commit in reversed(catalog.all_commits) if commit.id not in note.lost), None)


def is_outdated(note: Note, catalog: Catalog) -> bool:
    newest = commit_before(note, catalog)
    if newest is None:
        return note.last_commit is not None
    return newest.id == note.id or newest.id not in (note.last_commit, note.owed)


def owed_save(note: Note, catalog: Catalog) -> str | None:
    """The snapshot that must be committed before this one is resumed."""
    return None if note.owed in catalog.folders else note.owed


def tokens_in(storage: Storage) -> list[Token]:
    return [Token(*found.groups()) for found in map(_TOKEN.fullmatch, sorted(storage.list(SNAPSHOTS))) if found]


def _items_in(storage: Storage) -> Iterator[Note | Token | Raised]:
    for name in sorted(storage.list(SNAPSHOTS)):
        if found := _TOKEN.fullmatch(name):
            yield Token(*found.groups())
        elif found := _RAISED.fullmatch(name):
            yield Raised(*found.groups())
        elif FOLDER_NAME.fullmatch(name):
            try:
                yield parse_note(storage.read(f"{SNAPSHOTS}/{name}/{NOTE}", MAX_NOTE_BYTES))
            except (ValueError, NewerFormatError):
                pass  # a snapshot that is torn is passed over
            except OSError as error:
                if not is_damage(error, storage.remote):
                    raise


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
    return Inventory(found.distinct(Note), found.distinct(Token), found.distinct(Raised))


def with_snapshots(run: Run, catalog: Catalog, notes: Collection[Note]) -> Catalog:
    """Collective. `catalog`, which is of the checkpoints, with the files of these snapshots."""
    found = snapshot_tiers(run).survey_folders([note.folder for note in notes], every_host=True)
    return Catalog([*catalog.listings, *found.listings[len(catalog.listings) :]], catalog.labels)


def whole_commit(note: Note | None, catalog: Catalog) -> Commit | None:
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

    def resumable(self) -> list[Note]:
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


def written_steps(storage: Storage) -> list[int]:
    """By the names of their folders alone."""
    return [int(name.split("-")[1]) for name in storage.list(SNAPSHOTS) if FOLDER_NAME.fullmatch(name)]


def remove_snapshot(storage: Storage, folder: str) -> None:
    for file in sorted(storage.list(folder), key=lambda file: file != MANIFEST):
        storage.remove(inside(folder, file))
    storage.remove_folder(folder)


def remove_written(storage: Storage, spared: Collection[str] = ()) -> None:
    """Remove the written snapshots but those in `spared`, with what is said of them. Not collective."""
    for name in sorted(storage.list(SNAPSHOTS)):
        if (found := FOLDER_NAME.fullmatch(name)) and found[1] not in spared:
            remove_snapshot(storage, inside(SNAPSHOTS, name))
        elif (found := _RAISED.fullmatch(name)) and found[1] not in spared:
            storage.remove(inside(SNAPSHOTS, name))


def remove_tokens(storage: Storage, spared: Collection[Token] = ()) -> None:
    """Not collective. Also removes what a killed writer has left of a token, and the folder if it is empty then."""
    kept = {token.file for token in spared}
    for name in sorted(storage.list(SNAPSHOTS)):
        if (_TOKEN.match(name) or name.endswith(".tmp")) and inside(SNAPSHOTS, name) not in kept:
            storage.remove(inside(SNAPSHOTS, name))
    storage.remove_folder(SNAPSHOTS)


def withdraw(storage: Storage, keeper: str) -> None:
    """A keeper has nothing left to keep. Without any token, nothing else counts either."""
    own = [token for token in tokens_in(storage) if token.keeper == keeper]
    for token in own:
        storage.remove(token.file)
    if own and not tokens_in(storage):
        raised = [item for item in _items_in(storage) if isinstance(item, Raised)]
        remove_written(storage, Inventory([], [], raised).given_up)
        remove_tokens(storage)


def drop_outdated(storage: Storage, *, with_tokens: bool) -> None:
    """After a job's first commit, which is newer than whatever keepers have written. Not collective."""
    if storage.list(SNAPSHOTS):
        remove_written(storage)
        if with_tokens:
            remove_tokens(storage)
