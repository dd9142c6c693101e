"""Tells slow from frozen from dead, and names the ranks at fault.

Rank 0 passes the news on to all ranks: progress, departures and failures. A connection to rank 0 that breaks, or
whose other host stops answering, is a death. A wait that outlasts the timeout with no progress anywhere asks rank 0
for a roll call.
"""

import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn, TypeVar

from distckpt.comm.ranks import describe, mask_of
from distckpt.comm.sockets import POLL_SECONDS
from distckpt.comm.star import Disconnected, Star
from distckpt.errors import PeerError

T = TypeVar("T")
WAITING, STORAGE, AWAY = "waiting", "storage", "away"  # the answers to a roll call


@dataclass(frozen=True)
class Progress:
    """Bytes have moved on some rank."""


@dataclass(frozen=True)
class Failure:
    reason: str


@dataclass(frozen=True)
class Departure:
    """A rank has closed its manager. Only those who expect more collectives of it have cause to fail."""

    rank: int
    finished: dict[str, int]  # its collectives, by channel


@dataclass(frozen=True)
class RollCall:
    """A wait has timed out. Sent to rank 0, and by rank 0 to all."""

    channel: str
    complaint: str


@dataclass(frozen=True)
class RollCallAnswer:
    activity: str  # WAITING, STORAGE or AWAY


@dataclass
class _OpenRollCall:
    complaint: str
    deadline: float
    answers: dict[int, str]


