"""How a connection between two ranks is opened. Neither side ever waits on a single connection.

The rank that dials sends a `Hello`. The listener accepts it only if it has the job's nonce and is meant for this rank,
so an address that leads to the wrong host does no harm. Several addresses may lead to the right one, so the dialler
then confirms the connection that it keeps.
"""

import errno
import os
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from distckpt.comm.sockets import NO_SIGNAL, POLL_SECONDS, track, tune

_HELLO = struct.Struct("<32s8sII")
_ACCEPTED, _CONFIRMED = b"\x06", b"\x11"
# Connections that have not said hello, such as health checks. Beyond this many, and one for each rank, the oldest go.
MAX_SILENT_CONNECTIONS = 64
_BIND_ATTEMPTS = 20


@dataclass(frozen=True)
class Hello:
    nonce: str
    channel: str
    sender: int
    receiver: int

    def pack(self) -> bytes:
        return _HELLO.pack(self.nonce.encode(), self.channel.encode(), self.sender, self.receiver)

    @staticmethod
    def unpack(data: bytes) -> "Hello":
        nonce, channel, sender, receiver = _HELLO.unpack(data)
        return Hello(nonce.decode("latin-1"), channel.rstrip(b"\0").decode("latin-1"), sender, receiver)


class Dial:
    """One connection in the making, which the thread that wants it drives by `poll`.

    Args:
        plan: The addresses in the order in which to try them, each with the seconds for which it is tried before
            the next is tried beside it. An attempt ends only when it fails, so a listener may be as late as it likes.
    """

    def __init__(self, hello: Hello, port: int, plan: Sequence[tuple[str, float]]) -> None:
        self.hello = hello
        self.address = ""  # the one that worked
        self._port = port
        self._addresses = [address for address, _ in plan]
        self._untried = list(plan)
        self._next_attempt_at = 0.0
        self._errors: dict[str, str] = {}
        self._attempts = selectors.PollSelector()

    def poll(self) -> socket.socket | None:
        """The connection, or None after a short wait. Raises ConnectionError once every address has failed."""
        end = time.monotonic() + POLL_SECONDS
        while (seconds := end - time.monotonic()) > 0:
            if link := self._advance(seconds):
                return link
        return None

    def describe(self) -> str:
        """What became of each address."""
        outcomes = (f"{address}: {self._errors.get(address, 'no answer')}" for address in self._addresses)
        return f"port {self._port} at {'; '.join(outcomes)}"

    def close(self) -> None:
        for key in list(self._attempts.get_map().values()):
            link: Any = key.fileobj
            link.close()

    def _advance(self, seconds: float) -> socket.socket | None:
        while self._untried and (not self._attempts.get_map() or time.monotonic() >= self._next_attempt_at):
            self._begin_attempt()
        if not self._attempts.get_map():
            raise ConnectionError(self.describe())
        ready = [key for key, _ in self._attempts.select(seconds)]
        for key in sorted(ready, key=lambda key: self._addresses.index(key.data)):
            link: Any = key.fileobj
            try:
                if key.events == selectors.EVENT_WRITE:
                    self._say_hello(link, key.data)
                else:
                    return self._confirm(link, key.data)
            except OSError as error:
                self._errors[key.data] = error.strerror or str(error)
                self._attempts.unregister(link)
                link.close()
        return None

    def _begin_attempt(self) -> None:
        address, head_start = self._untried.pop(0)
        try:
            with ExitStack() as on_failure:
                family, target = _socket_address(address, self._port)
                link = on_failure.enter_context(track(socket.socket(family)))
                link.setblocking(False)
                with suppress(BlockingIOError):
                    link.connect(target)
                on_failure.pop_all()
        except OSError as error:
            self._errors[address] = error.strerror or str(error)
        else:
            self._attempts.register(link, selectors.EVENT_WRITE, address)
            self._next_attempt_at = time.monotonic() + head_start

    def _say_hello(self, link: socket.socket, address: str) -> None:
        if code := link.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(code, os.strerror(code))
        link.send(self.hello.pack(), NO_SIGNAL)
        self._attempts.modify(link, selectors.EVENT_READ, address)

    def _confirm(self, link: socket.socket, address: str) -> socket.socket:
        if link.recv(1) != _ACCEPTED:
            raise ConnectionRefusedError("another process listens there")
        link.send(_CONFIRMED, NO_SIGNAL)
        tune(link)
        self._attempts.unregister(link)
        self.close()
        self.address = address
        return link


