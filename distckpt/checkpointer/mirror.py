"""The mirror thread: it uploads checkpoints to a slower, safer second home, and repairs each home from the other."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from distckpt.background import Workers
from distckpt.comm import Group
from distckpt.errors import CheckpointError, CorruptCheckpointError, MirrorTakenError, PeerError
from distckpt.format.manifest import Commit
from distckpt.monitor.monitor import Monitor
from distckpt.policy import Keep, protected
from distckpt.run.catalog import Catalog
from distckpt.run.first_save import mark_first_save
from distckpt.run.folder import step_folder
from distckpt.run.garbage import collect_garbage, survey_holds
from distckpt.run.labels import sync_labels
from distckpt.run.lineage import Lineage
from distckpt.run.locks import commit_lock
from distckpt.run.replicate import Goal, needs_replication, replicate
from distckpt.run.retention import History
from distckpt.run.run import DIRECTORY, MIRROR, Run
from distckpt.run.stored import Damage, StoredCheckpoint

log = logging.getLogger("distckpt")
_IN_MIRROR = Goal(MIRROR, 1)


@dataclass(frozen=True)
class MirrorRequest:
    lineage: Lineage
    changed: frozenset[str] = frozenset()  # step folders that were written or labelled


@dataclass(frozen=True)
class _Leased:
    checkpoint: str


class UploadLeases:
    """Keeps the mirror thread and the writer thread from taking one checkpoint, one to copy it and one to delete it."""

    def __init__(self) -> None:
        self._leased: str | None = None
        self._to_delete: set[str] = set()
        self._lock = threading.Lock()

    def acquire(self, checkpoint: str) -> bool:
        """For the mirror thread. False if the checkpoint is being deleted."""
        with self._lock:
            self._leased = None if checkpoint in self._to_delete else checkpoint
            return self._leased is not None

    def release(self) -> None:
        with self._lock:
            self._leased = None

    def reserve(self, group: Group, to_delete: set[str]) -> set[str]:
        """Collective, for the writer thread. Returns the checkpoints that are leased on any rank, and so must stay."""
        with self._lock:
            self._to_delete = to_delete - {self._leased}
            leased = [_Leased(self._leased)] if self._leased else []
        return {each.checkpoint for each in group.all_gather("uploads in flight", lambda: leased).distinct(_Leased)}


class Mirror:
    """Works in rounds. Each looks at both homes and closes the gap, so the next one makes up for one that failed.

    All ranks make the same requests in the same order. The private methods, and the fields that they change, belong to
    the mirror thread.
    """

    def __init__(self, run: Run, keep: Keep | None, copies: int, monitor: Monitor) -> None:
        self.leases = UploadLeases()
        self.upload_seconds: float | None = None  # of the last upload
        self.refusal: CheckpointError | None = None  # why no upload will ever work. The caller's thread raises it.
        self._run = run
        self._remote = run.only(MIRROR)
        self._keep = keep
        self._monitor = monitor
        self._on_disks = Goal(DIRECTORY, copies)
        self._thread = Workers("mirror")
        self._requests: deque[MirrorRequest] = deque()
        self._last_round: Future[None] = self._thread.last
        self._history = History()
        self._changed: set[str] = set()  # since the last round that went well
        self._damaged: dict[str, Damage] = {}  # by checkpoint, until it is repaired
        self._rotten: set[str] = set()  # checkpoints with a shard that has no good copy anywhere
        self._trouble: type[CheckpointError] | None = None  # each kind is warned about once, not at every save
        run.group.begin("the upload to the mirror")

    @property
    def last_round(self) -> "Future[None]":
        return self._last_round

    def request(self, request: MirrorRequest) -> "Future[None]":
        self._requests.append(request)
        self._last_round = self._thread.submit(self._round)
        return self._last_round

    def restart(self, lineage: Lineage, damaged: Damage, *, has_new_labels: bool) -> None:
        """After a resume. `damaged` is what reading the head has found, and is repaired now."""
        self._thread.submit(partial(self._restart, lineage, dict(damaged)))
        if damaged or has_new_labels:
            self.request(MirrorRequest(lineage))

    def check_soon(self, lineage: Lineage) -> None:
        """For a job that has not resumed, and so has not seen the mirror: it may hold another run."""
        self._thread.submit(partial(self._check, lineage))

    def raise_refusal(self) -> None:
        if self.refusal:
            raise self.refusal

    def clear_error(self) -> None:
        """The last round's failure has been reported, and is not to change how the process ends."""
        self._last_round = self._thread.submit(lambda: None)

    def close(self) -> None:
        self._thread.close()

    def _restart(self, lineage: Lineage, damaged: Damage) -> None:
        self._history, self.refusal = History(), None
        if lineage.head and damaged:
            self._damaged[lineage.head.id] = damaged

    def _check(self, lineage: Lineage) -> None:
        """Any other failure is left for the first upload to report."""
        try:
            lineage.check_mirror(self._remote.survey(), self._remote.storage.url)
        except MirrorTakenError as error:
            self.refusal = error

    def _round(self) -> None:
        request, group = self._requests.popleft(), self._run.group
        self._changed |= request.changed
        if not group.on_any_rank("is this the last request", lambda: not self._requests):
            return  # a later round will see everything that this one would
        try:
            self._close_gap(request.lineage)
        except PeerError:
            raise
        except CheckpointError as error:
            message = f"the mirror {self._remote.storage.url} is behind: {error}"
            if isinstance(error, MirrorTakenError):
                self.refusal = error
            elif type(error) is not self._trouble and group.rank == 0:
                log.warning("Training goes on, but %s", message)
            self._trouble = type(error)
            raise CheckpointError(message) from error
        finally:
            self.leases.release()
        self._trouble = self.refusal = None
        self._changed.clear()

    def _close_gap(self, lineage: Lineage) -> None:
        of_head = [step_folder(lineage.head.step)] if lineage.head else []
        unchanged = self._history.unchanged(but=[*self._changed, *of_head])
        catalog = self._run.survey_changes(unchanged)
        if self._run.disks != self._run.place_numbers:
            # All hosts of a shared filesystem take part in the upload, each with the files that it sees.
            catalog = catalog.extended(self._run.survey_folders(of_head, every_host=True))
        catalog = self._run.completed(catalog)
        # A job that has only resumed may be an evaluator. The files in both homes may then be a live job's.
        if not lineage.has_saved and not lineage.known.issuperset(catalog.folders):
            return
        in_mirror = catalog.only(self._remote.place_numbers)
        lineage.check_mirror(in_mirror, self._remote.storage.url)

        # A commit on the disks that the lineage does not know yet has a round of its own coming.
        later = [each for each in catalog.commits if each.id not in lineage.known and each.id not in in_mirror.folders]
        ours = [each for each in catalog.commits if each.run == lineage.run and each.id not in lineage.lost]
        ours = [commit for commit in ours if commit not in later and not commit.diverged]
        due = {*protected(self._keep, ours), len(ours) - 1}
        failures = {}
        for index in reversed(range(len(ours))):
            commit = ours[index]
            was_uploaded = commit.id in in_mirror.folders or self._lost_manifest(catalog, commit, MIRROR)
            if (index in due or was_uploaded) and commit.id not in self._rotten:
                try:
                    self._synchronize(catalog, commit, lineage, unchanged)
                except CorruptCheckpointError as error:
                    failures[commit.id] = commit, error  # the others can still go up
        self.leases.release()

        holds = survey_holds(self._run, self._keep)
        catalog = self._run.survey_folders(catalog.names)
        sync_labels(self._remote, catalog)
        head = lineage.head if lineage.has_saved else None
        # Only a later commit excuses the lack of the newest.
        is_excused = head and (later or head.diverged or _is_replaced(catalog, head))
        lacking = head and not (is_excused or self._is_whole_in_mirror(catalog, head))
        if head and lacking and not self._run.group.on_any_rank("is a commit waiting", lambda: bool(self._requests)):
            vanished = CorruptCheckpointError(f"files of step {head.step} are damaged, or have vanished from the disks")
            raise failures[head.id][1] if head.id in failures else vanished
        for commit, reason in failures.values():
            self._rotten.add(commit.id)
            if self._run.group.rank == 0 and commit.id in catalog.folders:
                log.warning("Step %d is damaged, and cannot be mirrored or repaired: %s", commit.step, reason)
        if head:
            self._history = collect_garbage(
                self._run, MIRROR, catalog, lineage=lineage, keep=self._keep, history=self._history, holds=holds
            )

    def _synchronize(self, catalog: Catalog, commit: Commit, lineage: Lineage, unchanged: frozenset[str]) -> None:
        """Make the mirror's copy whole, and repair the directory's from it. Raises if a shard has no good copy."""
        run, damaged = self._run, self._damaged.get(commit.id, {})
        on_disks = any(run.places[place].tier == DIRECTORY for place in catalog.manifest_holders(commit))
        to_upload = on_disks and needs_replication(run, catalog, commit, _IN_MIRROR, damaged)
        if on_disks:
            to_repair = self._lacks_locally(catalog, commit, damaged)
        else:
            to_repair = self._lost_manifest(catalog, commit, DIRECTORY) and catalog.is_whole(commit)
        if not (to_upload or to_repair):
            return
        if run.group.on_any_rank("lease the checkpoint", lambda: not self.leases.acquire(commit.id)):
            return  # retention took it, so a newer one is on its way
        try:
            stored = StoredCheckpoint.fetch(run, catalog, commit)
        except CorruptCheckpointError:
            return  # retention took it, or its step was saved again
        found: Damage = {}
        if to_upload:
            began = time.monotonic()
            if not unchanged and not catalog.only(self._remote.place_numbers).all_commits:
                mark_first_save(self._remote, commit)
            guard = partial(self._no_foreign_commit, lineage, unchanged)
            meter, alone = self._monitor.uploading, run.group.world == 1  # it counts this rank's bytes
            with meter.measuring(f"Uploading step {commit.step}", commit.nbytes if alone else None):
                found = replicate(stored, _IN_MIRROR, damaged, on_bytes=meter.add, around_manifests=guard).damaged
            self.upload_seconds = time.monotonic() - began
            self._monitor.emit("mirrored", commit.step, mirror=self._remote.storage.url, seconds=self.upload_seconds)
        if found or to_repair:
            self._repair_locally(stored, damaged | found)
        self._damaged.pop(commit.id, None)

    def _lacks_locally(self, catalog: Catalog, commit: Commit, damaged: Damage) -> bool:
        """Whether a shard is good only in the mirror. The writer thread repairs what one disk can give to another.

        What went with a lost node is not fetched again: the next checkpoint makes up for it.
        """
        places = self._run.places
        disks_with_manifest = {places[place].disk for place in catalog.manifest_holders(commit)}
        node_was_lost = not disks_with_manifest.issuperset(self._run.only(DIRECTORY).disks)
        if node_was_lost and not (damaged or catalog.wrong_sizes(commit)):
            return False
        return all(catalog.holders(commit)) and any(
            not any(places[place].tier == DIRECTORY and (number, place) not in damaged for place in holders)
            for number, holders in enumerate(catalog.holders(commit))
        )

    def _lost_manifest(self, catalog: Catalog, commit: Commit, tier: int) -> bool:
        """Whether the tier has shards of the commit beside a damaged manifest."""
        folders = [catalog.listings[disk].get(catalog.folders[commit.id]) for disk in self._run.only(tier).disks]
        return any(each and each.problem and not each.fatal and commit.id in each.shards for each in folders)

    def _repair_locally(self, stored: StoredCheckpoint, damaged: Damage) -> None:
        try:
            done = replicate(stored, self._on_disks, damaged)
            self._monitor.emit("repaired", stored.commit.step, shards=done.shards, manifests=done.manifests)
        except PeerError:
            raise
        except CheckpointError as error:
            log.warning("Could not repair step %d from the mirror: %s", stored.commit.step, error)

    @contextmanager
    def _no_foreign_commit(self, lineage: Lineage, unchanged: frozenset[str]) -> Iterator[None]:
        """An upload takes long, and another job may have committed to the mirror meanwhile."""
        with commit_lock(self._remote):
            lineage.check_mirror(self._remote.survey_changes(unchanged), self._remote.storage.url)
            yield

    def _is_whole_in_mirror(self, catalog: Catalog, commit: Commit) -> bool:
        in_mirror = catalog.only(self._remote.place_numbers)
        return commit.id in in_mirror.folders and in_mirror.is_whole(commit)


def _is_replaced(catalog: Catalog, commit: Commit) -> bool:
    return catalog.latest.get((commit.run, commit.step), commit).id != commit.id
