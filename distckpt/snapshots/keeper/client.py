"""How a rank or a launcher reaches a keeper: the process that holds snapshots while the ranks are gone.

A keeper listens on a socket without a file, named after the process whose life it shares. Each request has a
connection of its own, so a rank's forked children inherit none. Both ends talk only to their own user.
"""

import errno
import hashlib
import json
import os
import socket
import struct
import subprocess
import sys
import sysconfig
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from distckpt.processes import ProcessId, pid_space

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_LONGEST_MESSAGE = 1 << 16
_MOST_DESCRIPTORS = 253  # in one message
_START_ATTEMPTS = 100
# The first process ends at once, so that the keeper is not a child that the rank would have to reap.
# The folders that the script has added come last: one may hold a `logging.py`, which came too late to harm the rank.
_KEEPER = (
    "import os, sys; os.fork() and os._exit(0); first, last = (each.split(os.pathsep) for each in sys.argv[1:3]); "
    "sys.path[:] = first + sys.path + last; "
    "from distckpt.snapshots.keeper.server import main; main(*map(int, sys.argv[3:]))"
)


def keeper_name(owner: ProcessId) -> str:
    return hashlib.sha256(f"{pid_space()} {os.getuid()} {tuple(owner)}".encode()).hexdigest()[:16]


def send(link: socket.socket, message: object, descriptors: Sequence[int] = ()) -> None:
    socket.send_fds(link, [json.dumps(message).encode()], descriptors)


def receive(link: socket.socket) -> tuple[Any, list[int]]:
    """Raises ConnectionError if the other end has gone."""
    text, descriptors, _, _ = socket.recv_fds(link, _LONGEST_MESSAGE, _MOST_DESCRIPTORS)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    if not text:
        raise ConnectionResetError(errno.ECONNRESET, "The keeper has ended")
    return json.loads(text), descriptors


def check_same_user(link: socket.socket) -> None:
    _, uid, _ = _CREDENTIALS.unpack(link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    if uid != os.geteuid():
        raise PermissionError(errno.EACCES, f"The process at the other end belongs to user {uid}")


def request(name: str, timeout: float | None, kind: str, descriptors: Sequence[int] = (), **fields: object) -> Any:
    """Call the method `kind` of a Keeper. Raises ConnectionError if that does not run, or ends instead of answering.

    Returns its answer, and before that the (label, descriptor) of each slot that it hands out.
    """
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
        link.settimeout(timeout)
        link.connect(_address(name))
        check_same_user(link)
        send(link, [kind, fields], descriptors)
        slots: list[tuple[Any, int]] = []
        while True:
            message, received = receive(link)
            if not received:
                return slots, message
            slots.append((message, received[0]))


def request_or_start(owner: ProcessId, timeout: float, kind: str, descriptors: Sequence[int], **fields: object) -> Any:
    """Like `request`, to the keeper of `owner`. One that has nothing left to hold may end at any moment."""
    name = keeper_name(owner)
    for attempt in range(_START_ATTEMPTS):
        with suppress(ConnectionRefusedError):
            try:
                return request(name, timeout, kind, descriptors, **fields)
            except (ConnectionResetError, BrokenPipeError):
                if attempt >= 3:
                    raise
        _start(name, owner)
    raise ConnectionRefusedError(errno.ECONNREFUSED, "The keeper's socket is taken, and nothing answers there")


def finish_own_keeper() -> list[str]:
    """For a launcher whose ranks have ended. Returns once its keeper has written what it holds, with any failures."""
    try:
        failures: list[str] = request(keeper_name(ProcessId.of(os.getpid())), None, "finish")[1]
    except (ConnectionError, PermissionError):  # no keeper of ours is listening
        return []
    return failures


def _address(name: str) -> str:
    return f"\0distckpt-keeper-{name}"


def _start(name: str, owner: ProcessId) -> None:
    """Of the ranks that try at once, the one that binds the socket starts the keeper. Requests queue meanwhile."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        try:
            listener.bind(_address(name))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            time.sleep(0.01)
            return
        listener.listen(socket.SOMAXCONN)
        first = os.pathsep.join([sysconfig.get_path("stdlib"), str(Path(__file__).parents[3])])
        last = os.pathsep.join(map(os.path.abspath, sys.path))
        subprocess.run(
            [sys.executable, "-c", _KEEPER, first, last, *map(str, (listener.fileno(), owner.started, owner.pid))],
            pass_fds=[listener.fileno()],
            start_new_session=True,
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            check=False,
        )
