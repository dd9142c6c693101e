"""The end of the process: work to finish first, and how the script has ended.

It holds the private names of CPython that the Checkpointer relies on. `test_process.py` fails when one changes.
"""

import atexit
import concurrent.futures.thread as executors  # its exit hook must be older than ours, and so run after ours
import dis
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn

from distckpt.background import spawn
from distckpt.redaction import redact

Finish = Callable[[], None]

_to_finish: dict[Finish, threading.Thread] = {}  # with the thread that asked
_finishing: list[Future[None]] = []
_postponed: list[Finish] = []
_finish_lock = threading.RLock()
_unreported: dict[str, Exception] = {}  # by directory
_has_ended_a_job = False


def finish_at_exit(finish: Finish) -> None:
    """Call `finish` when the script has ended, while other libraries' thread pools still take work."""
    _to_finish[finish] = threading.current_thread()


def cancel_at_exit(finish: Finish) -> None:
    global _has_ended_a_job
    if _to_finish.pop(finish, None):
        _has_ended_a_job = True


def has_ended_a_job() -> bool:
    """Whether this process has closed a manager."""
    return _has_ended_a_job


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


def _after_fork_in_child() -> None:
    """A child, such as a DataLoader's worker, saves nothing."""
    global _finish_lock, _has_ended_a_job
    for each in (_to_finish, _finishing, _postponed, _unreported):
        each.clear()
    _finish_lock, _has_ended_a_job = threading.RLock(), False


# Unlike `atexit`, this runs while executors still take work, which object stores need.
with suppress(RuntimeError):  # the main script has already ended
    threading._register_atexit(_when_script_ends)  # type: ignore[attr-defined]
atexit.register(_at_exit, last=True)  # for a manager that a thread makes after the main script has ended
os.register_at_fork(after_in_child=_after_fork_in_child)
