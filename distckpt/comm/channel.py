"""Bytes and messages between two ranks, on the connections of one thread."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from distckpt.comm.failure_detector import FailureDetector
from distckpt.comm.messages import frame, read_frame
from distckpt.comm.sockets import NO_SIGNAL
from distckpt.comm.transport import Links
from distckpt.errors import PeerError

_BULK_BYTES = 1 << 16  # moving more than this counts as progress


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

    def sibling(self, name: str) -> "Channel":
        """A channel like this one, for another thread."""
        return Channel(name, self._links, self.detector, in_background=self.in_background, times_out=self._times_out)

    def send_message(self, peer: int, message: bytes) -> None:
        self.send(peer, frame(message))

    def receive_message(self, peer: int) -> bytes:
        def fill(buffer: memoryview) -> int:
            self.receive(peer, buffer)
            return len(buffer)

        return read_frame(fill)

    def send(self, peer: int, buffer: bytes | memoryview) -> None:
        def send_some(links: Links, view: memoryview) -> int | None:
            link = links.outgoing(self.name, peer)
            return link.send(view, NO_SIGNAL) if link else None

        self._move(peer, memoryview(buffer), send_some)

    def receive(self, peer: int, buffer: memoryview) -> None:
        """Fill `buffer`."""

        def receive_some(links: Links, view: memoryview) -> int | None:
            link = links.incoming(self.name, peer)
            return link.recv_into(view, 0, socket.MSG_WAITALL) if link else None

        self._move(peer, memoryview(buffer), receive_some)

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

    def _move(self, peer: int, view: memoryview, move_some: Callable[[Links, memoryview], int | None]) -> None:
        """`move_some` returns the bytes that it moved, or None while there is no connection yet."""
        assert self._links
        view = view.cast("B") if view.nbytes else memoryview(b"")
        waiting = self.detector.waiting(self.name, self.operation, peer, times_out=self._times_out)
        with self.broken_if_interrupted(), waiting as check:
            while view:
                try:
                    moved = move_some(self._links, view)
                except BlockingIOError:
                    moved = None
                except OSError as error:
                    self.detector.lost(peer, self.operation, error.strerror or str(error))
                if moved is None:
                    check()
                    continue
                if moved == 0:
                    self.detector.lost(peer, self.operation, "closed by the peer")
                if len(view) > _BULK_BYTES:
                    self.detector.report_progress()
                view = view[moved:]
