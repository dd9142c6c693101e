"""Where a Checkpointer and its threads say what has happened."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

from distckpt.monitor.events import CallbackThread, Event, Kind
from distckpt.monitor.lines import log_event
from distckpt.monitor.stats import Stats
from distckpt.run.catalog import Catalog
from distckpt.run.folder import step_folder
from distckpt.run.lineage import Lineage
from distckpt.run.run import DIRECTORY, Run
from distckpt.run.select import Found

Tier = Literal["directory", "mirror", "snapshot", "other"]  # where a resume found the state; "other" is for `load`


class Monitor:
    """Turns each event into stats, a log line on rank 0, and a call of `on_event`. Nothing here is collective.

    Any thread may call `emit` and `peer_lost`, and use `stats`. The other methods are for the caller's thread.
    """

    def __init__(self, run: Run, on_event: Callable[[Event], object] | None, stats: Stats | None = None) -> None:
        """`stats` is for several Checkpointers that count together."""
        self.stats = stats or Stats()
        self._run = run
        self._callback = CallbackThread(on_event) if on_event is not None else None
        self._lock = threading.Lock()  # gives the events of all threads one order
        self._closed = False
        self._peer_is_lost = threading.Lock()
        self._step = 0  # the last that is known to be complete
        self._loading_since = 0.0

    def emit(self, kind: Kind, step: int, **details: Any) -> None:
        with self._lock:
            if self._closed:
                return
            event = Event(kind, step, time.time(), details)
            self.stats.take_in(event)
            if self._callback:
                self._callback.put(Event(kind, step, event.time, dict(details)))
        if self._run.group.rank == 0:
            log_event(event)

    def reached(self, step: int) -> None:
        """The program has completed this step. It is called after every step, so it does next to nothing."""
        self._step = step

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Around a resume or a load, which ends in `found` or `resumed`."""
        self._loading_since = time.perf_counter()
        yield

    def found(self, found: Found[None], lineage: Lineage, *, wanted_newest: bool) -> None:
        """The outcome of a resume from the run's checkpoints."""
        catalog, commit, restarts = found.catalog, found.commit, lineage.restarts
        if not commit:
            self._step, seconds = 0, time.perf_counter() - self._loading_since
            return self.emit("started", 0, directory=self._run.storage.url, seconds=seconds, restarts=restarts)
        unreadable = _unreadable_after(catalog, commit.step) if wanted_newest else []
        if reasons := [*unreadable, *found.lost.values()]:
            self.emit("fell_back", commit.step, reasons=reasons)
        on_disks = any(self._run.places[place].tier == DIRECTORY for place in catalog.manifest_holders(commit))
        self.resumed(commit.step, self._run.info(catalog, commit).path, "directory" if on_disks else "mirror", lineage)

    def resumed(self, step: int, source: str, tier: Tier, lineage: Lineage) -> None:
        self._step, seconds = step, time.perf_counter() - self._loading_since
        self.emit("resumed", step, source=source, tier=tier, seconds=seconds, restarts=lineage.restarts)

    def save_began(self, step: int, stall_seconds: float) -> None:
        self.reached(step)
        self.stats.set(stall_seconds=stall_seconds)
        self.stats.add(total_stall_seconds=stall_seconds)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Around a wait for saves to become durable."""
        began = time.perf_counter()
        try:
            yield
        finally:
            if "stall_seconds" in self.stats.read():
                self.stats.add(total_wait_seconds=time.perf_counter() - began)

    def peer_lost(self, reason: str) -> None:
        """Several threads may find it out at once."""
        if self._peer_is_lost.acquire(blocking=False):
            self.emit("peer_lost", self._step, reason=reason)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._callback:
            self._callback.close()


def _unreadable_after(catalog: Catalog, step: int) -> list[str]:
    """The problems of later steps whose manifests cannot be read on any disk."""
    later = [name for name in catalog.uncommitted if name > step_folder(step)]
    folders = [listing[name] for listing in catalog.listings for name in later if name in listing]
    return sorted({folder.problem for folder in folders if folder.problem})
