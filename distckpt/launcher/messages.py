"""What a rank tells `distckpt run`. Under another launcher there is nobody to tell, and these calls do nothing."""

import json
import logging
import os
import secrets
import select
import socket
import struct
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

log = logging.getLogger("distckpt")

PID_VARIABLE = "DISTCKPT_LAUNCHER_PID"
_SOCKET_VARIABLE = "DISTCKPT_LAUNCHER_SOCKET"
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
LONGEST_MESSAGE = 1 << 20


def launcher_pid() -> int | None:
    """The `distckpt run` that started this process, directly or not."""
    pid = os.environ.get(PID_VARIABLE, "")
    return int(pid) if pid.isdecimal() else None


def report_deadline(deadline: float | None) -> None:
    """The job is not to be restarted after this `time.time()`. Each report replaces the one before."""
    _send("deadline", deadline)


def report_frozen(ranks: Iterable[int]) -> None:
    """These ranks of the default process group do not answer, so waiting for them to end is useless."""
    _send("frozen", sorted(ranks))


def report_import(module: str, variables: Mapping[str, str | None]) -> None:
    """The script imports this module now, and has set these variables for it."""
    _send("imported", [module, variables])


def _send(kind: str, value: Any) -> None:
    if name := os.environ.get(_SOCKET_VARIABLE):
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.settimeout(1)
                sender.sendto(json.dumps([kind, value]).encode(), f"\0{name}")
        except OSError as error:  # the launcher has ended, or this rank runs in a container of its own
            log.debug("Could not reach the launcher: %s", error)


class Inbox:
    """The launcher's end. It calls the handler of each kind of message, one call at a time.

    It has a thread of its own, because torchrun's agent blocks while it waits for ranks to end. The socket has no
    file, so nothing stays behind after a kill. Other users can reach it, and their messages are dropped.
    """

    def __init__(self, **handlers: Callable[[Any], None]) -> None:
        self._handlers = handlers
        self._reading = threading.Lock()
        self._socket: socket.socket | None = None

    def open(self) -> None:
        """Listen for as long as this process lives, and tell the processes that it starts where."""
        name = f"distckpt-launcher-{secrets.token_hex(8)}"
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._socket.setblocking(False)
        self._socket.bind(f"\0{name}")
        os.environ[_SOCKET_VARIABLE] = name
        threading.Thread(target=self._listen, args=[self._socket], name="distckpt-inbox", daemon=True).start()

    def drain(self) -> None:
        """When this returns, every message that was sent before the call has been handled."""
        with self._reading:
            while self._socket:
                try:
                    text, extras, _, _ = self._socket.recvmsg(LONGEST_MESSAGE, socket.CMSG_SPACE(_CREDENTIALS.size))
                except BlockingIOError:
                    return
                _, uid, _ = _CREDENTIALS.unpack(extras[0][2])
                if uid == os.getuid():
                    kind, value = json.loads(text)
                    self._handlers[kind](value)

    def _listen(self, listener: socket.socket) -> None:
        poller = select.poll()
        poller.register(listener, select.POLLIN)
        while poller.poll():
            self.drain()
