"""Choose the snapshot to resume, the same on every rank, and finish the save that it owes."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from distckpt.checkpointer.commit import commit_lock
from distckpt.checkpointer.directory import take_directory
from distckpt.checkpointer.snapshots.keepers import Keepers
from distckpt.comm.ranks import has
from distckpt.errors import CheckpointError, CorruptCheckpointError, PeerError, UnreachableError
from distckpt.format.manifest import Commit
from distckpt.format.shard import blocks_in
from distckpt.format.slot import SlotStorage, read_contents
from distckpt.format.snapshot import Note
from distckpt.restore.read import Shards
from distckpt.run.catalog import Catalog, CheckpointInfo
from distckpt.run.folder import RunFolder, step_folder
from distckpt.run.lineage import Lineage
from distckpt.run.places import Place
from distckpt.run.replicate import Goal, replicate
from distckpt.run.run import DIRECTORY, Run
from distckpt.run.select import Found, reach_other_tiers
from distckpt.run.snapshots import (
    CRASHES,
    IN_MEMORY,
    Inventory,
    Survey,
    owed_save,
    take_inventory,
    whole_commit,
    with_written_tier,
)
from distckpt.run.stored import StoredCheckpoint

log = logging.getLogger("distckpt")


@dataclass(frozen=True)
class Recovered:
    """A snapshot that has been read."""

    note: Note
    commit: Commit
    info: CheckpointInfo
    checkpoints: Found[None]  # with the commit that the snapshot continues
    copied: str  # the snapshot to retain against the loss of a node
    has_finished_save: bool
    result: Any


class Recovery:
    """Looks for snapshots in the keepers' memory and in the run folder. For the caller's thread; all is collective."""

    def __init__(self, run: Run, keepers: Keepers, copies: int, nonce: str) -> None:
        """`copies` and `nonce` are for the save that is owed: its disks, and its lock."""
        self.given_up: set[str] = set()  # snapshots that are left on disk to be looked into
        self._run = run
        self._keepers = keepers
        self._copies = copies
        self._nonce = nonce

    def find(self, use: Callable[[StoredCheckpoint], object], *, resuming: bool) -> Recovered | None:
        """Call `use` on the newest snapshot that may be resumed, and on older ones while it finds damage.

        Nothing is written unless `resuming`.
        """
        self._keepers.await_earlier_jobs()
        with self._with_snapshot_tiers() as run:
            inventory, passed_over = take_inventory(run), set[str]()
            self.given_up = inventory.given_up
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

    def _read(
        self, run: Run, survey: Survey, note: Note, use: Callable[[StoredCheckpoint], object], resuming: bool
    ) -> Recovered:
        checkpoints, stored = survey.checkpoints, _fetch(run, survey, note)
        commit, parent = stored.commit, stored.commit.parent
        if parent and parent not in checkpoints.folders and note.owed not in checkpoints.folders:
            raise CorruptCheckpointError("the checkpoint that it continues is gone")
        from_memory = [any(run.places[place].tier == IN_MEMORY for place in places) for places in stored.holders]
        if not checkpoints.commits and not all(from_memory):
            _check_every_byte(stored)  # nothing could take the place of what a load that fails has overwritten
        owed = survey.inventory.note_of(owed_save(note, checkpoints)) if resuming else None
        if owed:
            self._finish_save(_fetch(run, survey, owed), checkpoints)
            checkpoints = self._survey_checkpoints()
        head = next((each for each in checkpoints.all_commits if each.id == (note.owed or parent)), None)
        whole = {each.id for each in survey.resumable()}
        return Recovered(
            note=note,
            commit=commit,
            info=run.info(survey.files, commit),
            checkpoints=Found(checkpoints, head, lost=dict.fromkeys(note.lost, "")),
            copied=next((key for key in note.retained if key in whole), note.id),
            has_finished_save=owed is not None,
            result=use(stored),
        )

    def _finish_save(self, stored: StoredCheckpoint, checkpoints: Catalog) -> None:
        step, directory = stored.commit.step, self._run.only(DIRECTORY)
        lineage = Lineage(stored.commit.run).resumed(checkpoints, None)
        goal = Goal(DIRECTORY, self._copies, folder=step_folder(step))
        try:
            with take_directory(self._run, lineage, self._nonce):
                replicate(stored, goal, around_manifests=partial(commit_lock, directory))
        except (PeerError, CorruptCheckpointError):
            raise
        except CheckpointError as error:
            raise CheckpointError(f"cannot finish the save of step {step}, which a crash cut short: {error}") from error
        if directory.group.rank == 0:
            log.info("Finished the save of step %d, which a crash had cut short", step)

    def _give_up(self, note: Note, inventory: Inventory) -> None:
        directory = self._run.only(DIRECTORY)

        def keep_on_disk() -> None:
            for raised in inventory.raised if directory.led_disks else ():
                directory.storage.write(raised.file, [b""])  # every disk must know why it keeps its part
            if self._keepers.leads:
                self._keepers.link.write()

        directory.group.run_on_all("write the snapshot", lambda: directory.group.with_timeout(keep_on_disk))
        self._warn(
            "%d attempts have raised an error right after resuming the snapshot of step %d, so the last checkpoint is "
            "taken instead. The snapshot stays in %s until the next save",
            *(CRASHES, note.step, directory.storage.path(note.folder)),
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
        slots = [slot for _, slot in run.group.run_on_all("fetch the slots", self._keepers.link.fetch)]
        try:
            contents = filter(None, (read_contents(slot.descriptor) for slot in slots))
            storage = SlotStorage(run.only(DIRECTORY).storage.url, contents)
            places = [
                Place(ranks, share.host, storage.url, index, shared=False, writable=False, tier=IN_MEMORY)
                for index, (share, ranks) in enumerate(self._keepers.shares, len(run.places))
            ]
            here = next(place.disk for place in places if has(place.ranks, run.group.rank))
            folders = {**run.folders, here: RunFolder(storage)}
            yield replace(run, places=(*run.places, *places), folders=folders, tiers=run.tiers | {IN_MEMORY})
        finally:
            for slot in slots:
                slot.close(free=False)


def _fetch(run: Run, survey: Survey, note: Note) -> StoredCheckpoint:
    commit = whole_commit(note, survey.files)
    assert commit
    return StoredCheckpoint.fetch(run, survey.files, commit)


def _check_every_byte(stored: StoredCheckpoint) -> None:
    group, shards = stored.run.group, list(enumerate(stored.manifest.shards))
    own = {number: [(0, blocks_in(shard.data_size))] for number, shard in shards[group.rank :: group.world]}
    Shards(stored).read([own], lambda *_: None)
