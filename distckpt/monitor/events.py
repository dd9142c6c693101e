"""Events, and the thread that hands them to the user's callback."""

import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from distckpt.background import Workers

Kind = Literal[
    "started",
    "resumed",
    "fell_back",
    "saved",
    "save_failed",
    "diverged",
    "pruned",
    "repaired",
    "mirrored",
    "preempted",
    "peer_lost",
]
DRAIN_SECONDS = 10.0
log = logging.getLogger("distckpt")


@dataclass(frozen=True)
class Event:
    """Something that has happened to a run, as one rank saw it.

    `time` is a `time.time()`. `details` depends on the kind, and holds only values that JSON can.
    """

    kind: Kind
    step: int
    time: float
    details: Mapping[str, Any]


class CallbackThread:
    """Calls `on_event` with one event after another, so that nothing else waits for it or sees what it raises."""

    def __init__(self, on_event: Callable[[Event], object]) -> None:
        self._on_event = on_event
        self._thread = Workers("events")
        self._ident: int | None = None
        self._failed_kinds: set[Kind] = set()

    def put(self, event: Event) -> None:
        self._thread.submit(partial(self._call, event))

    def close(self, patience: float | None = None) -> None:
        """Wait a while for the events that are still queued. Any that are left are delivered if the process lives."""
        self._thread.close()
        seconds = patience or DRAIN_SECONDS
        if threading.get_ident() != self._ident and not wait([self._thread.last], seconds).done:
            log.warning("on_event is still busy after %g s: closing without waiting for it", seconds)

    def _call(self, event: Event) -> None:
        self._ident = threading.get_ident()
        try:
            self._on_event(event)
        except BaseException:  # the user's code. Even SystemExit would end only this thread.
            level = logging.DEBUG if event.kind in self._failed_kinds else logging.ERROR
            self._failed_kinds.add(event.kind)
            log.log(level, "on_event raised at the event %r of step %d", event.kind, event.step, exc_info=True)
