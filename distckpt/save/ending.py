"""End a manager that was not closed in step with the other ranks: on an exception, when dropped, or at exit."""

import atexit
import concurrent.futures.thread as executors  # its exit hook must be older than ours, and so run after ours
import os
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from distckpt.background import spawn
from distckpt.errors import CheckpointError, PeerError
from distckpt.save.saver import Saver
from distckpt.save.scores import merged

_open: dict[Saver, threading.Thread] = {}  # with the thread that made each
_dropped: list[Future[None]] = []
_unreported: dict[str, CheckpointError] = {}  # by directory
_ending = threading.RLock()


def watch_over(saver: Saver) -> None:
    _open[saver] = threading.current_thread()


def is_open(saver: Saver) -> bool:
    return saver in _open


def release(saver: Saver) -> None:
    if _open.pop(saver, None):
        saver.release()
        if saver.last and _committed(saver):
            _unreported.pop(saver.disks.folder.storage.url, None)


def fail_at_exit(saver: Saver, failure: CheckpointError) -> None:
    """For a failure that cannot be raised. Only a later save into the same directory makes up for it."""
    _unreported[saver.disks.folder.storage.url] = failure


def _committed(saver: Saver) -> bool:
    return saver.last is None or (saver.last.done() and not saver.last._outcome.exception())


def wind_down(saver: Saver, *, retry_mirror: bool = False) -> CheckpointError | None:
    """Await what is in flight and release. The other ranks may be anywhere, so the caller starts no collective."""
    if saver not in _open:
        return None
    try:
        saver.await_writer()
        try:
            record = partial(saver.upkeep.record_alone, merged(*saver.scores.recorded))
            saver.cluster.detector.result(saver.thread.submit(record), "writer", "the recording of metrics")
        finally:
            saver.raise_failure()
        if mirror := saver.mirror:
            try:
                saver.await_mirror(mirror.last_round)
            except CheckpointError as error:
                if not retry_mirror or isinstance(error, PeerError):
                    raise
                saver.await_mirror(mirror.catch_up())
    except CheckpointError as error:
        # A peer that was lost after the commit took no checkpoint with it.
        return None if isinstance(error, PeerError) and _committed(saver) and not saver.mirror else error
    finally:
        release(saver)
    return None


def drop(saver: Saver) -> None:
    """Its manager is gone. The garbage collector may call this anywhere, so it waits for nothing."""
    if saver in _open:
        _dropped.append(spawn(partial(_wind_down_unattended, saver)))


def await_dropped() -> None:
    """A new manager must see the last save of one that was dropped."""
    while _dropped:
        _dropped.pop().exception()


def _wind_down_unattended(saver: Saver) -> None:
    with _ending:
        if failure := wind_down(saver, retry_mirror=not hasattr(sys, "last_value")):
            fail_at_exit(saver, failure)


def _at_exit(*, last: bool = False) -> None:
    for saver, owner in list(_open.items()):
        if owner in executors._threads_queues:
            executors._python_exit()  # an executor's threads end only when they are told to
        elif owner is not threading.current_thread() and not owner.daemon:
            owner.join()  # training goes on there
        _wind_down_unattended(saver)
    with _ending:
        if not _unreported:
            return
    for failure in _unreported.values():
        print(f"distckpt: {failure}", file=sys.stderr)
    # An exception here would not change the exit status.
    atexit.unregister(_at_exit)
    if not last:
        atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(1)


def _forget() -> None:
    global _ending
    for each in (_open, _dropped, _unreported):
        each.clear()
    _ending = threading.RLock()


# Unlike `atexit`, this runs while executors still take work, which object stores need.
threading._register_atexit(_at_exit)  # type: ignore[attr-defined]
atexit.register(_at_exit, last=True)  # for a manager that a thread makes after the main script has ended
os.register_at_fork(after_in_child=_forget)
