"""Keep the record of the attempt that is running up to date, off the training thread."""

import logging
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace

from distckpt.background import spawn
from distckpt.monitor import attempts
from distckpt.monitor.attempts import Attempt, Costs, Earlier, Point
from distckpt.monitor.events import Event
from distckpt.monitor.history import AttemptHistory
from distckpt.monitor.liveness import KEEPALIVE_SECONDS, this_process
from distckpt.monitor.stats import Stats
from distckpt.redaction import redact
from distckpt.storage import Storage

LOCAL_SECONDS, REMOTE_SECONDS = 1.0, 3.0  # the least between two writes
MAX_POINTS = 100
MAX_FILES, FILES_AFTER_FOLDING = 100, 80
MAX_REASON_CHARACTERS = 300
log = logging.getLogger("distckpt")


def ending_after(error: BaseException | None) -> tuple[str, str]:
    """How an attempt has ended, and why, if its manager is closed with this exception on its way."""
    if error is None or isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code):
        return attempts.CLOSED, ""
    if isinstance(error, KeyboardInterrupt):
        return attempts.STOPPED, "Ctrl-C"
    return attempts.ERROR, traceback.format_exception_only(error)[0].strip()


class Sample:
    """At most MAX_POINTS of a growing series, evenly spread, with its first and its last."""

    def __init__(self) -> None:
        self.points: tuple[Point, ...] = ()
        self._kept: list[Point] = []
        self._count = 0
        self._stride = 1

    def add(self, point: Point) -> None:
        point = Point(round(point.time, 3), point.step)
        if self.points and self.points[-1] == point:
            return
        if self._count % self._stride == 0:
            self._kept.append(point)
        self._count += 1
        if len(self._kept) >= MAX_POINTS:
            self._kept, self._stride = self._kept[::2], 2 * self._stride
        self.points = (*self._kept,) if self._kept[-1] == point else (*self._kept, point)


class Recorder:
    """Writes one attempt's record into some folders, each on a thread of its own, so that none holds up another.

    The caller's thread calls `reached` and `close`. Any thread may call the rest. A record that cannot be written is
    only missed by the report.
    """

    def __init__(
        self, attempt: Attempt, first: Point, stats: Stats, storages: Sequence[Storage], previous: "Recorder | None"
    ) -> None:
        """`previous` is the closed record of the attempt before this one, in the same process."""
        self._position = first  # the last completed step
        self._counts_steps = attempt.counts_steps
        self._attempt = attempt
        self._stats = stats
        self._stats_before = stats.read()
        self._stats_at_end: dict[str, float] | None = None  # what comes later is the next attempt's
        self._progress, self._saved = Sample(), Sample()
        self._progress.add(first)
        self._durable_seconds = 0.0
        self._lock = threading.Lock()
        last_writes = previous.last_writes() if previous else {}
        self._files = [_RecordFile(storage, self._current, last_writes.get(storage.url)) for storage in storages]

    def last_writes(self) -> dict[str, "Future[None]"]:
        """By folder."""
        return {file.url: file.done for file in self._files}

    def also_write_to(self, storage: Storage) -> None:
        self._files = [*self._files, _RecordFile(storage, self._current)]

    def reached(self, position: Point, counts_steps: bool) -> None:
        self._position, self._counts_steps = position, counts_steps
        self._mark_changed()

    def take_in(self, event: Event) -> None:
        if event.kind == "saved":
            with self._lock:
                self._saved.add(Point(event.time, event.step))
                self._durable_seconds += event.details["durable_seconds"]
            self._mark_changed()
        elif event.kind == "diverged" and self._attempt.diverged_at is None:
            with self._lock:
                self._attempt = replace(self._attempt, diverged_at=event.step)
            for file in self._files:
                file.write_now()
        elif event.kind == "preempted":
            reason = event.details["reason"]
            self._end(attempts.STOPPED if reason == "request" else attempts.PREEMPTED, reason)
        elif event.kind == "peer_lost":
            self._end(attempts.PEER_LOST, event.details["reason"])

    def close(self, ending: str, reason: str, patience: float) -> None:
        """Wait up to `patience` seconds for the last write. An ending that an event has given stands."""
        self._stats_at_end = self._stats_at_end or self._stats.read()
        self._end(ending, reason)
        wait([file.close() for file in self._files], patience)

    def _mark_changed(self) -> None:
        for file in self._files:
            file.mark_changed()

    def _end(self, ending: str, reason: str) -> None:
        """It is written at once, since the process may be killed at any moment from now on."""
        with self._lock:
            if not self._attempt.ending:
                self._attempt = replace(self._attempt, ending=ending, reason=redact(reason)[:MAX_REASON_CHARACTERS])
        for file in self._files:
            file.write_now()

    def _current(self) -> Attempt:
        stats = self._stats_at_end or self._stats.read()
        grown = {name: value - self._stats_before.get(name, 0.0) for name, value in stats.items()}
        with self._lock:
            self._progress.add(self._position)
            costs = Costs(
                saves=int(grown.get("saves", 0)),
                stall_seconds=grown.get("total_stall_seconds", 0.0),
                wait_seconds=grown.get("total_wait_seconds", 0.0),
                durable_seconds=self._durable_seconds,
                snapshots=int(grown.get("snapshots", 0)),
                snapshot_seconds=grown.get("total_snapshot_seconds", 0.0),
            )
            progress, saved = self._progress.points, self._saved.points
            return replace(self._attempt, progress=progress, counts_steps=self._counts_steps, saved=saved, costs=costs)


