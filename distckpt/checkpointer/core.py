"""The Checkpointer: the steps of a save, a resume and a shutdown, in their order."""

import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from enum import Enum, auto
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from distckpt.checkpointer import loading, process
from distckpt.checkpointer.directory import open_run, take_directory
from distckpt.checkpointer.metrics import MetricsInbox, plain_metrics, recorded_in
from distckpt.checkpointer.mirror import Mirror, MirrorRequest
from distckpt.checkpointer.options import Options
from distckpt.checkpointer.pending import Committed, PendingSave
from distckpt.checkpointer.proposal import agreed_commit, propose
from distckpt.checkpointer.snapshots.keepers import Keepers
from distckpt.checkpointer.snapshots.recovery import Recovered
from distckpt.checkpointer.snapshots.snapshotter import Snapshotter
from distckpt.checkpointer.tracked import TrackedState
from distckpt.checkpointer.trigger import SaveTrigger
from distckpt.checkpointer.watchdog import Probes, Watchdog
from distckpt.checkpointer.writer import SaveTask, WriterThread
from distckpt.comm import Cluster, Gathered
from distckpt.errors import CheckpointError, InterruptedSaveError, PeerError, Preempted
from distckpt.format.manifest import Commit
from distckpt.launcher.messages import report_deadline
from distckpt.monitor.monitor import Monitor
from distckpt.policy import RankStatus, SaveDecision
from distckpt.run.catalog import CheckpointInfo
from distckpt.run.folder import step_folder
from distckpt.run.lineage import Lineage, new_run_id
from distckpt.run.run import DIRECTORY, MIRROR, Location
from distckpt.run.select import step_number
from distckpt.save.memory import Buffer
from distckpt.save.ownership import Ownership
from distckpt.save.plan import PlannedShard
from distckpt.save.stage import Staged, Stager
from distckpt.save.write import Draft
from distckpt.state.capture import CapturedState, capture
from distckpt.state.tables import TableCache
from distckpt.storage import redact

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

log = logging.getLogger("distckpt")


class State(Enum):
    OPEN = auto()
    STATE_UNDEFINED = auto()  # a load failed half-way: saves are refused until another succeeds
    BROKEN = auto()  # the ranks are out of step, or one is gone: it can only be closed
    CLOSED = auto()


