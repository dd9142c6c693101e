"""The outside reasons to stop: signals, and the end of the job's time."""

import os
import signal
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from types import FrameType
from typing import Any
from weakref import WeakSet

_NUMBERS = (signal.SIGTERM, signal.SIGUSR1)


class Signals:
    """Notes SIGTERM and SIGUSR1 instead of dying of them. Several may listen at once, and end in any order."""

    def __init__(self) -> None:
        self.received: str | None = None

    def install(self) -> None:
        """Start listening. Python lets only the main thread do so; on another this does nothing."""
        if self in _listeners or not _on_main_thread():
            return
        _listeners.add(self)
        for number in _NUMBERS:
            previous = signal.getsignal(number)
            if not isinstance(previous, _Handler):
                signal.signal(number, _Handler(signal.SIG_DFL if previous is None else previous))

    def restore(self) -> None:
        _listeners.discard(self)
        if not _listeners and _on_main_thread():
            _uninstall()


_listeners: WeakSet[Signals] = WeakSet()


@dataclass(frozen=True)
class _Handler:
    previous: Any

    def __call__(self, number: int, frame: FrameType | None) -> None:
        for listener in list(_listeners):
            listener.received = listener.received or signal.Signals(number).name
        if callable(self.previous):
            self.previous(number, frame)
        elif not _listeners and signal.getsignal(number) is self:  # the last one left from another thread
            _uninstall()
            signal.raise_signal(number)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _uninstall() -> None:
    for number in _NUMBERS:
        if isinstance(handler := signal.getsignal(number), _Handler):  # one that the user set later stays
            signal.signal(number, handler.previous)


def _forget() -> None:
    _listeners.clear()
    _uninstall()


# A forked child saves nothing, and `Process.terminate` must still end it.
os.register_at_fork(after_in_child=_forget)


def seconds_left(deadline: datetime | timedelta | None, environ: Mapping[str, str], now: float) -> float | None:
    """Seconds from `now`, a `time.time()`, to the deadline, which is SLURM's end of the job by default.

    A timedelta counts from `now`, and a naive datetime is local time.
    """
    if isinstance(deadline, timedelta):
        return deadline.total_seconds()
    if isinstance(deadline, datetime):
        return deadline.timestamp() - now
    if deadline is not None:
        raise TypeError(f"deadline must be a datetime, a timedelta or None, not {deadline!r}")
    end = environ.get("SLURM_JOB_END_TIME", "").strip()
    return int(end) - now if end.isdecimal() and int(end) else None
