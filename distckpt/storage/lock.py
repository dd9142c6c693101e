"""The writer's lock on a folder, shared by the processes of one attempt.

Each holder has a shared lock on one byte of the file, and the first wrote its nonce there. A second byte is a gate
that is held around locking and writing, so nobody reads the nonce of a holder that has gone. These are lockf locks
because a forked child would keep a flock after its parent is killed.

On NFSv3 the locks of a host that has vanished never expire. So each holder touches the file every second, and a file
that is locked but stays untouched is replaced by a new one.
"""

import errno
import fcntl
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from distckpt.storage.direct import UNSUPPORTED, sync

log = logging.getLogger("distckpt")

NAME = ".distckpt.lock"
HEARTBEAT_SECONDS = 1.0
ABANDONED_SECONDS = 20.0
# Beyond the text, which could not be read otherwise where locks are mandatory (SMB).
_GATE, _HOLD, _REPLACE = range(1 << 20, (1 << 20) + 3)

Key = tuple[int, int]  # a file's device and inode


class _HeldLock:
    """This process's lock on one file, with the thread that shows other hosts that it lives."""

    def __init__(self, descriptor: int, path: str) -> None:
        self.descriptor, self.path = descriptor, path
        self.users: set[object] = set()
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="distckpt-lock", daemon=True)
        self._thread.start()

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):  # An outage may pass. If the lock is lost meanwhile, the next commit finds out.
                os.utime(self.descriptor)

    def close(self) -> None:
        self._released.set()
        self._thread.join()
        os.close(self.descriptor)


# Closing any descriptor of a file drops all of the process's locks on it, so there is only ever one.
_held: dict[Key, _HeldLock] = {}
_mutex = threading.RLock()


def _forget() -> None:
    global _mutex
    _mutex = threading.RLock()
    _held.clear()


os.register_at_fork(after_in_child=_forget)


def acquire(path: str, nonce: str, progress: Callable[[], None]) -> Callable[[], None]:
    """Take the lock, or raise BlockingIOError. Returns the function that releases it."""
    user = object()
    with _mutex:
        key = _key_at(path)
        if key is None or key not in _held:
            descriptor = _open_locked(path, nonce, progress)
            if descriptor is None:
                return lambda: None
            key = _key(os.fstat(descriptor))
            _held[key] = _HeldLock(descriptor, path)
        _held[key].users.add(user)

    def release() -> None:
        with _mutex:
            if key in _held and user in _held[key].users:
                _held[key].users.remove(user)
                if not _held[key].users:
                    _held.pop(key).close()

    return release


def check_still_ours(path: str) -> None:
    """Raise BlockingIOError if this process took the lock, and another job has since found it abandoned."""
    if any(held.path == path for held in list(_held.values())) and _key_at(path) not in (None, *_held):
        raise BlockingIOError(errno.EAGAIN, "Another job took over the lock while this one was not responding", path)


def running_holder(path: str) -> str | None:
    """Who is seen to touch the file. It takes no lock, so it can get in no job's way."""
    with _mutex, suppress(FileNotFoundError, PermissionError):
        if _key_at(path) in _held:  # closing the file would drop that lock
            return _name_of_this_process()
        first, deadline = None, time.monotonic() + 1.5 * HEARTBEAT_SECONDS
        while time.monotonic() < deadline:
            with open(path, "rb") as file:  # anew each time, for NFS
                touched = os.fstat(file.fileno()).st_mtime_ns
                if first not in (None, touched):
                    return _read_text(file.fileno())[1]
            first = touched
            time.sleep(0.05)
    return None


def _name_of_this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _key(status: os.stat_result) -> Key:
    return status.st_dev, status.st_ino


def _key_at(path: str) -> Key | None:
    return _key(os.stat(path)) if os.path.exists(path) else None


def _open_locked(path: str, nonce: str, progress: Callable[[], None]) -> int | None:
    """The locked descriptor, or None where there are no locks to be had."""
    try:
        return _wait_for(path, nonce, progress)
    except OSError as error:
        if error.errno in (*UNSUPPORTED, errno.ENOLCK):
            return None
        if isinstance(error, PermissionError) and os.path.exists(path):  # left by another user of a shared folder
            return None
        raise


def _wait_for(path: str, nonce: str, progress: Callable[[], None]) -> int:
    """Try until the lock is ours, or its holder shows that it lives."""
    touched, since = None, time.monotonic()
    refused_at = None  # the file's time when another job was first found to hold it
    while True:
        # Opened anew each time, since only that makes NFS ask the server for the file's time.
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            at_gate = _try(descriptor, fcntl.LOCK_EX, _GATE)
            status = os.fstat(descriptor)
            if at_gate and _key(status) == _key_at(path) and _join(descriptor, nonce):
                locked, descriptor = descriptor, -1
                return locked
            theirs, holder = _read_text(descriptor)
            if (_key(status), status.st_mtime_ns) != touched:
                touched, since = (_key(status), status.st_mtime_ns), time.monotonic()
            if at_gate and theirs != nonce:
                refused_at = refused_at or touched
                if touched != refused_at:
                    raise BlockingIOError(errno.EAGAIN, f"Locked by {holder}, which is running. Stop it first", path)
            if time.monotonic() - since > ABANDONED_SECONDS:
                _remove_abandoned(descriptor, path, holder, time.monotonic() - since)
                refused_at = None
        except OSError as error:
            if error.errno != errno.ESTALE:  # NFS, when another host has just replaced the file
                raise
        finally:
            if descriptor != -1:
                os.close(descriptor)
        progress()  # The storage answers, and the job's timeout may be shorter than this wait.
        time.sleep(0.05 if refused_at else 0.005)


def _join(descriptor: int, nonce: str) -> bool:
    """With the gate held: take the lock if it is free, or share it if it is our attempt's."""
    if _try(descriptor, fcntl.LOCK_EX, _HOLD):
        os.ftruncate(descriptor, 0)
        os.pwrite(descriptor, f"{nonce}\n{_name_of_this_process()}\n".encode(), 0)
        sync(descriptor)
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, _HOLD)
    if _read_text(descriptor)[0] != nonce or not _try(descriptor, fcntl.LOCK_SH, _HOLD):
        return False
    fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, _GATE)
    return True


def _read_text(descriptor: int) -> tuple[str, str]:
    """The holder's nonce and its name."""
    nonce, holder, *_ = *os.pread(descriptor, 4096, 0).decode(errors="replace").split("\n"), ""
    return nonce, holder or "another process"


def _remove_abandoned(descriptor: int, path: str, holder: str, silence: float) -> None:
    """Several may find it abandoned at once. Only one removes it, and none the new file that follows it."""
    if not _try(descriptor, fcntl.LOCK_EX, _REPLACE):
        if silence > 2 * ABANDONED_SECONDS:
            raise BlockingIOError(errno.EAGAIN, f"Locked by {holder}, which is silent. If it is gone, remove", path)
    elif _key(os.fstat(descriptor)) == _key_at(path):
        log.warning("Taking over %s from %s, which has shown no sign of life for %.0f s", path, holder, silence)
        os.unlink(path)


def _try(descriptor: int, kind: int, byte: int) -> bool:
    try:
        fcntl.lockf(descriptor, kind | fcntl.LOCK_NB, 1, byte)
    except OSError as error:
        if error.errno not in (errno.EAGAIN, errno.EACCES):
            raise
        return False
    return True
