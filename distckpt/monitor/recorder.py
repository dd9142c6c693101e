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
from distckpt.monitor.history import History
from distckpt.monitor.liveness import KEEPALIVE_SECONDS, this_process
from distckpt.monitor.stats import Stats
from distckpt.storage import Storage, redact

LOCAL_SECONDS, REMOTE_SECONDS = 1.0, 3.0  # between writes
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

    The caller's thread sets `position` and calls `close`. Any thread may call the rest. A record that cannot be written
    is only missed by the report.
    """

    def __init__(self, attempt: Attempt, first: Point, stats: Stats, storages: Sequence[Storage]) -> None:
        self.position = first  # the last completed step
        self._attempt = attempt
        self._stats = stats
        self._stats_before = stats.read()
        self._stats_at_end: dict[str, float] | None = None  # what comes later is the next attempt's
        self._progress, self._saved = Sample(), Sample()
        self._progress.add(first)
        self._durable_seconds = 0.0
        self._lock = threading.Lock()
        self._files = [_RecordFile(storage, self._current) for storage in storages]

    def take_in(self, event: Event) -> None:
        if event.kind == "saved":
            with self._lock:
                self._saved.add(Point(event.time, event.step))
                self._durable_seconds += event.details["durable_seconds"]
        elif event.kind == "preempted":
            reason = event.details["reason"]
            self._end(attempts.STOPPED if reason == "request" else attempts.PREEMPTED, reason)
        elif event.kind == "peer_lost":
            self._end(attempts.PEER_LOST, event.details["reason"])

    def close(self, ending: str, reason: str, patience: float) -> None:
        """Wait up to `patience` seconds for the last write. An ending that an event has given stands."""
        self._stats_at_end = self._stats.read()
        self._end(ending, reason)
        wait([file.close() for file in self._files], patience)

    def _end(self, ending: str, reason: str) -> None:
        """It is written at once, since the process may be killed at any moment from now on."""
        with self._lock:
            if not self._attempt.ending:
                self._attempt = replace(self._attempt, ending=ending, reason=redact(reason)[:MAX_REASON_CHARACTERS])
        for file in self._files:
            file.write_soon()

    def _current(self) -> Attempt:
        stats = self._stats_at_end or self._stats.read()
        grown = {name: value - self._stats_before.get(name, 0.0) for name, value in stats.items()}
        with self._lock:
            self._progress.add(self.position)
            costs = Costs(
                saves=int(grown.get("saves", 0)),
                stall_seconds=grown.get("total_stall_seconds", 0.0),
                wait_seconds=grown.get("total_wait_seconds", 0.0),
                durable_seconds=self._durable_seconds,
                snapshots=int(grown.get("snapshots", 0)),
                snapshot_seconds=grown.get("total_snapshot_seconds", 0.0),
            )
            return replace(self._attempt, progress=self._progress.points, saved=self._saved.points, costs=costs)


class _RecordFile:
    """The record in one folder. Its private methods and their fields belong to its thread."""

    def __init__(self, storage: Storage, current: Callable[[], Attempt]) -> None:
        self._storage = storage
        self._current = current
        self._wake = threading.Event()
        self._closed = False
        self._written: Attempt | None = None
        self._written_at = 0.0
        self._earlier: Earlier | None = None
        self._is_first_write = True
        self._has_made_room = False
        self._done = spawn(self._keep_up_to_date)

    def write_soon(self) -> None:
        self._wake.set()

    def close(self) -> "Future[None]":
        self._closed = True
        self._wake.set()
        return self._done

    def _keep_up_to_date(self) -> None:
        self._process = this_process()
        while True:
            self._wake.clear()
            closed = self._closed
            try:
                self._update()
            except OSError as error:
                log.debug("Could not record this attempt in %s: %s", self._storage.url, error)
            if closed:
                return
            self._wake.wait(REMOTE_SECONDS if self._storage.remote else LOCAL_SECONDS)

    def _update(self) -> None:
        attempt = self._current()
        if attempt == self._written and time.monotonic() - self._written_at < KEEPALIVE_SECONDS:
            return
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
        self._written, self._written_at = attempt, time.monotonic()

    def _make_room(self, attempt: Attempt) -> None:
        """Remove what killed jobs have left, and the oldest files, whose sums this record then carries."""
        files, to_remove = attempts.list_files(self._storage)
        if len(files) > MAX_FILES:
            recorded = attempts.read_attempts([self._storage])
            self._earlier = History.of(recorded, [], time.time()).all_but_last(FILES_AFTER_FOLDING)
            self._write(attempt, durable=True)
            to_remove += files[:-FILES_AFTER_FOLDING]
        for name in to_remove:
            if attempt.id not in name:
                self._storage.remove(name)