class FailureDetector:
    """One rank's knowledge of the other ranks' health. Every wait for a peer or for storage goes through it.

    Any thread may use it, and nothing in it is collective. The first failure is final: `failure` holds its reason, all
    ranks are told, and every wait raises it as a PeerError.
    """

    def __init__(self, rank: int, world: int, timeout: float) -> None:
        self.rank = rank
        self.world = world
        self.timeout = timeout
        self.failure: str | None = None
        self.on_failure: Callable[[str], None] = lambda reason: None  # called on any thread, before any wait raises
        self.finished: Counter[str] = Counter()  # collectives, by channel
        self._grace = min(max(timeout / 10, 1.0), 2.0)  # for news to arrive, and for ranks to answer a roll call
        self._waiting: dict[int, str] = {}  # thread -> channel, or STORAGE
        self._progress_at = -timeout
        self._progress_sent_at = -timeout
        self._first_departure: Departure | None = None
        self._departed: set[int] = set()
        self._roll_call: _OpenRollCall | None = None  # on rank 0
        self.star = Star()
        self.star.subscribe(Progress, self._on_progress)
        self.star.subscribe(Failure, self._on_failure)
        self.star.subscribe(Departure, self._on_departure)
        self.star.subscribe(Disconnected, self._on_disconnected)
        self.star.subscribe(RollCall, self._on_roll_call)
        self.star.subscribe(RollCallAnswer, self._on_roll_call_answer)

    def start(self, links: dict[int, socket.socket]) -> None:
        self.star.start(links, self._conclude_roll_call)

    def report_progress(self) -> None:
        """Note that bytes moved. That holds off every rank's deadline."""
        now = time.monotonic()
        self._progress_at = now
        if now - self._progress_sent_at > min(self.timeout / 10, 5):
            self._progress_sent_at = now
            self.star.send(Progress())

    @contextmanager
    def waiting(
        self, channel: str, what: str, peer: int | None, *, times_out: bool = True, collective: bool = True
    ) -> Iterator[Callable[[], None]]:
        """Yields a function to call between polls, which raises PeerError once waiting is hopeless.

        Args:
            peer: The rank that is waited for, or None for this rank's storage.
            collective: The wait for a peer is part of a collective, which cannot end if a rank left before it.
        """
        began = polled_at = time.monotonic()
        timed_out_at: float | None = None
        was_suspended = False

        def check() -> None:
            nonlocal began, polled_at, timed_out_at, was_suspended
            now = time.monotonic()
            if now - polled_at > self.timeout / 2 + POLL_SECONDS and not was_suspended:
                # This process did not run, as when a scheduler suspends a whole job. The clock starts again, once.
                began = now
                was_suspended = True
            polled_at = now
            if collective and peer is not None:
                self._fail_if_a_rank_left_before(channel, what)
            if self.failure:
                raise PeerError(self.failure)
            if timed_out_at is not None:
                if now > timed_out_at + 2 * self._grace + 1:
                    self.fail(f"no progress for {self.timeout:g} s in {what}: rank 0 is frozen or cut off")
            elif times_out and now > max(began, self._progress_at) + self.timeout:
                timed_out_at = now
                self._ask_for_roll_call(channel, what, peer)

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

    def lost(self, peer: int, what: str, cause: str) -> NoReturn:
        """A connection broke."""
        reason = f"rank {self.rank} lost its connection to rank {peer} in {what}: it died, or the network failed"
        self.fail_after_news(what, f"{reason} ({cause})")

    def fail_after_news(self, what: str, reason: str) -> NoReturn:
        """For a failure that may only follow from another rank's. News of that one gets a moment to arrive."""
        deadline = time.monotonic() + self._grace
        while not (self.failure or self._first_departure) and time.monotonic() < deadline:
            time.sleep(0.01)
        if self._first_departure:
            self.fail(_left(self._first_departure, what))
        self.fail(reason)

    def fail(self, reason: str) -> NoReturn:
        """Tell all ranks, and raise the first failure that this rank knows of."""
        self.give_up(reason)
        raise PeerError(self.failure)

    def give_up(self, reason: str) -> None:
        """Make every wait fail, on all ranks."""
        self._on_failure(self.rank, Failure(reason))

    def departure(self) -> str | None:
        """For messages: which rank has closed its manager, if any has."""
        return f"rank {self._first_departure.rank} has left" if self._first_departure else None

    def close(self) -> None:
        """Say how far this rank got, so that whoever expects more of it fails at once, and nobody else does."""
        self.star.close(Departure(self.rank, dict(self.finished)))
        # A save that is still in flight is about to lose its lock, so it must neither commit nor prune.
        self.failure = self.failure or "the manager was closed meanwhile"

    def _fail_if_a_rank_left_before(self, channel: str, what: str) -> None:
        departure = self._first_departure
        if departure and departure.finished.get(channel, 0) <= self.finished[channel]:
            self.fail(_left(departure, what))

    def _ask_for_roll_call(self, channel: str, what: str, peer: int | None) -> None:
        whom = "its storage" if peer is None else f"rank {peer}"
        complaint = f"no progress for {self.timeout:g} s in {what}, where rank {self.rank} waited for {whom}"
        if self.world == 1:
            self.fail(complaint)
        elif self.rank == 0:
            self._on_roll_call(0, RollCall(channel, complaint))
        else:
            self.star.send(RollCall(channel, complaint))

    def _on_progress(self, sender: int, _: Progress) -> None:
        if self.rank == 0:
            self.report_progress()
        else:
            self._progress_at = time.monotonic()

    def _on_failure(self, sender: int, failure: Failure) -> None:
        if self.failure:
            return
        # The others are told first: whoever sees `failure` may close the connections at once.
        if self.rank in (0, sender):
            self.star.send(failure)
        self.on_failure(failure.reason)
        self.failure = self.failure or failure.reason

    def _on_departure(self, sender: int, departure: Departure) -> None:
        self._departed.add(departure.rank)
        if self._first_departure is None:
            if self.rank == 0:
                self.star.send(departure)
            self._first_departure = departure

    def _on_disconnected(self, peer: int, event: Disconnected) -> None:
        if peer in self._departed:
            return
        reason = f"rank {peer} died, or its connection to rank {self.rank} broke"
        if event.timed_out:
            reason += ": its host has stopped answering"
        self._on_failure(self.rank, Failure(reason))

    def _on_roll_call(self, sender: int, call: RollCall) -> None:
        activity = self.activity(call.channel)
        if self.rank != 0:
            self.star.send(RollCallAnswer(activity))
        elif self._roll_call is None:
            self._roll_call = _OpenRollCall(call.complaint, time.monotonic() + self._grace, {0: activity})
            self.star.send(call)

    def _on_roll_call_answer(self, sender: int, answer: RollCallAnswer) -> None:
        if self._roll_call:
            self._roll_call.answers[sender] = answer.activity

    def _conclude_roll_call(self) -> None:
        call = self._roll_call
        if call and (len(call.answers) == self.world or time.monotonic() > call.deadline):
            self._on_failure(0, Failure(f"{call.complaint}: {_diagnose(self.world, call.answers)}"))
            self._roll_call = None

    def activity(self, channel: str) -> str:
        """What the thread of this channel is doing: WAITING for a peer, in STORAGE, or AWAY."""
        waits = list(self._waiting.values())
        if channel in waits:
            return WAITING
        # A background thread that waits for no peer is in storage. The caller's may be anywhere in the user's code.
        return STORAGE if STORAGE in waits or channel != "caller" else AWAY


def _left(departure: Departure, what: str) -> str:
    return f"rank {departure.rank} left (it raised an error or ended) and took no part in {what}"


def _diagnose(world: int, answers: dict[int, str]) -> str:
    for activity, cause in (
        (None, "{} did not answer (frozen or cut off)"),
        (AWAY, "{} did not arrive. Every rank must make the call: is it under `if rank == 0`?"),
        (STORAGE, "the storage of {} is stuck"),
    ):
        if ranks := mask_of(rank for rank in range(world) if answers.get(rank) == activity):
            return cause.format(describe(ranks))
    return "every rank is waiting, so the network between them has failed"
