"""The one file that touches the process as a whole: its exit, forks, signals and garbage collector.

It also holds the private names of CPython that distckpt relies on. The tests of this file fail when one changes.
"""

import atexit
import concurrent.futures.thread as executors  # its exit hook must be older than ours, and so run after ours
import dis
import gc
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn
from weakref import WeakSet

import psutil

from distckpt.background import spawn
from distckpt.launcher.messages import launcher_pid
from distckpt.redaction import redact

Finish = Callable[[], None]
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)

_to_finish: dict[Finish, threading.Thread] = {}  # with the thread that asked
_finishing: list[Future[None]] = []
_postponed: list[Finish] = []
_finish_lock = threading.RLock()
_unreported: dict[str, Exception] = {}  # by directory
_listeners: "WeakSet[Signals]" = WeakSet()
_unserved_signal: str | None = None
_wakeup: tuple[socket.socket, socket.socket] | None = None  # the reading end, and where signals are written
_gc_pauses: set[object] = set()
_last_job_ended = 0.0


# The end of the process


def finish_at_exit(finish: Finish) -> None:
    """Call `finish` when the script has ended, while other libraries' thread pools still take work."""
    _to_finish[finish] = threading.current_thread()


def cancel_at_exit(finish: Finish) -> None:
    global _last_job_ended
    if _to_finish.pop(finish, None):
        _last_job_ended = time.time()


def finish_in_background(finish: Finish) -> None:
    """For a finalizer, which the garbage collector may call anywhere, and which must therefore wait for nothing."""
    if finish in _to_finish:
        _finishing.append(spawn(lambda: _finish_once(finish)))


def finish_later(finish: Finish, meanwhile: Callable[[], None]) -> None:
    """Likewise, but `finish` waits for the end of the script, or for the next manager."""
    if finish in _to_finish:
        _postponed.append(finish)
        _finishing.append(spawn(meanwhile))


def await_background_finishes() -> None:
    """A new manager must see the last save of one that was dropped."""
    while _postponed:
        finish_in_background(_postponed.pop())
    while _finishing:
        _finishing.pop().exception()


def fail_at_exit(directory: str, failure: Exception) -> None:
    """For a failure that cannot be raised: it is printed at exit, and the exit status is 1."""
    _unreported[directory] = failure


def clear_exit_failure(directory: str) -> None:
    """A later save into the same directory has made up for it."""
    _unreported.pop(directory, None)


def is_ending_with_exception() -> bool:
    return hasattr(sys, "last_value")


def ending_exception() -> BaseException | None:
    """The exception that is on its way through this thread, or else the one that has ended the script."""
    return sys.exc_info()[1] or getattr(sys, "last_value", None)


def is_success(error: BaseException | None) -> bool:
    """Whether the exit status is 0 if this is what ends the script."""
    return error is None or (isinstance(error, SystemExit) and not error.code)


