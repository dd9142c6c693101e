"""The writer thread: it writes and commits each save, and in between collects garbage and repairs checkpoints."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from distckpt.background import Workers
from distckpt.checkpointer.commit import commit_checkpoint
from distckpt.checkpointer.mirror import Mirror, MirrorRequest
from distckpt.checkpointer.pending import Committed, SaveStats
from distckpt.errors import CheckpointError, DivergedError, InterruptedSaveError, PeerError
from distckpt.format.manifest import Commit
from distckpt.monitor.monitor import Monitor
from distckpt.policy import Keep
from distckpt.run.catalog import Catalog
from distckpt.run.first_save import mark_first_save
from distckpt.run.folder import step_folder
from distckpt.run.garbage import collect_garbage, delete_orphans, survey_holds
from distckpt.run.labels import MetricsByStep, merged, relabeled, sync_labels, with_lag, write_labels
from distckpt.run.lineage import Lineage
from distckpt.run.replicate import Goal, needs_replication, replicate
from distckpt.run.retention import History, expired
from distckpt.run.run import DIRECTORY, Run
from distckpt.run.stored import Damage, StoredCheckpoint
from distckpt.save.shards import Draft
from distckpt.save.write import ShardWriter, Written
from distckpt.snapshots.disk import make_room_on_disk
from distckpt.snapshots.inventory import drop_outdated

log = logging.getLogger("distckpt")


@dataclass(frozen=True)
class SaveTask:
    draft: Draft
    lineage: Lineage  # in which the draft's id and sequence number are already taken
    recorded: MetricsByStep  # for earlier steps
    called: float  # a `time.perf_counter()`
    stats: SaveStats
    outcome: "Future[Committed]"  # set at the commit, before the work that follows it


class WriterThread:
    """Runs tasks in the order given. Each is collective, so all ranks must give the same ones.

    The public methods are for the caller's thread. The other methods, and the fields that change, belong to the writer
    thread. A save outranks garbage collection and repair, which yield to it between checkpoints.
    """

    def __init__(
        self,
        run: Run,
        keep: Keep | None,
        copies: int,
        mirror: Mirror | None,
        check_ranks: Callable[[], None],
        monitor: Monitor,
    ) -> None:
        self.last_to_commit: Future[Committed] | None = None  # the last save whose shards were all written
        self.save_is_waiting = threading.Event()  # set by the caller's thread
        self.job_is_stopping = threading.Event()  # likewise: no repair begins any more
        self._caller_is_waiting = threading.Event()
        self._run = run
        self._keep = keep
        self._goal = Goal(DIRECTORY, copies)
        self._mirror = mirror
        self._check_ranks = check_ranks
        self._monitor = monitor
        self._thread = Workers("writer")
        self._shards = ShardWriter(run, copies, monitor.writing)
        self._history = History()
        self._has_committed = False
        self._garbage_is_left = False  # its collection has yielded to a save
        self._unrecorded: MetricsByStep = {}  # from all ranks, and not yet on disk
        self._to_repair: deque[tuple[Commit, Damage]] = deque()

    @property
    def last_task(self) -> "Future[object]":
        return self._thread.last

    def start_save(self, task: SaveTask) -> None:
        self._thread.submit(partial(self._save, task))

    def start_repairs(self, catalog: Catalog, lineage: Lineage, damaged: Damage) -> None:
        """After a resume. `damaged` is what reading the head has found."""
        self._thread.submit(partial(self._plan_repairs, catalog, lineage, damaged))

    def catch_up(self, lineage: Lineage, recorded: MetricsByStep, *, repairs: bool) -> "Future[CheckpointError | None]":
        """Record these metrics, and finish what has yielded. The result is the failure to record them, if any."""
        return self._thread.submit(partial(self._catch_up, lineage, recorded, repairs))

    def collect_garbage(self, lineage: Lineage, recorded: MetricsByStep | None = None) -> None:
        """These metrics are recorded first, since they may decide what is kept."""
        self._thread.submit(partial(self._collect_garbage, lineage, recorded or {}))

    def continue_repairs(self) -> None:
        self._thread.submit(self._repair)

    @contextmanager
    def repairs_held_back(self) -> Iterator[None]:
        """While the caller waits for something else, no repair begins."""
        self._caller_is_waiting.set()
        try:
            yield
        finally:
            self._caller_is_waiting.clear()

    def record_alone(self, lineage: Lineage, recorded: MetricsByStep) -> "Future[None]":
        """Not collective. Labels on any one disk count, so a rank's last metrics need no other rank."""
        return self._thread.submit(partial(self._record_alone, lineage, recorded))

    def close(self) -> None:
        self._thread.close()
        self._shards.close()

    def _save(self, task: SaveTask) -> None:
        self.save_is_waiting.clear()
        began, step, run = time.perf_counter(), task.draft.commit.step, self._run
        run.group.begin(f"the save of step {step}")
        self._unrecorded = merged(self._unrecorded, task.recorded)
        try:
            written = self._write(task)
            self._record_before_commit(task.lineage, step)
            unchanged = self._history.unchanged(but=[step_folder(step)])
            self.last_to_commit = task.outcome
            commit, before = commit_checkpoint(run, written, task.lineage, unchanged, self._check_ranks)
        except DivergedError as error:  # its step has a sound checkpoint, which stays
            self._monitor.diverged(error)
            task.outcome.set_exception(error)
            return
        except BaseException as error:  # whatever it is, the caller is waiting for the outcome
            self._fail(task, error)
            return
        self._succeed(task, commit, began, written.shards.divergence)

        if not self._has_committed and not commit.diverged and run.led_disks:
            with suppress(OSError):  # they are never resumed, and the next job tries again
                drop_outdated(run.storage, with_tokens=not task.draft.from_snapshot)
        self._has_committed |= not commit.diverged
        lineage = task.lineage.committed(commit)
        changed = frozenset(map(step_folder, [step, *self._unrecorded]))
        reached = task.lineage.head.step if task.lineage.head else 0
        self._maintain(lineage, lambda: run.completed(run.survey_folders(before.names | changed)), reached)
        if self._mirror and not commit.diverged:
            self._mirror.request(MirrorRequest(lineage, changed))
        self._repair()

    def _write(self, task: SaveTask) -> Written:
        draft, numbered = task.draft, self._shards.number(task.draft)

        def write() -> Written:
            if task.lineage.is_first_save:
                mark_first_save(self._run, draft.commit)
            return self._shards.write(numbered)

        try:
            return write()
        except CheckpointError as error:
            if self._has_committed or not make_room_on_disk(self._run, error) or draft.is_streamed:
                raise
        return write()

    def _record_before_commit(self, lineage: Lineage, saving: int) -> None:
        """The commit outdates the snapshots that carry these metrics. A failure is left for `_maintain` to report."""
        recorded = {step: metrics for step, metrics in self._unrecorded.items() if step != saving}
        if not recorded:
            return
        try:
            catalog = self._run.survey_folders(list(map(step_folder, recorded)))
            sync_labels(self._run, relabeled(catalog, lineage.run, None, recorded))
        except PeerError:
            raise
        except CheckpointError as error:
            log.debug("Could not record the metrics of steps %s: %s", sorted(recorded), error)

    def _succeed(self, task: SaveTask, commit: Commit, began: float, divergence: DivergedError | None) -> None:
        ended, stats, path = time.perf_counter(), task.stats, self._run.storage.path(step_folder(commit.step))
        stats.write_seconds, stats.total_seconds, stats.nbytes = ended - began, ended - task.called, commit.nbytes
        try:  # the event comes first, so that whoever has the result finds it in the stats
            if divergence:
                self._monitor.diverged(divergence)
                return
            self._monitor.emit(
                "saved",
                commit.step,
                path=path,
                nbytes=commit.nbytes,
                stall_seconds=stats.stall_seconds or stats.total_seconds,  # `save` may not have returned yet
                durable_seconds=stats.total_seconds,
            )
        finally:
            task.outcome.set_result(Committed(commit, path, divergence))

    def _fail(self, task: SaveTask, error: BaseException) -> None:
        kind = next((kind for kind in (PeerError, InterruptedSaveError) if isinstance(error, kind)), CheckpointError)
        failure = kind(f"the save of step {task.draft.commit.step} failed: {error}")
        failure.__cause__ = error
        log.error("%s", failure)
        self._monitor.emit("save_failed", task.draft.commit.step, reason=str(error))
        task.draft.release()
        task.outcome.set_exception(failure)
        # An object store does not fill up, and has no lock to say that its unnamed shards are no one's.
        if kind is not PeerError and "://" not in self._run.places[0].url:
            self._make_room(task.lineage)

    def _make_room(self, lineage: Lineage) -> None:
        """What a killed save left may be why the disk is full."""
        self._run.group.begin("the removal of orphaned files")
        try:
            catalog = self._run.survey()
            lineage.check_directory(catalog, self._run.storage.url)
            # Beside a manifest, the rename that replaced the one before may not be durable yet.
            committed = set(catalog.folders.values())
            spared = {lineage.head.id} if lineage.head else set()
            spared.update(*(seen[name].shards for seen in catalog.listings for name in committed & seen.keys()))
            delete_orphans(self._run, catalog, spared)
        except PeerError:
            raise
        except CheckpointError as error:
            log.debug("Could not remove orphaned files from %s: %s", self._run.storage.url, error)

    def _catch_up(self, lineage: Lineage, recorded: MetricsByStep, repairs: bool) -> CheckpointError | None:
        self._unrecorded = merged(self._unrecorded, recorded)
        if self._unrecorded or self._garbage_is_left:
            error = self._maintain(lineage, self._survey_changes)
            if error and self._unrecorded:
                steps, self._unrecorded = sorted(self._unrecorded), {}
                return CheckpointError(f"cannot record the metrics of steps {steps}: {error}")
        if repairs:
            self._repair()
        return None

    def _collect_garbage(self, lineage: Lineage, recorded: MetricsByStep) -> None:
        self._unrecorded = merged(self._unrecorded, recorded)
        self._maintain(lineage, self._survey_changes)

    def _survey_changes(self) -> Catalog:
        changes = self._run.survey_changes(self._history.unchanged(but=list(map(step_folder, self._unrecorded))))
        return self._run.completed(changes)

    def _yield_garbage_collection(self) -> bool:
        self._garbage_is_left = self._run.group.on_any_rank("yield to a save", self.save_is_waiting.is_set)
        return self._garbage_is_left

    def _maintain(
        self, lineage: Lineage, survey: Callable[[], Catalog], reached: int | None = None
    ) -> CheckpointError | None:
        """Write labels and collect garbage. An error is returned: it loses nothing, and the next save tries again.

        `reached` is the step that was the newest when the metrics were recorded, if a save has come since.
        """
        run = self._run
        run.group.begin("the removal of old checkpoints")
        self._garbage_is_left = False
        # Only a commit of this job shows that a rollback is meant. A job that only reads removes nothing.
        head = lineage.head if lineage.has_saved else None
        try:
            holds = survey_holds(run, self._keep) if head else []
            catalog = survey()
            if head:
                lineage.check_directory(catalog, run.storage.url)
            catalog = relabeled(catalog, lineage.run, head, self._unrecorded)
            if head or self._unrecorded:
                catalog = with_lag(catalog, lineage.run, self._unrecorded, self._history.unchanged(), reached)
            sync_labels(run, catalog)
            self._forget_recorded(catalog, lineage)
            if head:
                self._history = collect_garbage(
                    run,
                    DIRECTORY,
                    catalog,
                    lineage=lineage,
                    keep=self._keep,
                    history=self._history,
                    holds=holds,
                    reserve=partial(self._mirror.leases.reserve, run.group) if self._mirror else None,
                    should_yield=self._yield_garbage_collection,
                    on_pruned=partial(self._monitor.emit, "pruned"),
                )
        except PeerError:
            raise
        except CheckpointError as error:
            log.warning("Could not remove old checkpoints or write labels in %s: %s", run.storage.url, error)
            self._history = History()  # whatever this look has missed, the next one sees
            return error
        return None

    def _record_alone(self, lineage: Lineage, recorded: MetricsByStep) -> None:
        self._unrecorded = merged(self._unrecorded, recorded)
        if not self._unrecorded:
            return
        folder = self._run.folder
        try:
            listing = folder.scan(self._history.unchanged(but=list(map(step_folder, self._unrecorded))))
            catalog = relabeled(Catalog([listing]), lineage.run, None, self._unrecorded)
            write_labels(
                folder, listing, with_lag(catalog, lineage.run, self._unrecorded, self._history.unchanged()).labels
            )
        except OSError as error:
            raise CheckpointError(f"cannot record the metrics of steps {sorted(self._unrecorded)}: {error}") from error
        self._forget_recorded(catalog, lineage)

    def _forget_recorded(self, catalog: Catalog, lineage: Lineage) -> None:
        for step in self._unrecorded:
            if (lineage.run, step) not in catalog.latest:
                log.warning(
                    "Step %d has no checkpoint (it may have been pruned), so its metrics were not recorded", step
                )
            elif all(seen[step_folder(step)].linked for seen in catalog.listings if step_folder(step) in seen):
                log.warning("The folder of step %d is a link, so its metrics were not recorded", step)
        self._unrecorded = {}

    def _plan_repairs(self, catalog: Catalog, lineage: Lineage, damaged: Damage) -> None:
        """The resumed checkpoint comes first, then the run's others that are to stay, newest first."""
        self._history = History()
        self._to_repair.clear()
        if not lineage.head:
            return
        local = catalog.only(self._run.place_numbers)
        passed_over = {record.commit.id for record in expired(History().records(local, lineage), self._keep)}
        passed_over |= {*lineage.lost, lineage.head.id, *(commit.id for commit in local.rivals())}
        others = [each for each in reversed(local.commits) if each.run == lineage.run and each.id not in passed_over]
        wanted = [(lineage.head, damaged)] if lineage.head.id in local.folders else []
        wanted += [(commit, {}) for commit in others]
        self._to_repair.extend(
            (commit, known)
            for commit, known in wanted
            if needs_replication(self._run, local, commit, self._goal, known)
        )
        self._repair()

    def _repair(self) -> None:
        """A repair that fails is only warned about: the checkpoint is no worse for it."""
        run = self._run
        run.group.begin("the repair of a checkpoint")
        while self._to_repair and not run.group.on_any_rank("yield to a save", self._must_yield):
            commit, damaged = self._to_repair.popleft()
            try:
                catalog = run.survey_folders([step_folder(commit.step)], every_host=True)  # a save may have pruned it
                if commit.id in catalog.folders and needs_replication(run, catalog, commit, self._goal, damaged):
                    done = replicate(StoredCheckpoint.fetch(run, catalog, commit), self._goal, damaged)
                    self._monitor.emit("repaired", commit.step, shards=done.shards, manifests=done.manifests)
            except PeerError:
                raise
            except CheckpointError as error:
                log.warning("Could not make the missing copies of step %d: %s", commit.step, error)

    def _must_yield(self) -> bool:
        return self.save_is_waiting.is_set() or self.job_is_stopping.is_set() or self._caller_is_waiting.is_set()
