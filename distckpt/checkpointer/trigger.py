"""What `maybe_save` does between saves: watch the clock, the signals and the requests, and now and then vote."""

import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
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
from distckpt.storage import Storage

log = logging.getLogger("distckpt")
REMOTE_POLL_SECONDS = 2.0
RECENT_SAVES = 4
NO_VOTE = SaveDecision(save=False, stop=None, calls_to_next_vote=0)


class _Standing(NamedTuple):
    step: int
    vote: SaveDecision


class SaveTrigger:
    """Decides when to save and when to stop, alike on all ranks. It belongs to the caller's thread.

    The ranks vote about once a second, in a call that they have fixed at the vote before. A rank that has a signal, or
    finds that calls have turned slow, brings the vote forward.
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

    def restart_clock(self, stats: SaveStats | None = None) -> None:
        """At a save, with its stats, or at a resume."""
        self._saved_at = time.monotonic()
        if stats:
            self._recent = [*self._recent, stats][-RECENT_SAVES:]
        if self._standing and not self._standing.vote.stop:  # a plain `save` has served what `should_save` announced
            self.clear_requests()
            self._standing = None

    def decide(self, step: object, background_status: Callable[[], RankStatus]) -> SaveDecision:
        """Collective at a vote; in between, only a count. `background_status` describes this rank's saves and uploads.

        The answer for a step stands until `forget_decision`. A vote to save stands for any step.
        """
        standing, self._standing = self._standing, None
        if standing and (standing.vote.save or standing.step == step_number(step)):
            vote = standing.vote
        else:
            vote = self._count_or_vote(background_status)
        self._standing = _Standing(step_number(step), vote)
        return replace(vote, save=True) if self.schedule.due(self._standing.step) else vote

    def forget_decision(self) -> None:
        self._standing = None

    def _count_or_vote(self, background_status: Callable[[], RankStatus]) -> SaveDecision:
        self._calls += 1
        scheduled = self._calls >= self._calls_to_vote
        overdue = self._voted_at is not None and time.monotonic() - self._voted_at > 2 * VOTE_SECONDS
        wants_vote = not scheduled and (overdue or self.signals.received is not None)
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
        kinds = [request.kind for request in self._requests.look()] if self._requests else []
        return replace(
            background,
            since_save=now - self._saved_at,
            call_seconds=None if self._voted_at is None else (now - self._voted_at) / self._calls,
            calls=self._calls,
            signal=self.signals.received,
            request=max(kinds, default=None),  # "stop" over "save"
            seconds_left=None if self._deadline is None else self._deadline - now,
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