class _RecordFile:
    """The record in one folder. Its private methods and their fields belong to its thread.

    A change is written at once unless the last write was a moment ago. So where steps are slow, each is recorded.
    """

    def __init__(self, storage: Storage, current: Callable[[], Attempt], after: "Future[None] | None" = None) -> None:
        """It waits for `after`, or it would take that write's temporary file for what a killed job has left."""
        self.url = storage.url
        self._storage = storage
        self._after = after
        self._current = current
        self._changed, self._urgent = threading.Event(), threading.Event()
        self._closed = False
        self._earlier: Earlier | None = None
        self._is_first_write = True
        self._has_made_room = False
        self.done = spawn(self._keep_up_to_date)

    def mark_changed(self) -> None:
        if not self._changed.is_set():  # which takes no lock, and is all that most steps do
            self._changed.set()

    def write_now(self) -> None:
        self._urgent.set()
        self._changed.set()

    def close(self) -> "Future[None]":
        self._closed = True
        self.write_now()
        return self.done

    def _keep_up_to_date(self) -> None:
        self._process = this_process()
        if self._after:
            wait([self._after])
        while True:
            self._changed.clear()
            self._urgent.clear()
            closed = self._closed
            try:
                self._update()
            except OSError as error:
                log.debug("Could not record this attempt in %s: %s", self._storage.url, error)
            if closed:
                return
            if not self._urgent.wait(REMOTE_SECONDS if self._storage.remote else LOCAL_SECONDS):
                self._changed.wait(KEEPALIVE_SECONDS)

    def _update(self) -> None:
        attempt = self._current()
        is_first, self._is_first_write = self._is_first_write, False
        if not is_first and self._folder_was_deleted(attempt):
            return
        self._write(attempt)
        if not self._has_made_room:
            self._has_made_room = True
            self._make_room(attempt)

    def _folder_was_deleted(self, attempt: Attempt) -> bool:
        """Only a save may bring back a run folder that the user has deleted."""
        try:
            self._storage.open(attempt.file, cached=True).close()
        except FileNotFoundError:
            return not self._storage.names()
        return False

    def _write(self, attempt: Attempt, *, durable: bool = False) -> None:
        whole = replace(attempt, updated=time.time(), process=self._process, earlier=self._earlier)
        attempts.write_attempt(self._storage, whole, durable=durable)

    def _make_room(self, attempt: Attempt) -> None:
        """Remove what killed jobs have left, and the oldest files, whose sums this record then carries."""
        files, to_remove = attempts.list_files(self._storage)
        if len(files) > MAX_FILES:
            recorded = attempts.read_attempts([self._storage])
            kept = recorded[-FILES_AFTER_FOLDING:] or [attempt]
            self._earlier = AttemptHistory.of(recorded, [], time.time()).before(kept[0].began)
            self._write(attempt, durable=True)
            to_remove += sorted(set(files) - {each.file for each in kept})
        for name in to_remove:
            if attempt.id not in name:
                self._storage.remove(name)
