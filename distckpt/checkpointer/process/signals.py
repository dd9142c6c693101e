"""The signals that ask a job to stop, and Ctrl-C."""

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any
from weakref import WeakSet

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)

_listeners: "WeakSet[Signals]" = WeakSet()
_unserved_signal: str | None = None
_wakeup: tuple[socket.socket, socket.socket] | None = None  # the reading end, and where signals are written


class Signals:
    """Notes SIGTERM and SIGUSR1 instead of dying of them. Several may listen at once, and end in any order."""

    def __init__(self) -> None:
        self.received: str | None = None
        self.would_have_ended_process = False  # the program has no handler of its own for what was received
        self.sigterm_arrived = False  # whether or not the handler has run

    def install(self, *, watched: bool = False) -> None:
        """Start listening. Python lets only the main thread do so; on another this does nothing.

        `watched` is for those who will call `was_terminated`.
        """
        global _unserved_signal
        if self in _listeners or not _on_main_thread():
            return
        _listeners.add(self)
        if watched:
            _open_wakeup()
        if _unserved_signal:
            self.received, self.would_have_ended_process, _unserved_signal = _unserved_signal, True, None
        for number in _STOP_SIGNALS:
            previous = signal.getsignal(number)
            if not isinstance(previous, _Handler):
                signal.signal(number, _Handler(signal.SIG_DFL if previous is None else previous))

    def restore(self) -> None:
        _listeners.discard(self)
        if not _listeners and _on_main_thread():
            _uninstall()

    def was_terminated(self) -> bool:
        """Whether a SIGTERM has come that would have ended the process. Any thread may ask.

        A handler does not run while the main thread is inside a collective, but the signal reaches the wakeup socket.
        """
        with suppress(OSError):  # nothing to read, or closed meanwhile
            if (wakeup := _wakeup) and signal.SIGTERM in wakeup[0].recv(4096):
                handler = signal.getsignal(signal.SIGTERM)
                for listener in list(_listeners):
                    listener.sigterm_arrived |= handler == _Handler(signal.SIG_DFL)
        return self.sigterm_arrived or (self.received == "SIGTERM" and self.would_have_ended_process)

    def take_unserved(self) -> str | None:
        """The signal that is still owed an end of the process."""
        unserved = self.received if self.would_have_ended_process else None
        self.received, self.would_have_ended_process, self.sigterm_arrived = None, False, False
        return unserved

    def hand_on_unserved(self) -> None:
        """Leave it to the next listener, in case the program goes on with another manager."""
        global _unserved_signal
        _unserved_signal = self.take_unserved() or _unserved_signal


@dataclass(frozen=True)
class _Handler:
    previous: Any

    def __call__(self, number: int, frame: FrameType | None) -> None:
        for listener in list(_listeners):
            listener.received = listener.received or signal.Signals(number).name
            listener.would_have_ended_process |= self.previous == signal.SIG_DFL
        if callable(self.previous):
            self.previous(number, frame)
        elif not _listeners and signal.getsignal(number) is self:  # the last one left from another thread
            _uninstall()
            signal.raise_signal(number)


@contextmanager
def ctrl_c_deferred() -> Iterator[None]:
    """Hold a first Ctrl-C back until the block has ended, so that the ranks stay in step. A second goes through."""
    previous = signal.getsignal(signal.SIGINT)
    if not callable(previous) or not _on_main_thread():
        yield
        return
    held: list[FrameType | None] = []

    def hold(number: int, frame: FrameType | None) -> None:
        if held or os.getpid() != pid:  # a child that is forked inside the block never leaves it
            held.clear()
            previous(number, frame)
        else:
            held.append(frame)

    pid = os.getpid()
    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is hold:
            signal.signal(signal.SIGINT, previous)
        if held:
            previous(signal.SIGINT, held.pop())


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _open_wakeup() -> None:
    global _wakeup
    if _wakeup is None:
        _wakeup = socket.socketpair()
        for end in _wakeup:
            end.setblocking(False)
        if (theirs := signal.set_wakeup_fd(_wakeup[1].fileno(), warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(theirs)  # a process has only one, and an event loop needs its own


def _close_wakeup() -> None:
    global _wakeup
    if _wakeup:
        if (theirs := signal.set_wakeup_fd(-1)) not in (-1, _wakeup[1].fileno()):
            signal.set_wakeup_fd(theirs)
        for end in _wakeup:
            end.close()
        _wakeup = None


def _uninstall() -> None:
    _close_wakeup()
    for number in _STOP_SIGNALS:
        if isinstance(handler := signal.getsignal(number), _Handler):  # one that the user set later stays
            signal.signal(number, handler.previous)


def _after_fork_in_child() -> None:
    """A child gets the handlers that the user had set, so that `Process.terminate` ends it."""
    global _unserved_signal
    _listeners.clear()
    _unserved_signal = None
    _uninstall()


os.register_at_fork(after_in_child=_after_fork_in_child)
