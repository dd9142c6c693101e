"""Tells slow from frozen from dead, and names the ranks at fault.

Every rank keeps one connection to rank 0, which passes on the news: progress, departures and failures. A connection
that breaks is a death. A wait that outlasts the timeout with no progress anywhere asks rank 0 for a roll call.
"""

import json
import selectors
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TypeVar

from distckpt.comm.ranks import describe, mask_of
from distckpt.comm.transport import POLL_SECONDS
from distckpt.errors import PeerError

T = TypeVar("T")
WAITING, STORAGE, AWAY = "waiting", "storage", "away"  # the answers to a roll call


class FailureDetector:
    def __init__(self, rank: int, world: int, timeout: float) -> None:
        self.rank, self.world, self.timeout = rank, world, timeout
        self.failure: str | None = None
        self.finished: Counter[str] = Counter()  # gathers, by channel
        self._grace = min(max(timeout / 10, 1.0), 2.0)  # for ranks to answer a roll call
        self._links: dict[int, socket.socket] = {}
        self._sending = threading.Lock()
        self._waiting: dict[int, str] = {}  # thread -> channel, or STORAGE
        self._progress = self._told = -timeout
        self._left: tuple[int, dict[str, int]] | None = None  # the first rank to leave, and its `finished`
        self._roll: tuple[float, str, dict[int, str]] | None = None  # end, complaint, answers
        self._closed = False

    def start(self, links: dict[int, socket.socket]) -> None:
        self._links = links
        threading.Thread(target=self._listen, name="distckpt-watch", daemon=True).start()

    def report_progress(self) -> None:
        """Note that bytes moved. That holds off every rank's deadline."""
        self._progress = now = time.monotonic()
        if now - self._told > min(self.timeout / 10, 5):
            self._told = now
            self._send("tick")

    @contextmanager
    def waiting(
        self, channel: str, what: str, peer: int | None, *, times_out: bool = True
    ) -> Iterator[Callable[[], None]]:
        """Yields a function to call between polls, which raises PeerError once waiting is hopeless."""
        began = polled = time.monotonic()
        asked, excused = 0.0, False

        def check() -> None:
            nonlocal began, polled, asked, excused
            now = time.monotonic()
            if now - polled > self.timeout / 2 + POLL_SECONDS and not excused:
                began, excused = now, True  # this process was suspended, as a scheduler does to a whole job
            polled = now
            if self._left and peer is not None and self._left[1].get(channel, 0) <= self.finished[channel]:
                self.fail(f"rank {self._left[0]} left (it raised an error or ended) and took no part in {what}")
            if self.failure:
                raise PeerError(self.failure)
            if not asked and times_out and now > max(began, self._progress) + self.timeout:
                asked = now
                whom = "its storage" if peer is None else f"rank {peer}"
                complaint = f"no progress for {self.timeout:g} s in {what}, where rank {self.rank} waited for {whom}"
                if self.world == 1:
                    self.fail(complaint)
                elif self.rank == 0:
                    self._handle(0, "roll", channel, complaint)
                else:
                    self._send("roll", channel, complaint)
            elif asked and now > asked + 2 * self._grace + POLL_SECONDS:
                self.fail(f"no progress for {self.timeout:g} s in {what}: rank 0 is frozen or cut off")

        self._waiting[threading.get_ident()] = STORAGE if peer is None else channel
        try:
            yield check
        finally:
            self._waiting.pop(threading.get_ident(), None)

    def finish(self, future: "Future[T]", channel: str, what: str) -> None:
        """Wait for this rank's own background work to end, well or not, under the same deadline as for a peer."""
        with self.waiting(channel, what, None) as check:
            while not future.done() and not wait([future], POLL_SECONDS).done:
                check()

    def result(self, future: "Future[T]", channel: str, what: str) -> T:
        self.finish(future, channel, what)
        return future.result()

    def lost(self, peer: int, what: str) -> NoReturn:
        """A connection broke. Its rank may only have given up on another, so the news gets a moment to arrive."""
        deadline = time.monotonic() + self._grace
        while not (self.failure or self._left) and time.monotonic() < deadline:
            time.sleep(0.01)
        if self._left:
            self.fail(f"rank {self._left[0]} left (it raised an error or ended) and took no part in {what}")
        self.fail(f"rank {self.rank} lost its connection to rank {peer} in {what}: it died, or the network failed")

    def fail(self, message: str) -> NoReturn:
        self._handle(self.rank, "fail", message)
        raise PeerError(self.failure)

    def close(self) -> None:
        """Say how far this rank got, so that whoever expects more of it fails at once, and nobody else does."""
        self._send("bye", self.rank, self.finished)
        self._closed = True
        # A save that is still in flight is about to lose its lock, so it must neither commit nor prune.
        self.failure = self.failure or "the manager was closed meanwhile"
        for link in list(self._links.values()):
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def _send(self, *message: Any) -> None:
        line = json.dumps(message).encode() + b"\n"
        with self._sending:
            for link in list(self._links.values()):
                with suppress(OSError):  # a broken link is noticed by its reader, a full one by the roll call
                    link.send(line, socket.MSG_DONTWAIT | getattr(socket, "MSG_NOSIGNAL", 0))

    def _handle(self, sender: int, kind: str, *details: Any) -> None:
        hub = self.rank == 0
        if kind == "tick" and hub:
            self.report_progress()
        elif kind == "tick":
            self._progress = time.monotonic()
        elif kind == "fail" and not self.failure:
            # Told first: whoever sees `failure` may close the links at once.
            if hub or sender == self.rank:
                self._send(kind, *details)
            self.failure = self.failure or details[0]
        elif kind == "bye":
            if details[0] == sender:
                self._links.pop(sender, None)
            if not self._left:
                if hub:
                    self._send(kind, *details)
                self._left = details[0], details[1]
        elif kind == "roll" and not hub:
            self._send("here", self._answer(details[0]))
        elif kind == "roll" and not self._roll:
            answers = {0: self._answer(details[0])}
            self._roll = time.monotonic() + self._grace, details[1], answers
            self._send(kind, *details)
        elif kind == "here" and self._roll:
            self._roll[2][sender] = details[0]

    def _answer(self, channel: str) -> str:
        waits = list(self._waiting.values())
        # Background threads that wait for no peer are in storage. The caller's may be anywhere in the user's code.
        return WAITING if channel in waits else STORAGE if STORAGE in waits or channel != "caller" else AWAY

    def _listen(self) -> None:
        with selectors.DefaultSelector() as selector:
            for peer, link in list(self._links.items()):
                with suppress(OSError, ValueError):
                    selector.register(link, selectors.EVENT_READ, (peer, bytearray()))
            while not self._closed:
                for key, _ in selector.select(POLL_SECONDS if self._roll else 1):
                    if not self._receive(*key.data):
                        selector.unregister(key.fd)
                if self._roll and (len(self._roll[2]) == self.world or time.monotonic() > self._roll[0]):
                    self._handle(0, "fail", _verdict(self.world, *self._roll[1:]))
                    self._roll = None

    def _receive(self, peer: int, pending: bytearray) -> bool:
        try:
            data = self._links[peer].recv(1 << 16)
        except (OSError, KeyError):
            data = b""
        *lines, pending[:] = (pending + data).split(b"\n")
        for line in lines:
            self._handle(peer, *json.loads(line))
        if not data and peer in self._links and not self._closed:
            self._handle(self.rank, "fail", f"rank {peer} died, or its connection to rank {self.rank} broke")
        return bool(data)


def _verdict(world: int, complaint: str, answers: dict[int, str]) -> str:
    for answer, cause in (
        (None, "{} did not answer (frozen or cut off)"),
        (AWAY, "{} did not arrive. Every rank must make the call: is it under `if rank == 0`?"),
        (STORAGE, "the storage of {} is stuck"),
    ):
        if ranks := mask_of(rank for rank in range(world) if answers.get(rank) == answer):
            return f"{complaint}: {cause.format(describe(ranks))}"
    return f"{complaint}: every rank is waiting, so the network between them has failed"
