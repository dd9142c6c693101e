"""What `maybe_save` does between saves: watch the clock, the signals and the requests, and now and then vote."""

import logging
import os
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from distckpt.background import spawn
from distckpt.checkpointer import process
from distckpt.checkpointer.options import Options
from distckpt.checkpointer.pending import SaveStats
from distckpt.comm import Cluster
from distckpt.launcher import messages
from distckpt.policy import RankStatus, SaveDecision, Schedule, seconds_left
from distckpt.policy.schedule import VOTE_SECONDS
from distckpt.run import requests
from distckpt.run.requests import Request
from distckpt.run.select import step_number
from distckpt.state.optim.accumulation import Accumulation
from distckpt.storage import Storage

log = logging.getLogger("distckpt")
REMOTE_POLL_SECONDS = 2.0
RECENT_SAVES = 4
NO_VOTE = SaveDecision(save=False, stop=None, calls_to_next_vote=0)


class _Standing(NamedTuple):
    step: int
    vote: SaveDecision
    answer: SaveDecision  # with the interval in steps, and any accumulation, taken into account


@dataclass(frozen=True)
class _Stepped:
    step: int  # of the last call that followed an optimizer's step, or of a resume since


class SaveTrigger:
    """Decides when to save and when to stop, alike on all ranks. It belongs to the caller's thread.

    The ranks vote about once a second, in a call that they have fixed at the vote before. A rank that has a signal or a
    failure, or finds that calls have turned slow, brings the vote forward.

    A save or a stop that would fall inside a gradient accumulation is put off until an optimizer has stepped.
    """

    def __init__(self, cluster: Cluster, options: Options, mailbox: Storage | None) -> None:
        """`mailbox` is the folder in which this rank looks for an operator's requests."""
        self.schedule = Schedule(options.every)
        self.signals = process.Signals()
        self._cluster = cluster
        self._requests = RequestWatcher(mailbox) if mailbox else None
        left = seconds_left(options.deadline, os.environ, time.time())
        self._deadline = None if left is None else time.monotonic() + left
        messages.report_deadline(None if left is None else time.time() + left)
        self._saved_at = time.monotonic()
        self._voted_at: float | None = None
        self._calls = 0  # since the last vote
        self._calls_to_vote = 1
        self._recent: list[SaveStats] = []
        self._standing: _Standing | None = None
        self._accumulation = Accumulation()
        self._stepped = _Stepped(0)
        self._put_off: SaveDecision | None = None
        self._served: int | None = None  # the last step for which the answer was to save

    def was_resumed(self, step: int) -> None:
        self._accumulation.restart()
        self._stepped = _Stepped(step)
        self.restart_clock()

    def restart_clock(self, stats: SaveStats | None = None) -> None:
        """At a save, with its stats, or at a resume."""
        self._saved_at = time.monotonic()
        if stats:
            self._recent = [*self._recent, stats][-RECENT_SAVES:]
        if self._put_off and not self._put_off.stop:
            self._put_off = None
        if self._standing and not self._standing.answer.stop:  # a plain `save` has served what `should_save` announced
            self.clear_requests()
            self._standing = None

    def decide(
        self,
        step: object,
        state: Mapping[str, object],
        background_status: Callable[[], RankStatus],
        *,
        has_failed: bool,
    ) -> SaveDecision:
        """Collective at a vote and before a save; else only a count.

        `background_status` describes this rank's saves and uploads.
        The answer for a step stands until `forget_decision`. A vote to save stands for any step.
        """
        standing, self._standing, number = self._standing, None, step_number(step)
        if standing and (
            standing.step == number or standing.answer.stop or (standing.vote.save and standing.answer.save)
        ):
            self._standing = standing
        else:
            if self._accumulation.count_call(state):
                self._stepped = _Stepped(number)
            vote = self._count_or_vote(background_status, has_failed)
            self._standing = _Standing(number, vote, self._answer(number, vote, state))
        return self._standing.answer

    def _answer(self, step: int, vote: SaveDecision, state: Mapping[str, object]) -> SaveDecision:
        put_off, self._put_off = self._put_off, None
        is_due = self.schedule.due(step)
        if not (vote.save or is_due or put_off):
            return vote
        answer = replace(vote, save=True, stop=vote.stop or (put_off.stop if put_off else None))
        if not self._is_accumulating(state):
            self._served = step
            return answer
        # A loop that counts optimizer steps gives the saved step again with each micro-batch of the next.
        if vote.save or put_off or step != self._served:
            self._put_off = answer
        return replace(vote, save=False, stop=None)

    def _is_accumulating(self, state: Mapping[str, object]) -> bool:
        with process.ctrl_c_deferred():
            return self._cluster.caller.on_any_rank("is it accumulating", lambda: self._accumulation.is_open(state))

    def accumulating_since(self, state: Mapping[str, object]) -> int | None:
        """Collective. If the last call was inside a gradient accumulation, the step after which that began."""
        is_in_doubt = self._cluster.caller.on_any_rank("may steps be unseen", self._accumulation.is_longer_than_any)
        if is_in_doubt or not self._is_accumulating(state):
            return None
        found = self._cluster.caller.all_gather("since when", lambda: [self._stepped]).distinct(_Stepped)
        return min(each.step for each in found)

    def forget_decision(self) -> None:
        self._standing = None

    def _count_or_vote(self, background_status: Callable[[], RankStatus], has_failed: bool) -> SaveDecision:
        self._calls += 1
        scheduled = self._calls >= self._calls_to_vote
        overdue = self._voted_at is not None and time.monotonic() - self._voted_at > 2 * VOTE_SECONDS
        wants_vote = not scheduled and (overdue or has_failed or self.signals.received is not None)
        if not self._cluster.calls.count(wants_vote) and not scheduled:
            return NO_VOTE
        self.signals.install(watched=self._cluster.world > 1)
        with process.ctrl_c_deferred():
            statuses = self._cluster.caller.all_gather("vote", lambda: [self._status(background_status())])
            decision = self.schedule.decide(statuses.distinct(RankStatus))
            self._calls, self._calls_to_vote, self._voted_at = 0, decision.calls_to_next_vote, time.monotonic()
        return decision

    def clear_requests(self) -> None:
        """Those that the last vote has seen have been served."""
        if self._requests:
            self._requests.clear_seen()

    def _status(self, background: RankStatus) -> RankStatus:
        now = time.monotonic()
        done = [stats for stats in self._recent if stats.total_seconds is not None]
        call_seconds = None if self._voted_at is None else (now - self._voted_at) / self._calls
        may_wait = self._accumulation.longest * (call_seconds or 0.0)  # a stop may, for the optimizer's step
        kinds = [request.kind for request in self._requests.look()] if self._requests else []
        return replace(
            background,
            since_save=now - self._saved_at,
            call_seconds=call_seconds,
            calls=self._calls,
            signal=self.signals.received,
            request=max(kinds, default=None),  # "stop" over "save"
            seconds_left=None if self._deadline is None else self._deadline - now - may_wait,
            stall_seconds=min((stats.stall_seconds for stats in done), default=None),
            total_seconds=max((stats.total_seconds or 0.0 for stats in done), default=None),
            nbytes=max([background.nbytes, *(stats.nbytes or 0 for stats in done)]),
        )