class Checkpointer:
    """Saves into one run folder and resumes from it, for one set of ranks.

    It belongs to the caller's thread, and gives frozen tasks to its writer thread and its mirror thread. Every public
    method is collective, but for `record`, `stats`, `paused` and `shutdown`. The failure of a background save waits in
    one slot until the next call raises it, on all ranks.

    It holds none of the user's state, which each call is given, so it can finish its work after its owner is gone.
    It handles signals only once `maybe_save` is called, and the end of the process only after `finish_at_exit`.
    """

    def __init__(
        self,
        cluster: Cluster,
        directory: Location,
        state: Mapping[str, object],
        options: Options,
        buffer: Buffer | None = None,
    ) -> None:
        """It takes `cluster` over. A `buffer` is lent for staging, and is not freed at the end."""
        self._watchdog = Watchdog(cluster)
        try:
            opened = open_run(cluster, directory, state, options)
            keepers = Keepers(opened.run, directory) if opened.options.snapshot_every else None
        except BaseException:
            cluster.close()
            raise
        self._cluster = cluster
        self._group = cluster.caller
        self._run = run = opened.run
        self._options = options = opened.options
        self._ranks_on_host = opened.ranks_on_host
        self._pid = os.getpid()
        self._state = State.OPEN
        self._broken_by: PeerError | None = None
        self._failure: CheckpointError | None = None  # of the last save, until it has been raised
        self._lineage = Lineage(new_run_id(cluster.nonce))
        self._began = time.monotonic()
        self._lock: ExitStack | None = None  # on the directory, from the first save on
        self._in_flight: Future[Committed] | None = None  # until its outcome has been taken into account
        self._last_save: PendingSave | None = None
        self._stopped_at: PendingSave | None = None  # the save with which the job was told to stop
        self._relabeled: frozenset[str] = frozenset()  # step folders of which the mirror has yet to be told

        job = new_run_id(cluster.nonce) if options.record_attempts else None
        self._monitor = monitor = Monitor(run, options.on_event, options.stats, job)
        cluster.detector.on_failure = monitor.peer_lost
        self._metrics = MetricsInbox(cluster.rank, options.ranked_by[0] if options.ranked_by else None)
        self._tables = TableCache()
        self._ownership = Ownership(self._group, cluster.global_ranks)
        self._stager = Stager(self._group, options.overlap, buffer)
        self._snapshots = keepers and Snapshotter(cluster, opened, keepers, self._stager, monitor.stats)
        self._mirror: Mirror | None = None
        if MIRROR in run.tiers:
            self._mirror = Mirror(run.on(cluster.mirror), options.retention, opened.copies, monitor)
        directory_run = run.only(DIRECTORY)
        self._writer = WriterThread(
            directory_run.on(cluster.writer),
            options.retention,
            opened.copies,
            self._mirror,
            cluster.check_training_groups,
            monitor,
        )
        self._trigger = SaveTrigger(cluster, options, directory_run.storage if directory_run.led_disks else None)
        probes = Probes(
            is_saving=lambda: _is_running(self._in_flight),
            is_committing=lambda: _is_running(self._writer.last_to_commit),
            was_terminated=self._trigger.signals.was_terminated,
            before_exit=monitor.close_in_a_hurry,
        )
        self._watchdog.start(options.step_timeout, probes)

    @staticmethod
    def join(
        process_group: "ProcessGroup | None", directory: Location, state: Mapping[str, object], options: Options
    ) -> "Checkpointer":
        """For the ranks of a torch process group: by default all, or without torch.distributed this process alone."""
        process.await_background_finishes()
        return Checkpointer(Cluster.join(process_group, options.timeout_seconds), directory, state, options)

    @staticmethod
    def alone(directory: Location, state: Mapping[str, object], options: Options, buffer: Buffer) -> "Checkpointer":
        """For this process alone, whatever group it is in."""
        return Checkpointer(Cluster.alone(options.timeout_seconds), directory, state, options, buffer)

    @property
    def is_closed(self) -> bool:
        """Also in a forked child."""
        return self._state is State.CLOSED or os.getpid() != self._pid

    def track(self, state: Mapping[str, object]) -> TrackedState:
        """The state, with what is remembered about it from call to call. The caller keeps it."""
        run = self._run.only(DIRECTORY)
        storage = run.storage if run.leads_place else None
        buffer = None if self._snapshots else self._stager.buffer
        return TrackedState(state, buffer, storage, self._cluster.world, self._ranks_on_host)

    def stats(self) -> dict[str, float]:
        """Any thread may call this, also after the end."""
        return self._monitor.stats.read()

    # Loading

    def resume(self, state: TrackedState, step: object, skip: Iterable[str]) -> CheckpointInfo | None:
        skip = [skip] if isinstance(skip, str) else list(skip)
        info: CheckpointInfo | None
        with self._call("resume()"), self._loading(state):
            snapshot = self._snapshots.resume(state, skip) if self._snapshots and step is None else None
            if snapshot:
                found, info = snapshot.checkpoints, snapshot.info
                self._continue_snapshot(snapshot)
            else:
                found = loading.resume(self._run, state, step, skip, self._options.ranked_by)
                info = self._run.info(found.catalog, found.commit) if found.commit else None
                self._lineage = self._lineage.resumed(found.catalog, found.commit, found.lost)
                self._monitor.found(found, self._lineage, wanted_newest=step is None)
            if self._snapshots:
                self._snapshots.restart(info.step if info else 0, found.catalog, snapshot)
            elif step is None:
                loading.warn_of_snapshot(self._run, info.step if info else 0)
            self._began = time.monotonic()
            self._trigger.restart_clock()
            self._writer.start_repairs(found.catalog, self._lineage, found.damaged)
            if self._mirror:
                self._mirror.restart(self._lineage, found.damaged)
        return info

    def load(
        self, state: TrackedState, source: Location, step: object, skip: Iterable[str], rename: Mapping[str, str] | None
    ) -> int:
        with self._call("load()"), self._loading(state):
            loaded = loading.load(self._group, state, source, step, skip, rename)
            self._monitor.resumed(loaded, redact(source), "other", self._lineage)
        return loaded

    def peek(self, entry: str, default: object) -> Any:
        with self._call(f"peek({entry!r})"):
            self._wait_for_disks(repairs=False)
            if self._snapshots and (snapshot := self._snapshots.peek(entry, default)):
                return snapshot.result
            return loading.peek(self._run, entry, default, self._options.ranked_by)

    def continue_without_loading(self) -> None:
        """Have the next save follow the directory's newest commit, whatever state that holds."""
        with self._call("resume()"):
            catalog = self._run.survey()
            self._lineage = self._lineage.resumed(catalog, catalog.all_commits[-1] if catalog.all_commits else None)
            if self._snapshots:
                self._snapshots.restart(self._lineage.head.step if self._lineage.head else 0, catalog, None)

    # Saving

    def save(
        self, state: TrackedState, step: object, metrics: object = None, pin: bool = False, blocking: bool = False
    ) -> PendingSave:
        with self._call("save()"):
            if self._state is State.STATE_UNDEFINED:
                raise CheckpointError("the state is undefined after a load that failed, so it must not be saved")
            state.stop_watching()
            with process.ctrl_c_deferred():
                pending = self._start_save(state.entries, step, metrics, pin)
            if blocking:
                with self._monitor.waiting():
                    self._await_writer(repairs=False)
                self._writer.continue_repairs()
                self._raise_failure()
        return pending

    def should_save(self, state: TrackedState, step: object) -> bool:
        return self._decide(state, step).save

    def maybe_save(self, state: TrackedState, step: object, metrics: object) -> PendingSave | None:
        self._watchdog.set_training(True)
        decision = self._decide(state, step)
        self._trigger.forget_decision()
        snapshot_is_due = self._snapshots and self._snapshots.count_call(state.entries, step_number(step))
        if not decision.save:
            if self._snapshots:
                if snapshot_is_due and self._state is State.OPEN:
                    self._take_snapshot(self._snapshots, state, step, metrics)
                self._snapshots.report_lag(step_number(step), self._lineage)
            return None
        if decision.stop:
            self._writer.job_is_stopping.set()
        if decision.stop == "deadline":
            report_deadline(time.time())  # the stop comes early enough for the save
        try:
            pending = self.save(state, step, metrics, blocking=decision.stop is not None)
            self._trigger.clear_requests()
            if decision.stop:
                self._stop(decision.stop, pending)
        finally:
            self._writer.job_is_stopping.clear()
        return pending

    def record(self, step: object, metrics: object) -> None:
        """Any thread of any one rank may call this."""
        if self.is_closed:
            raise CheckpointError("the manager is closed")
        self._metrics.add(step_number(step), plain_metrics(metrics))

    def paused(self) -> AbstractContextManager[None]:
        return nullcontext() if self.is_closed else self._watchdog.paused()

    def wait(self) -> None:
        with self._call("wait()"), self._monitor.waiting():
            self._wait_for_disks()
            self._wait_for_mirror()

    # Ending

    def close(self) -> None:
        """Wait, and release everything. Raises Preempted if a signal to stop has come since the last vote."""
        if self.is_closed:
            return
        stopped = self._stopped_at is not None and self._stopped_at is self._last_save
        try:
            if self._state is not State.BROKEN:
                with self._call("wait()"), self._monitor.waiting():
                    self._wait_for_disks(repairs=not stopped)
                    if not stopped:  # a stop has waited for the mirror, and has reported any failure
                        self._wait_for_mirror()
                    if self._snapshots:
                        signals = self._trigger.signals
                        self._snapshots.discard(is_failing=bool(sys.exc_info()[1]) or signals.would_have_ended_process)
        finally:
            self._release()
        if (signal_name := self._trigger.signals.take_unserved()) and not stopped:
            raise Preempted(signal_name, self._lineage.head.step if self._lineage.head else None)

    def shutdown(self, *, retry_mirror: bool = False) -> CheckpointError | None:
        """Like `close` where the other ranks may be anywhere, so it starts no collective. Returns any failure."""
        if self.is_closed:
            return None
        self._watchdog.close()
        try:
            with self._monitor.waiting():
                self._await_writer()
            try:
                recording = self._writer.record_alone(self._lineage, self._metrics.take_own())
                self._cluster.detector.result(recording, "writer", "the recording of metrics")
            finally:
                self._raise_failure()
            with self._monitor.waiting():
                self._await_last_upload(retry=retry_mirror)
        except CheckpointError as error:
            # A peer that was lost after the commit took no checkpoint with it.
            harmless = isinstance(error, PeerError) and self._last_save_is_committed() and not self._mirror
            return None if harmless else error
        finally:
            self._release()
            if self._stopped_at is None:
                self._trigger.signals.hand_on_unserved()
        return None

    def finish_at_exit(self) -> None:
        """Shut down when the script ends, if nobody has by then. A failure makes the exit status 1."""
        process.finish_at_exit(self._finish_unattended)

    def finish_in_background(self) -> None:
        """For a finalizer: the owner is gone."""
        process.finish_in_background(self._finish_unattended)

    def fail_at_exit(self, failure: CheckpointError) -> None:
        """For a failure that cannot be raised. Only a later save into the same directory makes up for it."""
        process.fail_at_exit(self._run.storage.url, failure)

    # The steps of those calls

    @contextmanager
    def _call(self, operation: str) -> Iterator[None]:
        if self._broken_by:
            raise PeerError(f"this manager cannot be used again: {self._broken_by}")
        if self.is_closed:
            raise CheckpointError("the manager is closed")
        self._group.begin(operation)
        try:
            with self._watchdog.inside_manager(), process.gc_paused():
                yield
        except PeerError as error:
            self._state, self._broken_by = State.BROKEN, error
            raise

    @contextmanager
    def _loading(self, state: TrackedState) -> Iterator[None]:
        self._stager.buffer.stop_preparing()
        self._wait_for_disks(repairs=False)
        try:
            with self._monitor.loading():
                yield
        except CheckpointError as error:
            if state.loader.undefined:
                error.args = (f"{error}\nThe state was partly overwritten and is undefined: saving it is refused",)
            raise
        finally:
            self._state = State.STATE_UNDEFINED if state.loader.undefined else State.OPEN
        self._cluster.forget_destroyed_training_groups()
        self._trigger.forget_decision()
        state.was_loaded()
        if self._snapshots:
            self._snapshots.was_loaded(state.entries)

    def _continue_snapshot(self, snapshot: Recovered) -> None:
        found = snapshot.checkpoints
        self._lineage = self._lineage.resumed(found.catalog, found.commit, found.lost).past_snapshot(snapshot.commit)
        if snapshot.has_finished_save:
            with take_directory(self._run, self._lineage, new_run_id(self._cluster.nonce)):
                self._writer.collect_garbage(self._lineage.as_if_saved(), dict(snapshot.note.recorded))
                self._await_writer()
        elif self._cluster.rank == 0:
            for step, metrics in snapshot.note.recorded:
                self._metrics.add(step, metrics)
        self._monitor.found_snapshot(snapshot.commit.step, found, self._lineage)

    def _start_save(self, state: Mapping[str, object], step: object, metrics: object, pin: bool) -> PendingSave:
        called, queued_work = time.perf_counter(), self._stager.queued_work()
        self._await_commit()
        if isinstance(self._failure, InterruptedSaveError):
            self._failure = None  # the user has had the KeyboardInterrupt, and this save makes up for that one
        self._raise_failure()
        snapshots = self._snapshots
        self._writer.save_is_waiting.set()
        try:
            if snapshots:
                snapshots.make_room(self._lineage, self._trained_seconds(), save_has_ended=True, for_save=True)
            captured, commit, proposals = self._propose(state, step, metrics, pin)
            in_slot = snapshots.arrange(self._ownership.plan, captured.leaves) if snapshots else None
            if in_slot is None:
                self._stager.arrange_if_new(self._ownership.plan, captured.leaves)
        except BaseException:
            self._writer.save_is_waiting.clear()
            raise
        self._metrics.check(commit.step, commit.metrics)

        draft = self._draft(commit, captured, self._stager.shards if in_slot is None else in_slot)
        self._lineage = self._lineage.attempted(commit)
        self._in_flight = outcome = Future[Committed]()
        self._last_save = pending = PendingSave(commit.step, outcome, self._cluster.detector)
        recorded = self._metrics.take(proposals)
        task = SaveTask(draft, self._lineage, recorded, called, pending.stats, outcome, in_slot is not None)
        if snapshots and task.from_slot:
            snapshots.take(captured, draft, self._lineage, recorded, partial(self._writer.start_save, task))
        else:
            self._stager.stage(captured, draft.staged, partial(self._writer.start_save, task))
        pending.stats.stall_seconds = max(0.0, time.perf_counter() - called - queued_work.seconds())
        self._trigger.restart_clock(pending.stats)
        self._monitor.stalled(pending.stats.stall_seconds)
        return pending

    def _take_snapshot(self, snapshots: Snapshotter, state: TrackedState, step: object, metrics: object) -> None:
        with self._call("maybe_save()"), process.ctrl_c_deferred():
            called, queued_work = time.perf_counter(), self._stager.queued_work()
            save_has_ended = not _is_running(self._in_flight)
            if not snapshots.make_room(self._lineage, self._trained_seconds(), save_has_ended=save_has_ended):
                return
            if not snapshots.save_holds_slot:
                self._await_commit()
            state.stop_watching()
            captured, commit, proposals = self._propose(state.entries, step, metrics, pin=False)
            if (shards := snapshots.arrange(self._ownership.plan, captured.leaves)) is not None:
                snapshots.take(captured, self._draft(commit, captured, shards), self._lineage, recorded_in(proposals))
                snapshots.count_stall(max(0.0, time.perf_counter() - called - queued_work.seconds()))

    def _propose(
        self, state: Mapping[str, object], step: object, metrics: object, pin: bool
    ) -> tuple[CapturedState, Commit, Gathered]:
        """Capture the state, and agree on the commit and on who stages what."""
        captured: list[CapturedState] = []

        def messages() -> list[object]:
            proposal = propose(self._cluster.rank, step, metrics, pin, self._trained_seconds())
            self._cluster.check_training_groups()
            captured.append(capture(state, self._cluster.world, self._tables))
            return [*proposal, *self._metrics.messages(), *self._ownership.report(captured[0])]

        proposals = self._group.all_gather("propose", messages)
        commit = agreed_commit(proposals, self._lineage, self._cluster.world, self._options.ranked_by)
        self._lock = self._lock or take_directory(self._run, self._lineage, new_run_id(self._cluster.nonce))
        self._ownership.update(captured[0], proposals)
        self._monitor.about_to_save(commit.step, self._lineage)
        return captured[0], commit, proposals

    def _draft(self, commit: Commit, captured: CapturedState, shards: Iterable[PlannedShard]) -> Draft:
        return Draft(commit, captured.trees, self._ownership.frozen, self._ownership.plan, list(map(Staged, shards)))

    def _decide(self, state: TrackedState, step: object) -> SaveDecision:
        with self._call("maybe_save()"):
            state.training_has_begun()
            decision = self._trigger.decide(step, partial(self._background_status, state))
            if decision.stop:  # an earlier failure has been logged, and must not cost the last chance to save
                self._await_commit()
                self._failure = None
            elif decision.report_failure:
                self._trigger.forget_decision()
                self._await_commit()
                self._raise_failure()
        self._monitor.reached(step_number(step))
        return decision

    def _background_status(self, state: TrackedState) -> RankStatus:
        in_flight, mirror = self._in_flight, self._mirror
        return RankStatus(
            busy=bool(in_flight and not in_flight.done()),
            failed=self._failure is not None or bool(in_flight and in_flight.done() and in_flight.exception()),
            mirrored=mirror is not None,
            upload_seconds=mirror.upload_seconds if mirror else None,
            uploading=bool(mirror and not mirror.last_round.done()),
            nbytes=state.estimated_bytes,
            restarts=self._lineage.restarts,
            trained_seconds=self._trained_seconds(),
        )

    def _stop(self, reason: str, pending: PendingSave) -> NoReturn:
        """The step is durable, so no failure from here on may hide from the scheduler why the job ends."""
        self._monitor.emit("preempted", pending.step, reason=reason)
        self._trigger.signals.take_unserved()
        self._stopped_at = pending
        try:
            self.wait()
        except CheckpointError as error:
            level = logging.ERROR if self._cluster.rank == 0 else logging.DEBUG
            log.log(level, "Step %d is in %s, but %s", pending.step, self._run.storage.url, error)
            if self._mirror:
                self._mirror.clear_error()
        self._watchdog.set_training(False)
        raise Preempted(reason, pending.step)

    def _trained_seconds(self) -> float:
        return self._lineage.trained_seconds + time.monotonic() - self._began

    def _await_commit(self) -> None:
        """Take the outcome of the save in flight: a new head, or a failure for the slot."""
        if self._in_flight and self._last_save:
            self._cluster.detector.finish(self._in_flight, "writer", f"the save of step {self._last_save.step}")
            outcome, self._in_flight = self._in_flight, None
            if isinstance(error := outcome.exception(), CheckpointError):
                self._failure = error
            else:
                self._lineage = self._lineage.committed(outcome.result().commit)
        self._stager.wait_for_copy()

    def _await_writer(self, *, repairs: bool = True) -> None:
        """Wait until the writer thread is idle. Without `repairs`, it leaves those that it has not begun for later."""
        self._await_commit()
        if self._snapshots:
            self._snapshots.wait()
        with nullcontext() if repairs else self._writer.repairs_held_back():
            self._cluster.detector.result(self._writer.last_task, "writer", self._cluster.writer.channel.operation)

    def _raise_failure(self) -> None:
        """The ranks agreed on it, so each raises it at the same call."""
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def _wait_for_disks(self, *, repairs: bool = True) -> None:
        """Recording metrics takes no lock, so that an evaluator can score a live run."""
        self._await_writer(repairs=repairs)
        try:
            recorded = self._metrics.take(self._group.all_gather("recorded metrics", self._metrics.messages))
            catching_up = self._writer.catch_up(self._lineage, recorded, repairs=repairs)
            self._await_writer()
            if error := catching_up.result():
                raise error
            self._relabeled |= set(map(step_folder, recorded))
        finally:
            self._raise_failure()

    def _wait_for_mirror(self) -> None:
        if self._mirror and (self._lock or self._lineage.head):
            changed, self._relabeled = self._relabeled, frozenset()
            self._await_upload(self._mirror.request(MirrorRequest(self._lineage, changed)))
            if self._lock:  # for what the upload held back
                self._writer.collect_garbage(self._lineage)
                self._await_writer()

    def _await_upload(self, round_: "Future[None]") -> None:
        self._cluster.detector.result(round_, "mirror", "the upload to the mirror")

    def _await_last_upload(self, *, retry: bool) -> None:
        if not self._mirror:
            return
        try:
            self._await_upload(self._mirror.last_round)
        except CheckpointError as error:
            if not retry or isinstance(error, PeerError):
                raise
            self._await_upload(self._mirror.request(MirrorRequest(self._lineage)))

    def _last_save_is_committed(self) -> bool:
        head = self._lineage.head
        return self._last_save is None or (head is not None and head.sequence == self._lineage.highest)

    def _finish_unattended(self) -> None:
        self._monitor.script_has_ended()
        if failure := self.shutdown(retry_mirror=not process.is_ending_with_exception()):
            self.fail_at_exit(failure)

    def _release(self) -> None:
        is_broken, self._state = self._state is State.BROKEN, State.CLOSED
        process.cancel_at_exit(self._finish_unattended)
        self._watchdog.close()
        self._trigger.signals.restore()
        self._stager.close()
        if self._snapshots:
            self._snapshots.close(self._lineage, process.ending_exception(), is_broken=is_broken)
        self._cluster.close()
        self._writer.close()
        if self._mirror:
            self._mirror.close()
        if self._lock:
            self._lock.close()
        if self._last_save and self._last_save_is_committed():
            process.clear_exit_failure(self._run.storage.url)
        self._monitor.close()


def _is_running(outcome: "Future[Committed] | None") -> bool:
    return outcome is not None and not outcome.done()
