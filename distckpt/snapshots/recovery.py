"""Choose the snapshot to resume, the same on every rank, and finish the save that it owes."""

import logging
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from distckpt.comm.ranks import has
from distckpt.errors import CheckpointError, CorruptCheckpointError, PeerError, UnreachableError
from distckpt.format.manifest import Commit
from distckpt.format.shard import blocks_in
from distckpt.format.slot import SlotStorage, read_contents
from distckpt.format.snapshot import SnapshotNote
from distckpt.restore.lazy import peek_entry
from distckpt.restore.load import StateLoader
from distckpt.restore.offer import OwnCheckpoint
from distckpt.restore.read import Shards
from distckpt.run.catalog import Catalog, CheckpointInfo
from distckpt.run.first_save import mark_first_save
from distckpt.run.folder import RunFolder, step_folder
from distckpt.run.lineage import Lineage
from distckpt.run.locks import commit_lock, take_directory
from distckpt.run.places import Place
from distckpt.run.replicate import Goal, replicate
from distckpt.run.run import DIRECTORY, Location, Run
from distckpt.run.select import Found, reach_other_tiers
from distckpt.run.stored import StoredCheckpoint
from distckpt.snapshots.disk import is_read_only, make_room_on_disk
from distckpt.snapshots.inventory import (
    IN_MEMORY,
    Inventory,
    Survey,
    owed_save,
    remove_written,
    take_inventory,
    tokens_in,
    whole_commit,
    with_written_tier,
)
from distckpt.snapshots.keepers import Keepers, link_to_keeper
from distckpt.snapshots.schedule import signs_of_training

log = logging.getLogger("distckpt")


@dataclass(frozen=True)
class Recovered:
    """A snapshot that has been read."""

    note: SnapshotNote
    commit: Commit
    info: CheckpointInfo
    checkpoints: Found[None]  # with the commit that the snapshot continues
    copied: str  # the snapshot to retain against the loss of a node
    has_finished_save: bool
    from_memory: bool  # the launcher that it was taken under is still running
    result: Any


@dataclass(frozen=True)
class _Sight:
    has_token: bool
    has_trained: bool


