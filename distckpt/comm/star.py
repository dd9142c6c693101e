"""Small messages between rank 0 and every other rank, which arrive whatever the ranks' other threads are doing."""

import selectors
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from distckpt.comm.messages import FrameReader, decode, encode, frame
from distckpt.comm.sockets import NO_SIGNAL, POLL_SECONDS, has_gone_silent

T = TypeVar("T")
SILENCE_CHECK_SECONDS = 2.0


@dataclass(frozen=True)
class Disconnected:
    """Not sent, but given to subscribers as the last message of a connection."""

    timed_out: bool  # the peer's host stopped answering, as opposed to closing the connection


@dataclass
class _Spoke:
    peer: int
    link: socket.socket
    reader: FrameReader = field(default_factory=FrameReader)
    unsent: bytearray = field(default_factory=bytearray)


class Star:
    """Rank 0's connections to all other ranks, or another rank's connection to rank 0.

    Any thread may send, and sending never waits. Messages arrive in order. Subscribers are called on the star's own
    thread, so they must not wait either.
    """

    def __init__(self) -> None:
        self._spokes: list[_Spoke] = []
        self._subscribers: dict[type, list[Callable[[int, Any], None]]] = defaultdict(list)
        self._sending = threading.RLock()  # a signal handler may send while its thread is sending
        self._has_unsent = False
        self._closed = False

    def subscribe(self, kind: type[T], handle: Callable[[int, T], None]) -> None:
        """Have `handle(sender, message)` called for each message of this kind. Subscribe before any rank sends one."""
        self._subscribers[kind].append(handle)

    def start(self, links: dict[int, socket.socket], poll: Callable[[], None]) -> None:
        """Listen to `links`, and call `poll` after each batch of messages and at least once a second."""
        self._spokes = [_Spoke(peer, link) for peer, link in links.items()]
        threading.Thread(target=self._listen, args=(poll,), name="distckpt-star", daemon=True).start()

    def send(self, message: object) -> None:
        """From rank 0 to all other ranks, or from another rank to rank 0."""
        data = frame(encode(message))
        with self._sending:
            if self._closed:
                return
            for spoke in self._spokes:
                spoke.unsent += data
            self._flush()

    def close(self, last_message: object) -> None:
        with self._sending:
            self.send(last_message)
            self._closed = True
        for spoke in self._spokes:
            with suppress(OSError):
                spoke.link.shutdown(socket.SHUT_RDWR)

    def _flush(self) -> None:
        with self._sending:
            for spoke in self._spokes:
                if not spoke.unsent:
                    continue
                try:
                    sent = spoke.link.send(bytes(spoke.unsent), socket.MSG_DONTWAIT | NO_SIGNAL)
                except BlockingIOError:
                    sent = 0
                except OSError:
                    sent = len(spoke.unsent)  # the connection broke, which the listening thread finds out too
                del spoke.unsent[:sent]
            self._has_unsent = any(spoke.unsent for spoke in self._spokes)

    def _listen(self, poll: Callable[[], None]) -> None:
        with selectors.DefaultSelector() as selector:
            for spoke in self._spokes:
                with suppress(OSError, ValueError):  # closed already
                    selector.register(spoke.link, selectors.EVENT_READ, spoke)
            checked_at = time.monotonic()
            while not self._closed:
                for key, _ in selector.select(POLL_SECONDS if self._has_unsent else 1):
                    if message := self._receive(key.data):
                        self._deliver(selector, key, message)
                if time.monotonic() > checked_at + SILENCE_CHECK_SECONDS:
                    checked_at = time.monotonic()
                    self._drop_silent_hosts(selector)
                if self._has_unsent:
                    self._flush()
                poll()

    def _drop_silent_hosts(self, selector: selectors.BaseSelector) -> None:
        for key in list(selector.get_map().values()):
            try:
                silent = has_gone_silent(key.data.link)
            except OSError:  # closed meanwhile
                continue
            if silent:
                self._deliver(selector, key, Disconnected(timed_out=True))

    def _deliver(self, selector: selectors.BaseSelector, key: selectors.SelectorKey, message: object) -> None:
        if isinstance(message, Disconnected):
            selector.unregister(key.fd)
        if not self._closed:
            for handle in self._subscribers[type(message)]:
                handle(key.data.peer, message)

    def _receive(self, spoke: _Spoke) -> object | None:
        try:
            data = spoke.reader.read(spoke.link.recv_into)
        except BlockingIOError:
            return None
        except (EOFError, ConnectionError):
            return Disconnected(timed_out=False)
        except OSError:
            return Disconnected(timed_out=True)
        return None if data is None else decode(data, list(self._subscribers))
