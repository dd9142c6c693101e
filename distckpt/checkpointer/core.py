"""The Checkpointer: the parts of one attempt, what it knows, and how it waits for its threads."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from enum import Enum, auto
from typing import TYPE_CHECKING

from distckpt.checkpointer import process
from distckpt.checkpointer.directory import open_run
from distckpt.checkpointer.divergence import Divergences
from distckpt.checkpointer.metrics import MetricsInbox
from distckpt.checkpointer.mirror import Mirror, MirrorRequest
from distckpt.checkpointer.options import Options
from distckpt.checkpointer.pending import Committed, PendingSave
from distckpt.checkpointer.rollback import Rollbacks
from distckpt.checkpointer.staging import open_staging
from distckpt.checkpointer.tracked import TrackedState
from distckpt.checkpointer.trigger import SaveTrigger
from distckpt.checkpointer.watchdog import Probes, Watchdog
from distckpt.checkpointer.writer import WriterThread
from distckpt.comm import Cluster
from distckpt.errors import (
    CheckpointError,
    DivergedError,
    PeerError,
)
from distckpt.monitor.monitor import Monitor
from distckpt.monitor.stats import Stats
from distckpt.run.folder import step_folder
from distckpt.run.lineage import Lineage, new_run_id
from distckpt.run.locks import take_directory
from distckpt.run.run import DIRECTORY, MIRROR, Location
from distckpt.run.scores import plain_metrics
from distckpt.run.select import step_number
from distckpt.save.memory import Buffer
from distckpt.save.ownership import Ownership
from distckpt.save.stage import Stager
from distckpt.state.capture import CaptureCache

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Phase(Enum):
    OPEN = auto()
    STATE_UNDEFINED = auto()  # a load failed half-way: saves are refused until another succeeds
    BROKEN = auto()  # the ranks are out of step, or one is gone: it can only be closed
    CLOSED = auto()


class Checkpointer:
    """Saves into one run folder and resumes from it, for one set of ranks.

    It belongs to the caller's thread, and gives frozen tasks to its writer thread and its mirror thread. The user's
    calls are functions on it, in `resuming`, `saving`, `stepping` and `ending`. All but `shutdown` are collective.
    The failure of a background save waits in `failure` until the next call raises it, on all ranks.

    It holds none of the user's state, which each call is given, so it can finish its work after its owner is gone.
    It handles signals only once `maybe_save` is called, and the end of the process only with an `Unattended`.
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
        self.watchdog = Watchdog(cluster)
        try:
            opened = open_run(cluster, directory, state, options)
            self.watchdog.recall_hangs(opened.run.only(DIRECTORY), opened.options.step_timeout)
            stats = options.stats or Stats()
            self.stager = Stager(cluster.caller, state, opened.options.overlap, buffer)
            self.recovery, self.staging = open_staging(cluster, opened, directory, self.stager, stats)
        except BaseException:
            cluster.close()
            raise
        self.cluster = cluster
        self.group = cluster.caller
        self.run = run = opened.run
        self.options = options = opened.options
        self._ranks_on_host = opened.ranks_on_host
        self._pid = os.getpid()
        self.phase = Phase.OPEN
        self._broken_by: PeerError | None = None
        self.failure: CheckpointError | None = None  # of the last save, until it has been raised
        self.unsaved_step: int | None = None  # the last that `maybe_save` saw, unless a save or a resume has followed
        self.has_checked_first_save = False
        self.lineage = Lineage(new_run_id(cluster.nonce))
        self.began = time.monotonic()
        self.lock: ExitStack | None = None  # on the directory, from the first `save` or `maybe_save` on
        self.in_flight: Future[Committed] | None = None  # until its outcome has been taken into account
        self.last_save: PendingSave | None = None
        self.stopped_at: PendingSave | None = None  # the save with which the job was told to stop
        self.at_exit: Callable[[], None] | None = None  # what ends it if nobody else does
        self._relabeled: frozenset[str] = frozenset()  # step folders of which the mirror has yet to be told

        job = new_run_id(cluster.nonce) if options.record_attempts else None
        self.monitor = monitor = Monitor(run, options.on_event, stats, job)
        cluster.detector.on_failure = monitor.peer_lost
        self.metrics = MetricsInbox(cluster.rank, options.ranked_by[0] if options.ranked_by else None)
        self.divergences = Divergences(self.staging, monitor)
        self.rollbacks = Rollbacks(self.group, run.storage.url)
        self.capture_cache = CaptureCache()
        self.ownership = Ownership(self.group, cluster.global_ranks)
        self.mirror: Mirror | None = None
        if MIRROR in run.tiers:
            self.mirror = Mirror(run.on(cluster.mirror), options.retention, opened.copies, monitor)
        directory_run = run.only(DIRECTORY)
        self.writer = WriterThread(
            directory_run.on(cluster.writer),
            options.retention,
            opened.copies,
            self.mirror,
            cluster.check_training_groups,
            monitor,
        )
        self.trigger = SaveTrigger(cluster, options, directory_run.storage if directory_run.led_disks else None)
        probes = Probes(
            is_saving=lambda: is_running(self.in_flight),
            is_committing=lambda: is_running(self.writer.last_to_commit),
            was_terminated=self.trigger.signals.was_terminated,
            before_exit=monitor.close_in_a_hurry,
        )
        self.watchdog.start(options.step_timeout, probes)

    @staticmethod
    def join(
        process_group: "ProcessGroup | None", directory: Location, state: Mapping[str, object], options: Options
    ) -> "Checkpointer":
        """For the ranks of a torch process group: by default all, or without torch.distributed this process alone."""
        process.await_background_finishes()
        return Checkpointer(Cluster.join(process_group, options.timeout_seconds), directory, state, options)

    @property
    def is_closed(self) -> bool:
        """Also in a forked child."""
        return self.phase is Phase.CLOSED or os.getpid() != self._pid

    def track(self, state: Mapping[str, object]) -> TrackedState:
        """The state, with what is remembered about it from call to call. The caller keeps it."""
        run = self.run.only(DIRECTORY)
        storage = run.storage if run.leads_place else None
        return TrackedState(state, self.staging.buffer, storage, self.cluster.world, self._ranks_on_host)

    def stats(self) -> dict[str, float]:
        """Any thread may call this, also after the end."""
        return self.monitor.stats.read()

    def record(self, step: object, metrics: object) -> None:
        """Any thread of any one rank may call this."""
        if self.is_closed:
            raise CheckpointError("the manager is closed")
        self.metrics.add(step_number(step), plain_metrics(metrics))

    def paused(self) -> AbstractContextManager[None]:
        return nullcontext() if self.is_closed else self.watchdog.paused()

    @contextmanager
    def call(self, operation: str) -> Iterator[None]:
        if self._broken_by:
            raise PeerError(f"this manager cannot be used again: {self._broken_by}")
        if self.is_closed:
            raise CheckpointError("the manager is closed")
        self.group.begin(operation)
        try:
            with self.watchdog.inside_manager(), process.gc_paused():
                yield
        except PeerError as error:
            self.phase, self._broken_by = Phase.BROKEN, error
            raise

    def is_head(self, step: int) -> bool:
        return self.lineage.head is not None and self.lineage.head.step == step

    def take_directory(self) -> None:
        self.lock = self.lock or take_directory(self.run, self.lineage, new_run_id(self.cluster.nonce))

    def trained_seconds(self) -> float:
        return self.lineage.trained_seconds + time.monotonic() - self.began

    def await_commit(self) -> None:
        """Take the outcome of the save in flight: a new head, or a failure for the slot."""
        if self.in_flight and self.last_save:
            self.cluster.detector.finish(self.in_flight, "writer", f"the save of step {self.last_save.step}")
            outcome, self.in_flight = self.in_flight, None
            error = outcome.exception() or outcome.result().divergence
            if isinstance(error, DivergedError):  # it does not become the head, since no resume would take it
                self.divergences.add(error)
            elif isinstance(error, CheckpointError):
                self.failure = error
            else:
                self.lineage = self.lineage.committed(outcome.result().commit)
        self.stager.wait_for_copy()

    def await_writer(self, *, repairs: bool = True) -> None:
        """Wait until the writer thread is idle. Without `repairs`, it leaves those that it has not begun for later."""
        self.await_commit()
        self.staging.wait()
        self.divergences.add_snapshots()
        with nullcontext() if repairs else self.writer.repairs_held_back():
            self.cluster.detector.result(self.writer.last_task, "writer", self.cluster.writer.channel.operation)

    def raise_failure(self) -> None:
        """The ranks agreed on it, so each raises it at the same call."""
        failure, self.failure = self.failure, None
        if failure:
            raise failure

    def wait_for_disks(self, *, repairs: bool = True) -> None:
        """Recording metrics takes no lock, so that an evaluator can score a live run."""
        self.await_writer(repairs=repairs)
        try:
            recorded = self.metrics.take(self.group.all_gather("recorded metrics", self.metrics.messages))
            catching_up = self.writer.catch_up(self.lineage, recorded, repairs=repairs)
            self.await_writer()
            if error := catching_up.result():
                raise error
            self._relabeled |= set(map(step_folder, recorded))
        finally:
            self.raise_failure()

    def wait_for_mirror(self) -> None:
        if self.mirror and (self.lock or self.lineage.head):
            changed, self._relabeled = self._relabeled, frozenset()
            self.await_upload(self.mirror.request(MirrorRequest(self.lineage, changed)))
            if self.lock:  # for what the upload held back
                self.writer.collect_garbage(self.lineage)
                self.await_writer()

    def await_upload(self, round_: "Future[None]") -> None:
        self.cluster.detector.result(round_, "mirror", "the upload to the mirror")


def is_running(outcome: "Future[Committed] | None") -> bool:
    return outcome is not None and not outcome.done()
