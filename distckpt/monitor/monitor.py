"""Where a Checkpointer and its threads say what has happened."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Literal

from distckpt.errors import DivergedError
from distckpt.format.manifest import Commit
from distckpt.monitor import attempts
from distckpt.monitor.attempts import Attempt, Costs, Point
from distckpt.monitor.events import CallbackThread, Event, Kind
from distckpt.monitor.lines import log_event
from distckpt.monitor.recorder import Recorder, ending_after
from distckpt.monitor.stats import Stats
from distckpt.progress import Meter, progress_if_slow
from distckpt.run.catalog import Catalog
from distckpt.run.folder import step_folder
from distckpt.run.lineage import Lineage
from distckpt.run.run import DIRECTORY, MIRROR, Run
from distckpt.run.select import Found

Tier = Literal["directory", "mirror", "snapshot", "other"]  # where a resume found the state; "other" is for `load`
# The longest that the record's last write holds up the end. After a failure, a restart is waiting.
CLOSE_SECONDS, FAILURE_SECONDS, HURRIED_SECONDS = 10.0, 2.0, 0.2


class Monitor:
    """Turns each event into stats, a log line on rank 0, a call of `on_event`, and the record of the attempt.

    Nothing here is collective. Any thread may call `emit`, `diverged`, `peer_lost` and `close_in_a_hurry`, and use
    `stats` and the meters. The other methods are for the caller's thread.

    A program that only reads must write nothing, so an attempt's record begins at its first completed step. Nor does
    it go to a mirror until that is known to hold this run.
    """

    def __init__(
        self, run: Run, on_event: Callable[[Event], object] | None, stats: Stats | None, job: str | None
    ) -> None:
        """`stats` is for several Checkpointers that count together. `job` names the record; with None there is none."""
        self.stats = stats or Stats()
        self.writing, self.uploading = Meter(), Meter()
        self._run = run
        self._callback = CallbackThread(on_event) if on_event is not None else None
        self._lock = threading.Lock()  # gives the events of all threads one order
        self._closed = False
        self._peer_is_lost = threading.Lock()
        self._step = 0  # the last that is known to be complete
        self._diverged_step: int | None = None  # the last that was reported since the last resume
        self._loading_since = 0.0
        self._saving_thread: int | None = None

        self._job = job
        self._storages = [run.folders[disk].storage for disk in run.only(DIRECTORY).led_disks] if job else []
        self._unproven_mirrors = [run.folders[disk].storage for disk in run.only(MIRROR).led_disks] if job else []
        self._began = time.time()
        self._attempts = 0
        self._next_attempt: Attempt | None = None  # after a resume, until a step is completed
        self._counts_steps = False
        self._may_write = False  # the folder is this job's: it has resumed from it, or has taken it for a save
        self._recorder: Recorder | None = None
        self._error: BaseException | None = None

    def emit(self, kind: Kind, step: int, **details: Any) -> None:
        with self._lock:
            if self._closed:
                return
            event = Event(kind, step, time.time(), details)
            self.stats.take_in(event)
            if kind == "mirrored":
                self._mirror_is_ours()
            if self._recorder:
                self._recorder.take_in(event)
            if self._callback:
                self._callback.put(Event(kind, step, event.time, dict(details)))
        if self._run.group.rank == 0:
            log_event(event)

    def peer_lost(self, reason: str) -> None:
        """Several threads may find it out at once."""
        if self._peer_is_lost.acquire(blocking=False):
            self.emit("peer_lost", self._step, reason=reason)

    def diverged(self, error: DivergedError) -> None:
        """A save that is written from a snapshot finds out what the snapshot has."""
        with self._lock:
            is_news, self._diverged_step = self._diverged_step != error.step, error.step
        if is_news and error.step is not None:
            self.emit("diverged", error.step, parameters=list(error.parameters))

    # Resuming

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Around a resume or a load, which ends in `found`, `found_snapshot` or `resumed`."""
        self._loading_since, self._diverged_step = time.perf_counter(), None
        if self._recorder and not self._next_attempt:
            self._began = time.time()
        with self._progress("Resuming", self._run.group.reading):
            yield

    def found(self, found: Found[None], lineage: Lineage, *, wanted_newest: bool) -> None:
        """The outcome of a resume from the run's checkpoints."""
        catalog, commit = found.catalog, found.commit
        self._continue_in(catalog, lineage)
        step = commit.step if commit else 0
        passed_over = [*_unreadable_after(catalog, step), *_diverged_after(catalog, commit)] if wanted_newest else []
        if reasons := [*passed_over, *found.lost.values()]:
            self.emit("fell_back", step, reasons=reasons)
        if not commit:
            seconds = self._loaded(0, "start", lineage)
            self.emit("started", 0, directory=self._run.storage.url, seconds=seconds, restarts=lineage.restarts)
            return
        on_disks = any(self._run.places[place].tier == DIRECTORY for place in catalog.manifest_holders(commit))
        self.resumed(commit.step, self._run.info(catalog, commit).path, "directory" if on_disks else "mirror", lineage)

    def found_snapshot(self, step: int, checkpoints: Found[Any], lineage: Lineage) -> None:
        """The outcome of a resume from a snapshot, which continues the commit of `checkpoints`, if any."""
        self._continue_in(checkpoints.catalog, lineage)
        if checkpoints.commit:
            self.stats.set(durable_step=checkpoints.commit.step)
        self.resumed(step, self._run.storage.url, "snapshot", lineage)

    def resumed(self, step: int, source: str, tier: Tier, lineage: Lineage) -> None:
        seconds = self._loaded(step, tier, lineage)
        self.emit("resumed", step, source=source, tier=tier, seconds=seconds, restarts=lineage.restarts)

    # Training and saving

    def reached(self, step: int) -> None:
        """The program has completed this step. It is called after every step, so it does next to nothing."""
        self._counts_steps = True
        self._move_to(step)

    def about_to_save(self, step: int, lineage: Lineage) -> None:
        """The folder has been taken for writing. A program may get here with no resume and no `maybe_save`."""
        if not self._recorder and not self._next_attempt:
            self._next_attempt = self._attempt_from(Point(self._began, 0), "start", 0.0, lineage)
        self._may_write = True
        self._move_to(step)

    def stalled(self, seconds: float) -> None:
        """The time that the training thread has spent in a save."""
        self._saving_thread = threading.get_ident()
        self.stats.set(stall_seconds=seconds)
        self.stats.add(total_stall_seconds=seconds)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Around a wait for saves to become durable. One on another thread than the saves costs the program nothing."""
        began = time.perf_counter()
        try:
            with self._progress("Waiting for the checkpoints", self.writing, self.uploading):
                yield
        finally:
            if threading.get_ident() == self._saving_thread:
                self.stats.add(total_wait_seconds=time.perf_counter() - began)

    # Ending

    def script_has_ended(self) -> None:
        """The exception that ended it, if any, is no longer on its way."""
        if threading.current_thread() is threading.main_thread():
            self._error = getattr(sys, "last_value", None)

    def close(self) -> None:
        """An exception that is on its way, as through `with` or `finally`, is how the attempt has ended."""
        with self._lock:
            self._closed = True
        if self._recorder:
            ending, reason = ending_after(self._error or sys.exc_info()[1])
            self._recorder.close(ending, reason, FAILURE_SECONDS if ending == attempts.ERROR else CLOSE_SECONDS)
        if self._callback:
            self._callback.close()

    def close_in_a_hurry(self) -> None:
        """The process is about to be ended, after `peer_lost`, and its restart must not be held up."""
        if self._recorder:
            self._recorder.close(attempts.PEER_LOST, "", HURRIED_SECONDS)
        if self._callback:
            self._callback.close(HURRIED_SECONDS)

    def _progress(self, label: str, *meters: Meter) -> AbstractContextManager[None]:
        return progress_if_slow(label, *meters) if self._run.group.rank == 0 else nullcontext()

    def _continue_in(self, catalog: Catalog, lineage: Lineage) -> None:
        """A resume shows which folders are this run's."""
        self._may_write |= "" not in catalog.names  # which is a step folder
        own = (commit for commit in catalog.commits if commit.run == lineage.run)
        if any(self._run.places[place].tier == MIRROR for each in own for place in catalog.manifest_holders(each)):
            with self._lock:
                self._mirror_is_ours()

    def _loaded(self, step: int, source: str, lineage: Lineage) -> float:
        """Returns how long it took."""
        seconds = time.perf_counter() - self._loading_since
        if source == "other" and self._step:
            return seconds  # such as a teacher's weights, whose step is not this run's
        self._step = step
        self._next_attempt = self._attempt_from(Point(time.time(), step), source, seconds, lineage)
        return seconds

    def _attempt_from(self, start: Point, source: str, resume_seconds: float, lineage: Lineage) -> Attempt:
        return Attempt(
            id=f"{self._job}-{self._attempts}",
            run=lineage.run,
            restarts=lineage.restarts,
            world_size=self._run.group.world,
            began=self._began,
            source=source,
            resume_seconds=resume_seconds,
            start=start,
            progress=(),
            counts_steps=False,
            saved=(),
            costs=Costs(),
            updated=0.0,
        )

    def _move_to(self, step: int) -> None:
        self._step = step
        if self._next_attempt and self._may_write:
            self._begin_record(self._next_attempt, Point(time.time(), step))
        elif self._recorder:
            self._recorder.reached(Point(time.time(), step), self._counts_steps)

    def _begin_record(self, attempt: Attempt, first: Point) -> None:
        if attempt.source == "other" and first.step < attempt.start.step:  # a fine-tuning, which counts from 0 again
            attempt = replace(attempt, start=Point(attempt.start.time, 0))
        self._next_attempt = None
        self._attempts += 1
        attempt = replace(attempt, counts_steps=self._counts_steps)
        with self._lock:
            if self._recorder:
                self._recorder.close(attempts.RESUMED_AGAIN, "", 0)
            self._recorder = Recorder(attempt, first, self.stats, self._storages, self._recorder)

    def _mirror_is_ours(self) -> None:
        """With the lock held."""
        while self._unproven_mirrors:
            self._storages.append(mirror := self._unproven_mirrors.pop())
            if self._recorder:
                self._recorder.also_write_to(mirror)


def _diverged_after(catalog: Catalog, resumed: Commit | None) -> list[str]:
    newer = (commit for commit in catalog.commits if not resumed or commit.order > resumed.order)
    return [f"step {commit.step} has diverged" for commit in newer if commit.diverged]


def _unreadable_after(catalog: Catalog, step: int) -> list[str]:
    """The problems of later steps whose manifests cannot be read on any disk."""
    later = [name for name in catalog.uncommitted if name > step_folder(step)]
    folders = [listing[name] for listing in catalog.listings for name in later if name in listing]
    return sorted({folder.problem for folder in folders if folder.problem})
