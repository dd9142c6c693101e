"""Lets one rank bring the next vote forward, without a collective in every `maybe_save`.

Ranks are not in step: one may be several calls ahead of another. So rank 0 asks every rank how many calls it has
begun, and sets the vote at the first call that none has. A rank that has answered begins no call until it hears where
the vote is. The star's thread answers, so a rank that is busy elsewhere holds nobody up.
"""

import threading
from dataclasses import dataclass

from distckpt.comm.failure_detector import Departure, FailureDetector
from distckpt.comm.sockets import POLL_SECONDS


@dataclass(frozen=True)
class VoteWanted:
    """To rank 0."""


@dataclass(frozen=True)
class CountWanted:
    """From rank 0 to all."""


@dataclass(frozen=True)
class CallsBegun:
    count: int


@dataclass(frozen=True)
class VoteAt:
    call: int


class CallCounter:
    """Counts this rank's calls. The caller's thread calls `count`; the other methods run on the star's thread.

    Once a rank has left, no further vote is set: that rank may have made all its calls already.
    """

    def __init__(self, detector: FailureDetector) -> None:
        self._detector = detector
        self._star = detector.star
        self._lock = threading.RLock()  # guards all that follows, and keeps the messages in the order of the changes
        self._changed = threading.Condition(self._lock)
        self._begun = 0
        self._votes: set[int] = set()  # calls that are still to come; a slow rank may have several
        self._paused = False  # this rank has asked or answered, and has not heard where the vote is
        self._a_rank_left = False
        self._counts: dict[int, int] | None = None  # on rank 0, while it collects them
        self._star.subscribe(VoteWanted, self._on_vote_wanted)
        self._star.subscribe(CountWanted, self._on_count_wanted)
        self._star.subscribe(CallsBegun, self._on_calls_begun)
        self._star.subscribe(VoteAt, self._on_vote_at)
        self._star.subscribe(Departure, self._on_departure)

    def count(self, want_vote: bool) -> bool:
        """Begin a call, and say whether the ranks vote in it. The n-th call gives the same answer on every rank.

        After any rank passes True, the vote is in the first call that no rank had begun, or in one that was set before.
        """
        if self._detector.world == 1:
            return want_vote
        with self._lock:
            if want_vote and not (self._votes or self._paused or self._a_rank_left):
                self._ask()
            if self._paused:
                self._wait_while_paused()
            self._begun += 1
            if self._begun not in self._votes:
                return False
            self._votes.remove(self._begun)
            return True

    def _ask(self) -> None:
        self._paused = True
        if self._detector.rank == 0:
            self._on_vote_wanted(0, VoteWanted())
        else:
            self._star.send(VoteWanted())

    def _wait_while_paused(self) -> None:
        with self._detector.waiting("caller", "maybe_save()", 0, collective=False) as check:
            while not self._changed.wait_for(lambda: not self._paused, POLL_SECONDS):
                check()

    def _on_vote_wanted(self, sender: int, _: VoteWanted) -> None:
        with self._lock:
            # If counts are being collected, the sender's is yet to come, so that vote will serve it too.
            if self._counts is None and not self._a_rank_left:
                self._paused = True
                self._counts = {0: self._begun}
                self._star.send(CountWanted())

    def _on_count_wanted(self, sender: int, _: CountWanted) -> None:
        with self._lock:
            if not self._a_rank_left:
                self._paused = True
                self._star.send(CallsBegun(self._begun))

    def _on_calls_begun(self, sender: int, begun: CallsBegun) -> None:
        with self._lock:
            if self._counts is None:
                return
            self._counts[sender] = begun.count
            if len(self._counts) == self._detector.world:
                vote = VoteAt(max(self._counts.values()) + 1)
                self._counts = None
                self._star.send(vote)
                self._on_vote_at(0, vote)

    def _on_vote_at(self, sender: int, vote: VoteAt) -> None:
        with self._lock:
            self._votes.add(vote.call)
            self._paused = False
            self._changed.notify_all()

    def _on_departure(self, sender: int, _: Departure) -> None:
        with self._lock:
            self._a_rank_left = True
            self._counts = None
            self._paused = False
            self._changed.notify_all()
