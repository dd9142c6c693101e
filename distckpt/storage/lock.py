"""The writer's lock on a folder, shared by the processes of one attempt.

Each holder has a shared lock on one byte of the file, and the first wrote its nonce there. A second byte is a gate
that is held around locking and writing, so nobody reads the nonce of a holder that has gone. These are lockf locks
because a forked child would keep a flock after its parent is killed.
"""

import errno
import fcntl
import os
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from distckpt.storage.direct import UNSUPPORTED, sync

NAME = ".distckpt.lock"
# Beyond the text, which could not be read otherwise where locks are mandatory (SMB).
_GATE, _HOLD = 1 << 20, (1 << 20) + 1
_GATE_SECONDS = 60


@dataclass
class _Held:
    descriptor: int
    users: set[object] = field(default_factory=set)


# Closing any descriptor of a file drops all of the process's locks on it, so there is only ever one.
_held: dict[tuple[int, int], _Held] = {}
_mutex = threading.RLock()


def _forget() -> None:
    global _mutex
    _mutex = threading.RLock()
    _held.clear()


os.register_at_fork(after_in_child=_forget)


def acquire(path: str, nonce: str) -> Callable[[], None]:
    """Take the lock, or raise BlockingIOError. Returns the function that releases it."""
    user = object()
    with _mutex:
        key = _key(os.stat(path)) if os.path.exists(path) else None
        if key is None or key not in _held:
            descriptor = _open_locked(path, nonce)
            if descriptor is None:
                return lambda: None
            key = _key(os.fstat(descriptor))
            _held[key] = _Held(descriptor)
        _held[key].users.add(user)

    def release() -> None:
        with _mutex:
            if key in _held and user in _held[key].users:
                _held[key].users.remove(user)
                if not _held[key].users:
                    os.close(_held.pop(key).descriptor)

    return release


def _key(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _open_locked(path: str, nonce: str) -> int | None:
    """The locked descriptor, or None where there are no locks to be had."""
    descriptor = None
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        _join(descriptor, path, nonce)
        return descriptor
    except BaseException as error:
        if descriptor is not None:
            os.close(descriptor)
        if isinstance(error, OSError) and error.errno in (*UNSUPPORTED, errno.ENOLCK):
            return None
        if isinstance(error, PermissionError) and os.path.exists(path):  # left by another user of a shared folder
            return None
        raise


def _join(descriptor: int, path: str, nonce: str) -> None:
    deadline = time.monotonic() + _GATE_SECONDS
    while not _try(descriptor, fcntl.LOCK_EX, _GATE):
        if time.monotonic() > deadline:
            raise BlockingIOError(errno.EAGAIN, "Locked by a process that does not answer", path)
        time.sleep(0.005)
    if _try(descriptor, fcntl.LOCK_EX, _HOLD):
        os.ftruncate(descriptor, 0)
        os.pwrite(descriptor, f"{nonce}\nprocess {os.getpid()} on {socket.gethostname()}\n".encode(), 0)
        sync(descriptor)
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, _HOLD)
    theirs, _, holder = os.pread(descriptor, 4096, 0).decode(errors="replace").partition("\n")
    if theirs != nonce or not _try(descriptor, fcntl.LOCK_SH, _HOLD):
        raise BlockingIOError(errno.EAGAIN, f"Locked by {holder.strip() or 'another process'}", path)
    fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, _GATE)


def _try(descriptor: int, kind: int, byte: int) -> bool:
    try:
        fcntl.lockf(descriptor, kind | fcntl.LOCK_NB, 1, byte)
    except OSError as error:
        if error.errno not in (errno.EAGAIN, errno.EACCES):
            raise
        return False
    return True
