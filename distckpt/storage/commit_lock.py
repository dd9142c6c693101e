"""Let one job at a time commit to a bucket, by a file that the store creates only if it is not there.

The lock is held for a few requests, so it needs no heartbeat, and a job that dies at any other time leaves nothing.
A lock that stays was its holder's when that died. It is taken over by creating its successor, a file that is named
after its token, so that of two who find it abandoned only one succeeds.
"""

import errno
import hashlib
import logging
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from distckpt.processes import ProcessId, pid_space
from distckpt.storage.base import Storage

log = logging.getLogger("distckpt")

NAME = ".distckpt.commit"
ABANDONED_SECONDS = 20.0
_POLL_SECONDS = 0.2

Create = Callable[[str, bytes], None]  # raises FileExistsError

_live: set[bytes] = set()  # the tokens that threads of this process are using


@contextmanager
def held(
    storage: Storage, create: Create, delete: Callable[[str], None], progress: Callable[[], None]
) -> Iterator[None]:
    """Wait for the lock, and hold it. A server that cannot write conditionally goes without."""
    token = _new_token()
    names: list[str] = []
    _live.add(token)
    try:
        try:
            names = _acquire(storage, create, delete, token, progress)
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
        yield
    finally:
        try:
            for name in names:  # the first one first: that tells a late successor that it came too late
                with suppress(FileNotFoundError):
                    delete(name)
        except OSError as error:
            log.warning("Could not release %s, which may hold up the next commit: %s", storage.path(NAME), error)
        finally:
            _live.discard(token)


def _acquire(
    storage: Storage, create: Create, delete: Callable[[str], None], token: bytes, progress: Callable[[], None]
) -> list[str]:
    """Returns the files to delete on release: the abandoned ones, and then ours."""
    first_seen: dict[bytes, float] = {}
    abandoned: dict[str, bytes] = {}
    name = NAME
    while True:
        try:
            create(name, token)
            holder: bytes | None = token
        except FileExistsError:
            holder = _read(storage, name)  # ours, if the answer to an earlier try was lost
        if holder == token:
            if not abandoned or _read(storage, NAME) == abandoned[NAME]:
                return [*abandoned, name]
            delete(name)  # Another successor has come and gone.
        elif holder is not None:
            waited = time.monotonic() - first_seen.setdefault(holder, time.monotonic())
            if waited > ABANDONED_SECONDS or _has_ended(holder):
                abandoned[name] = holder
                name = f"{NAME}-{hashlib.sha256(name.encode() + holder).hexdigest()[:16]}"
                continue
        abandoned, name = {}, NAME
        progress()
        time.sleep(_POLL_SECONDS)


def _read(storage: Storage, name: str) -> bytes | None:
    try:
        return storage.read(name, 4096)
    except FileNotFoundError:
        return None


def _has_ended(token: bytes) -> bool:
    """Whether its holder is known to be gone, as after a restart on the same machine."""
    parts = re.fullmatch(r"\w+ ([0-9]+) ([0-9]+) (.+)", token.decode(errors="replace"))
    if not parts or parts[3] != pid_space():
        return False
    holder = ProcessId(int(parts[1]), int(parts[2]))
    return token not in _live if holder.pid == os.getpid() else not holder.is_running()


def _new_token() -> bytes:
    pid, started = ProcessId.of(os.getpid())
    return f"{secrets.token_hex(8)} {pid} {started} {pid_space()}".encode()