class Script:
    """The main module's code, if this thread is running it. No exit hook learns the status of a `sys.exit`."""

    def __init__(self) -> None:
        is_interactive = hasattr(sys, "ps1")
        frames = () if is_interactive else (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        self._frame = next(filter(_is_main_module, frames), None)

    @property
    def is_known(self) -> bool:
        return self._frame is not None

    @property
    def has_finished(self) -> bool:
        """Whether it has run to its last line."""
        frame = self._frame
        return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")


def _is_main_module(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"


def frame_of(thread: int) -> FrameType | None:
    """Where that thread is now."""
    return sys._current_frames().get(thread)


def is_handling_exception(thread: int) -> bool:
    """Whether that thread is in an `except` block, or in a `finally` on account of an exception."""
    handled: Any = sys._current_exceptions().get(thread)
    return (handled[1] if isinstance(handled, tuple) else handled) is not None  # a tuple before Python 3.12


def write_to_stderr(text: str) -> None:
    """Also flushes stdout. It gives up after a second, since a thread that is stuck may hold a stream's lock."""

    def write() -> None:
        sys.stderr.write(redact(text))
        sys.stderr.flush()
        sys.stdout.flush()

    wait([spawn(write)], 1)


def exit_now(status: int) -> NoReturn:
    """From any thread, whatever the others are doing."""
    os._exit(status)


def _finish_once(finish: Finish) -> None:
    with _finish_lock:
        if finish in _to_finish:
            finish()


def _other_threads() -> list[threading.Thread]:
    """Those that keep the process alive, and may be training. An executor's threads end only when they are told to."""
    known = (threading.main_thread(), threading.current_thread())
    threads = (thread for thread in threading.enumerate() if not thread.daemon and thread not in known)
    return [thread for thread in threads if thread not in executors._threads_queues]


def _when_script_ends() -> None:
    if _to_finish and _other_threads():
        # Waiting for them here would hold up the exit hooks of other libraries, which some of them may be waiting for.
        threading.Thread(target=_at_exit, name="distckpt-exit").start()
    else:
        _at_exit()


def _at_exit(*, last: bool = False) -> None:
    while _to_finish and (threads := _other_threads()):
        threads[0].join()
    for finish, owner in list(_to_finish.items()):
        if owner in executors._threads_queues:
            executors._python_exit()
        _finish_once(finish)
    with _finish_lock:
        if not _unreported:
            return
    for failure in _unreported.values():
        print(f"distckpt: {redact(failure)}", file=sys.stderr)
    # An exception here would not change the exit status.
    atexit.unregister(_at_exit)
    if not last:
        atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(1)


# The job that this process belongs to


def launcher() -> psutil.Process | None:
    """The process that starts and restarts this rank, if there is one: `distckpt run` or torchrun's agent."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    parents = psutil.Process().parents()
    # A forked rank shows the fork server's environment, so the search below would stop at it.
    if ours := next((parent for parent in parents if parent.pid == launcher_pid()), None):
        return ours
    for parent in parents:
        with suppress(psutil.Error):
            if "TORCHELASTIC_RUN_ID" not in parent.environ():  # past any shell script that wraps the rank
                return parent
    return parents[0] if parents else None


def job_start_time() -> float:
    """When the job began, as a `time.time()`. Its start-up and its restarts are part of it."""
    if os.environ.get("SLURM_RESTART_COUNT", "0") != "0":
        return 0.0  # a requeued job has existed since it was submitted
    if agent := launcher():
        return _start_time(agent)
    # Without a launcher, a program that has closed one manager and makes another is running a second job.
    return time.time() if _last_job_ended else _start_time(psutil.Process())


def _start_time(process: psutil.Process) -> float:
    if sys.platform != "linux":
        return process.create_time()
    # Linux gives the time of the boot in whole seconds, so the start is counted back from now instead.
    since_boot = process.create_time() - psutil.boot_time()
    return time.time() - (time.clock_gettime(time.CLOCK_BOOTTIME) - since_boot)


# Signals


class Signals:
    """Notes SIGTERM and SIGUSR1 instead of dying of them. Several may listen at once, and end in any order."""

    def __init__(self) -> None:
        self.received: str | None = None
        self.would_have_ended_process = False  # the program has no handler of its own for what was received
        self._sigterm_arrived = False  # whether or not the handler has run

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
                    listener._sigterm_arrived |= handler == _Handler(signal.SIG_DFL)
        return self._sigterm_arrived or (self.received == "SIGTERM" and self.would_have_ended_process)

    def take_unserved(self) -> str | None:
        """The signal that is still owed an end of the process."""
        unserved = self.received if self.would_have_ended_process else None
        self.received, self.would_have_ended_process, self._sigterm_arrived = None, False, False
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


# The garbage collector


@contextmanager
def gc_paused() -> Iterator[None]:
    """A walk over many tensors sets off full collections, which free nothing and take longer than the walk."""
    if not gc.isenabled():
        yield
        return
    pause = object()
    _gc_pauses.add(pause)
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        _gc_pauses.discard(pause)


# Forks


def _after_fork_in_child() -> None:
    """A child, such as a DataLoader's worker, saves nothing, and gets the process as the user had set it up."""
    global _finish_lock, _unserved_signal, _last_job_ended
    if _gc_pauses:
        gc.enable()
    for each in (_to_finish, _finishing, _postponed, _unreported, _listeners, _gc_pauses):
        each.clear()
    _finish_lock, _unserved_signal, _last_job_ended = threading.RLock(), None, 0.0
    _uninstall()  # so that `Process.terminate` ends it


# Unlike `atexit`, this runs while executors still take work, which object stores need.
with suppress(RuntimeError):  # the main script has already ended
    threading._register_atexit(_when_script_ends)  # type: ignore[attr-defined]
atexit.register(_at_exit, last=True)  # for a manager that a thread makes after the main script has ended
os.register_at_fork(after_in_child=_after_fork_in_child)