class Listener:
    """Listens on one port of the given addresses, or of all if there are none. Its own thread shakes hands."""

    def __init__(self, addresses: Sequence[str], world: int) -> None:
        self._servers = _listen_on(addresses) if addresses else [_listen_on_all()]
        self.port: int = self._servers[0].getsockname()[1]
        self._max_silent = MAX_SILENT_CONNECTIONS + world
        self._silent: dict[socket.socket, bytes] = {}  # with the part of the hello that has come; the oldest first
        self._accepted: dict[socket.socket, Hello] = {}  # but not confirmed
        self._stop, self._stopped = map(track, socket.socketpair())
        self._selector = selectors.PollSelector()
        self._thread: threading.Thread | None = None

    def start(self, is_welcome: Callable[[Hello], bool], keep: Callable[[Hello, socket.socket], None]) -> None:
        self._thread = threading.Thread(
            target=self._serve, args=(is_welcome, keep), name="distckpt-accept", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        with suppress(OSError):  # closed before
            self._stop.shutdown(socket.SHUT_WR)
        if self._thread is None:
            self._close_sockets()
        elif self._thread is not threading.current_thread():
            self._thread.join(POLL_SECONDS)

    def _close_sockets(self) -> None:
        for link in (*self._servers, *self._silent, *self._accepted, self._stop, self._stopped):
            link.close()

    def _serve(self, is_welcome: Callable[[Hello], bool], keep: Callable[[Hello, socket.socket], None]) -> None:
        for server in (*self._servers, self._stopped):
            server.setblocking(False)
            self._selector.register(server, selectors.EVENT_READ)
        while True:
            for key, _ in self._selector.select():
                link: Any = key.fileobj
                if link is self._stopped:
                    self._close_sockets()
                    return
                if link in self._servers:
                    self._accept(link)
                    continue
                try:
                    if link in self._silent:
                        self._read_hello(link, is_welcome)
                    elif link in self._accepted:
                        self._read_confirmation(link, keep)
                except BlockingIOError:
                    continue
                except OSError:
                    self._drop(link)

    def _accept(self, server: socket.socket) -> None:
        try:
            link, _ = server.accept()
        except OSError:
            time.sleep(0.01)  # the caller has gone, or descriptors have run out: neither is helped by spinning
            return
        track(link).setblocking(False)
        self._silent[link] = b""
        self._selector.register(link, selectors.EVENT_READ)
        if len(self._silent) > self._max_silent:
            self._drop(next(iter(self._silent)))

    def _read_hello(self, link: socket.socket, is_welcome: Callable[[Hello], bool]) -> None:
        more = link.recv(_HELLO.size - len(self._silent[link]))
        self._silent[link] += more
        if not more:
            self._drop(link)
        elif len(self._silent[link]) == _HELLO.size:
            hello = Hello.unpack(self._silent.pop(link))
            if is_welcome(hello):
                self._accepted[link] = hello
                link.send(_ACCEPTED, NO_SIGNAL)
            else:
                self._drop(link)

    def _read_confirmation(self, link: socket.socket, keep: Callable[[Hello, socket.socket], None]) -> None:
        if link.recv(1) != _CONFIRMED:
            self._drop(link)
            return
        tune(link)
        self._selector.unregister(link)
        keep(self._accepted.pop(link), link)

    def _drop(self, link: socket.socket) -> None:
        self._silent.pop(link, None)
        self._accepted.pop(link, None)
        self._selector.unregister(link)
        link.close()


def _socket_address(address: str, port: int) -> tuple[socket.AddressFamily, Any]:
    """A link-local address ends with the name of its interface, which is taken to be the same on every host."""
    family, _, _, _, target = socket.getaddrinfo(address, port, flags=socket.AI_NUMERICHOST)[0]
    return family, target


def _listen_on_all() -> socket.socket:
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return track(socket.create_server(("", 0), family=family, backlog=4096, dualstack_ipv6=both))


def _listen_on(addresses: Sequence[str]) -> list[socket.socket]:
    for _ in range(_BIND_ATTEMPTS):
        servers: list[socket.socket] = []
        with ExitStack() as on_failure:
            for address in addresses:
                family, target = _socket_address(address, servers[0].getsockname()[1] if servers else 0)
                try:
                    server = socket.create_server(target, family=family, backlog=4096)
                except OSError as error:
                    if error.errno == errno.EADDRINUSE:
                        break  # the port that was free on the first address is taken on this one
                    if error.errno != errno.EADDRNOTAVAIL:  # an address that is configured, but not in use
                        raise
                else:
                    servers.append(on_failure.enter_context(track(server)))
            else:
                if servers:
                    on_failure.pop_all()
                    return servers
    raise OSError(f"cannot listen on {', '.join(addresses)}")
