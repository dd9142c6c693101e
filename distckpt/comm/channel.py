"""Bytes and messages between two ranks, on the connections of one thread."""

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from distckpt.comm.failure_detector import FailureDetector
from distckpt.comm.messages import frame, read_frame
from distckpt.comm.transport import NO_SIGNAL, POLL_SECONDS, Links
from distckpt.errors import PeerError


class Channel:
    """One thread's connections to the other ranks. It may lend the sending to a second thread while it receives.

    Args:
        in_background: The thread is one of distckpt's own, and not the caller's.
        times_out: A wait for a peer ends after the timeout. If not, it ends only when a rank is known to have failed.
    """

    def __init__(
        self, name: str, links: Links | None, detector: FailureDetector, *, in_background: bool, times_out: bool
    ) -> None:
        self.name = name
        self.detector = detector
        self.rank = detector.rank
        self.world = detector.world
        self.in_background = in_background
        self.operation = "a call to distckpt"  # names the work in errors
        self._times_out = times_out
        self._links = links
        self._broken: str | None = None

    def send_message(self, peer: int, message: bytes) -> None:
        self.send(peer, frame(message))

    def receive_message(self, peer: int) -> bytes:
        def fill(buffer: memoryview) -> int:
            self.receive(peer, buffer)
            return len(buffer)

        return read_frame(fill)

    def send(self, peer: int, buffer: bytes | memoryview) -> None:
        self._move(peer, memoryview(buffer), lambda view: self._outgoing(peer).send(view, NO_SIGNAL))

    def receive(self, peer: int, buffer: memoryview) -> None:
        self._move(peer, memoryview(buffer), lambda view: self._incoming(peer).recv_into(view, 0, socket.MSG_WAITALL))

    def check_usable(self) -> None:
        if reason := self._broken or self.detector.failure:
            raise PeerError(reason)

    def break_off(self, reason: str) -> NoReturn:
        """The ranks are out of step, so nothing that follows could be understood."""
        self._broken = reason
        raise PeerError(reason)

    @contextmanager
    def broken_if_interrupted(self) -> Iterator[None]:
        """After half a message, as Ctrl-C may leave, nothing more can be understood."""
        try:
            yield
        except BaseException as error:
            self._broken = str(error) if isinstance(error, PeerError) else f"{self.operation} was interrupted"
            raise

    def _move(self, peer: int, view: memoryview, step: Callable[[memoryview], int]) -> None:
        view = view.cast("B") if view.nbytes else memoryview(b"")
        waiting = self.detector.waiting(self.name, self.operation, peer, times_out=self._times_out)
        with self.broken_if_interrupted(), waiting as check:
            while view:
                try:
                    moved = step(view)
                except (BlockingIOError, TimeoutError):
                    check()
                    continue
                except OSError:
                    moved = 0
                if not moved:
                    self.detector.lost(peer, self.operation)
                if len(view) > 1 << 16:
                    self.detector.report_progress()
                view = view[moved:]

    def _outgoing(self, peer: int) -> socket.socket:
        links = self._links
        assert links
        if (self.name, peer) not in links.outgoing:
            try:
                links.outgoing[self.name, peer] = links.dial(links.peers[peer], links.nonce, self.name)
            except TimeoutError:
                time.sleep(POLL_SECONDS)
                raise
        return links.outgoing[self.name, peer]

    def _incoming(self, peer: int) -> socket.socket:
        links, key = self._links, (self.name, peer)
        assert links
        with links.arrival:
            if not links.arrival.wait_for(lambda: key in links.incoming, POLL_SECONDS):
                raise TimeoutError
        return links.incoming[key]