class RequestWatcher:
    """Finds the requests that are meant for this job: those made since it was started. Older ones are removed."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._job_started = process.job_start_time()
        self._seen: list[Request] = []
        self._ignored: set[Request] = set()  # they could not be removed
        self._poll: Future[list[Request]] | None = None
        self._polled_at = -REMOTE_POLL_SECONDS
        # A file that was made by hand does not say when.
        self._there_at_start = {request for request in self._pending() if request.posted is None}

    def look(self) -> list[Request]:
        """Across a network, the answer is taken at a later vote."""
        found = self._poll_in_background() if self._storage.remote else self._pending()
        self._seen = []
        for request in (request for request in found if request not in self._ignored):
            if request in self._there_at_start or (request.posted is not None and request.posted < self._job_started):
                log.warning("Dropping a request to %s that was made before this job started", request.kind)
                self._clear(request)
                self._there_at_start.discard(request)
            else:
                self._seen.append(request)
        return self._seen

    def clear_seen(self) -> None:
        for request in self._seen:
            self._clear(request)
        self._seen = []

    def _clear(self, request: Request) -> None:
        self._poll = None  # it may have seen this request
        try:
            requests.clear(self._storage, request)
        except OSError as error:
            self._ignored.add(request)
            log.warning("Could not clear the request %s: %s", request.name, error)

    def _pending(self) -> list[Request]:
        with suppress(OSError):  # storage that cannot be listed just now is asked again at the next vote
            return requests.pending(self._storage)
        return []

    def _poll_in_background(self) -> list[Request]:
        found: list[Request] = []
        if self._poll and self._poll.done():
            found, self._poll = self._poll.result(), None
        if not self._poll and time.monotonic() - self._polled_at >= REMOTE_POLL_SECONDS:
            self._poll, self._polled_at = spawn(self._pending), time.monotonic()
        return found