class Recovery:
    """Looks for snapshots in the keepers' memory and in the run folder, whether or not this manager takes any.

    It belongs to the caller's thread. `resume`, `peek`, `find` and the first use of `keepers` are collective.
    """

    def __init__(
        self, run: Run, directory: Location, launcher: Callable[[], int | None], copies: int, attempt: str
    ) -> None:
        """`launcher` gives the pid of the process that restarts this rank. `copies` is for a save that is owed."""
        self.attempt = attempt
        self.given_up: set[str] = set()  # the snapshot that is left on disk to be looked into
        self._run = run
        self._directory = directory
        self._launcher = launcher
        self._copies = copies
        self.has_trained = False
        self._at_resume: tuple[set[str], list[int]] | None = None  # the entries skipped, and the signs of training
        self._has_released = False

    @cached_property
    def keepers(self) -> Keepers:
        return Keepers(self._run, self._directory, self._launcher())

    def resume(self, state: Mapping[str, object], loader: StateLoader, skip: Collection[str]) -> Recovered | None:
        """Load the snapshot that follows the last checkpoint, unless this job has been training.

        A resume with other entries to skip is the second half of the one before, whatever was done in between.
        """
        before = self._at_resume
        found = self.find(
            lambda stored: loader.load(stored.run.group, OwnCheckpoint(stored), skip, resuming=True),
            resuming=True,
            has_trained=before is not None and before[0] == set(skip) and before[1] != signs_of_training(state),
        )
        if found:
            self._at_resume = set(skip), signs_of_training(state)
        return found

    def peek(self, entry: str, default: object) -> Recovered | None:
        return self.find(lambda stored: peek_entry(stored, entry, default), resuming=False)

    def newest_commit(self) -> Commit | None:
        """Collective. Of the snapshot that a resume would take, or else the newest in the directory or the mirror."""
        if snapshot := self.find(lambda stored: None, resuming=False):
            return snapshot.commit
        return next(reversed(self._survey_checkpoints().all_commits), None)

    def training_has_begun(self) -> None:
        """From here on, a resume means going back to a checkpoint. Call it alike on all ranks."""
        self.has_trained = True

    def release_memory(self) -> None:
        """For any thread, after a commit: the slots that earlier ranks have left are outdated. Not collective."""
        if not self._has_released and sys.platform == "linux":
            self._has_released = True
            with suppress(OSError):
                link_to_keeper(self._run, self._directory, self._launcher()).free()

    def find(
        self, use: Callable[[StoredCheckpoint], object], *, resuming: bool, has_trained: bool = False
    ) -> Recovered | None:
        """Call `use` on the newest snapshot that may be resumed, and on older ones while it finds damage.

        Nothing is written unless `resuming`.
        """
        if not self._may_find_one(has_trained):
            return None
        self.keepers.await_earlier_jobs()
        with self._with_snapshot_tiers() as run:
            inventory, passed_over = take_inventory(run), set[str]()
            self.given_up = inventory.given_up
            for failure in inventory.failures if resuming else ():
                self._warn("An earlier job's last snapshot could not be written: %s", failure.reason)
            while inventory.notes:
                survey = Survey.of(run, inventory, self._survey_checkpoints())
                note = next((note for note in survey.resumable() if note.id not in passed_over), None)
                if note is None:
                    self._warn_if_incomplete(survey)
                    break
                if note.id in inventory.given_up:
                    if resuming:
                        self._give_up(note, inventory)
                    break
                try:
                    return self._read(run, survey, note, use, resuming)
                except CorruptCheckpointError as error:
                    passed_over.add(note.id)
                    self._warn("Passing over the snapshot of step %d: %s", note.step, error)
        return None

    def _may_find_one(self, has_trained: bool) -> bool:
        """Without a token there is none, and this is all that a resume spends on snapshots."""
        if self.has_trained:
            return False
        run = self._run.only(DIRECTORY)

        def look() -> list[_Sight]:
            try:
                has_token = sys.platform == "linux" and run.leads_place and bool(tokens_in(run.storage))
            except OSError as error:
                raise UnreachableError(f"cannot list {run.storage.url}: {error}") from error
            return [_Sight(has_token, has_trained)]

        sights = run.group.all_gather("look for tokens", lambda: run.group.with_timeout(look)).distinct(_Sight)
        self.has_trained = any(each.has_trained for each in sights)
        return any(each.has_token for each in sights) and not self.has_trained

    def _read(
        self, run: Run, survey: Survey, note: SnapshotNote, use: Callable[[StoredCheckpoint], object], resuming: bool
    ) -> Recovered:
        checkpoints, stored = survey.checkpoints, _fetch(run, survey, note)
        commit, parent = stored.commit, stored.commit.parent
        if parent and parent not in checkpoints.folders and note.owed not in checkpoints.folders:
            raise CorruptCheckpointError("the checkpoint that it continues is gone")
        from_memory = [any(run.places[place].tier == IN_MEMORY for place in places) for places in stored.holders]
        if all(each.diverged for each in checkpoints.commits) and not all(from_memory):
            _check_every_byte(stored)  # nothing could take the place of what a load that fails has overwritten
        owed = survey.inventory.note_of(owed_save(note, checkpoints)) if resuming else None
        has_finished_save = owed is not None and self._finish_save(_fetch(run, survey, owed), checkpoints, note)
        if has_finished_save:
            checkpoints = self._survey_checkpoints()
        continued = note.owed if note.owed in checkpoints.folders else parent
        head = next((each for each in checkpoints.all_commits if each.id == continued), None)
        whole = {each.id for each in survey.resumable()}
        return Recovered(
            note=note,
            commit=commit,
            info=run.info(survey.files, commit),
            checkpoints=Found(checkpoints, head, lost=dict.fromkeys(note.lost, "")),
            copied=next((key for key in note.retained if key in whole), note.id),
            has_finished_save=has_finished_save,
            from_memory=any(from_memory),
            result=use(stored),
        )

    def _finish_save(self, stored: StoredCheckpoint, checkpoints: Catalog, newest: SnapshotNote) -> bool:
        """False if the run is read-only. The save then stays owed, to a job that can write."""
        step, directory = stored.commit.step, self._run.only(DIRECTORY)
        lineage = Lineage(stored.commit.run).resumed(checkpoints, None)
        goal = Goal(DIRECTORY, self._copies, folder=step_folder(step))
        commit = partial(replicate, stored, goal, around_manifests=partial(commit_lock, directory))
        try:
            with take_directory(self._run, lineage, self.attempt):
                try:
                    if not checkpoints.commits:
                        mark_first_save(directory, stored.commit)
                    commit()
                except CheckpointError as error:
                    if not make_room_on_disk(directory, error, spared={stored.commit.id, newest.id}):
                        raise
                    commit()
        except (PeerError, CorruptCheckpointError):
            raise
        except CheckpointError as error:
            if is_read_only(directory, error):
                return False
            raise CheckpointError(f"cannot finish the save of step {step}, which a crash cut short: {error}") from error
        if directory.group.rank == 0:
            log.info("Finished the save of step %d, which a crash had cut short", step)
        return True

    def _give_up(self, note: SnapshotNote, inventory: Inventory) -> None:
        """It stays on disk, in place of any that was given up before. Nothing needs it there, so that may fail."""
        directory = self._run.only(DIRECTORY)
        self.given_up = {note.id}

        def make_room() -> None:
            with suppress(OSError):
                for mark in inventory.marks if directory.led_disks else ():
                    directory.storage.write(mark.file, [b""])  # every disk must know why it keeps its part
                if directory.led_disks:
                    remove_written(directory.storage, {note.id, *filter(None, [note.owed])})

        def write() -> None:
            if self.keepers.leads:
                self.keepers.link.write()

        directory.group.run_on_all("drop earlier snapshots", lambda: directory.group.with_timeout(make_room))
        directory.group.run_on_all("write the snapshot", lambda: directory.group.with_timeout(write))
        self._warn(
            "%d attempts have crashed right after resuming the snapshot of step %d, so the last checkpoint is taken "
            "instead. The snapshot stays in %s until the next save",
            len({mark.attempt for mark in inventory.marks if mark.snapshot == note.id}),
            *(note.step, directory.storage.path(note.folder)),
        )

    def _warn_if_incomplete(self, survey: Survey) -> None:
        """One without a manifest was only begun, as after any crash."""
        sealed = [note for note in survey.inventory.current(survey.checkpoints) if note.id in survey.files.folders]
        if sealed and sealed[0] not in survey.resumable():
            self._warn("Passing over the snapshot of step %d: some of its files are lost", sealed[0].step)

    def _warn(self, message: str, *arguments: object) -> None:
        if self._run.group.rank == 0:
            log.warning(message, *arguments)

    def _survey_checkpoints(self) -> Catalog:
        """A mirror that is down is no reason to pass over a snapshot that follows the directory's newest commit."""
        run = self._run
        try:
            run.group.run_on_all("reach the mirror", lambda: reach_other_tiers(run))
            catalog = run.survey()
        except UnreachableError:
            catalog = run.only(DIRECTORY).survey()
        catalog.check_readable()
        return catalog

    @contextmanager
    def _with_snapshot_tiers(self) -> Iterator[Run]:
        run = with_written_tier(self._run)
        slots = [slot for _, slot in run.group.run_on_all("fetch the slots", self.keepers.link.fetch)]
        try:
            contents = filter(None, (read_contents(slot.descriptor) for slot in slots))
            storage = SlotStorage(run.only(DIRECTORY).storage.url, contents)
            places = [
                Place(ranks, share.host, storage.url, index, shared=False, writable=False, tier=IN_MEMORY)
                for index, (share, ranks) in enumerate(self.keepers.shares, len(run.places))
            ]
            here = next(place.disk for place in places if has(place.ranks, run.group.rank))
            folders = {**run.folders, here: RunFolder(storage)}
            yield replace(run, places=(*run.places, *places), folders=folders, tiers=run.tiers | {IN_MEMORY})
        finally:
            for slot in slots:
                slot.close(free=False)


def _fetch(run: Run, survey: Survey, note: SnapshotNote) -> StoredCheckpoint:
    commit = whole_commit(note, survey.files)
    assert commit
    return StoredCheckpoint.fetch(run, survey.files, commit)


def _check_every_byte(stored: StoredCheckpoint) -> None:
    group, shards = stored.run.group, list(enumerate(stored.manifest.shards))
    own = {number: [(0, blocks_in(shard.data_size))] for number, shard in shards[group.rank :: group.world]}
    Shards(stored).read([own], lambda *_: None)
