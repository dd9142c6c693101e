"""What `maybe_save` does between saves: watch the clock, the signals and the requests, and now and then vote."""

import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import datetime, timedelta
from typing import NoReturn

from distckpt import policy
from distckpt.background import spawn
from distckpt.errors import CheckpointError, Preempted
from distckpt.policy import Ballot, Request, Schedule, Signals, Verdict
from distckpt.save.pending import PendingSave, SaveStats
from distckpt.save.saver import Saver

log = logging.getLogger("distckpt")
REMOTE_POLL_SECONDS = 2.0
NO_VOTE = Verdict(save=False, stop=None, calls_to_next_vote=0)


class Pacer:
    def __init__(self, saver: Saver, schedule: Schedule, deadline: datetime | timedelta | None) -> None:
        self.schedule, self.signals = schedule, Signals()
        self._saver = saver
        left = policy.seconds_left(deadline, os.environ, time.time())
        self._deadline = None if left is None else time.monotonic() + left
        self._saved_at = time.monotonic()
        self._voted_at: float | None = None
        self._calls, self._calls_to_vote = 0, 1
        self._recent: list[SaveStats] = []
        self._requests: list[Request] = []
        self._uncleared: set[Request] = set()
        self._poll: Future[list[Request]] | None = None
        self._polled_at = -REMOTE_POLL_SECONDS
        self._unmirrored: PendingSave | None = None
        self.nbytes = 0  # of the state, until a save has measured it

    def restart_clock(self, stats: SaveStats | None = None) -> None:
        self._saved_at = time.monotonic()
        self._recent = [*self._recent[-3:], stats] if stats else self._recent

    def verdict(self) -> Verdict:
        """Collective about once a second; in between, only a count."""
        self._calls += 1
        if self._calls < self._calls_to_vote:
            return NO_VOTE
        self.signals.install()
        saver = self._saver
        parts = saver.caller.agree_on_parts(lambda: [vars(self._ballot()), saver.failure is not None])
        verdict = self.schedule.decide([Ballot(**part) for part, _ in parts if type(part) is dict])
        self._calls, self._calls_to_vote, self._voted_at = 0, verdict.calls_to_next_vote, time.monotonic()
        if verdict.stop:  # an earlier failure has been logged, and must not cost the last chance to save
            saver.await_commit()
            saver.failure = None
        elif any(part is True for part, _ in parts):
            saver.await_commit()
            saver.raise_failure()
        return verdict

    def serve_requests(self) -> None:
        for request in self._requests:
            try:
                policy.clear(self._saver.disks.folder.storage, request)
            except OSError as error:
                self._uncleared.add(request)
                log.warning("Could not clear the request %s: %s", request.name, error)
            self._poll = None  # it may have seen this request
        self._requests = []

    def stop(self, reason: str, pending: PendingSave, wait: Callable[[], None]) -> NoReturn:
        """The step is durable, so no failure from here on may hide from the scheduler why the job ends."""
        saver, first = self._saver, self._saver.cluster.rank == 0
        log.log(logging.WARNING if first else logging.DEBUG, "Saved step %d and stopping: %s", pending.step, reason)
        self.signals.received = None
        try:
            wait()
        except CheckpointError as error:
            where = saver.disks.folder.storage.url
            log.log(logging.ERROR if first else logging.DEBUG, "Step %d is in %s, but %s", pending.step, where, error)
            self._unmirrored = pending
            if saver.mirror:
                saver.mirror.excuse()
        raise Preempted(reason, pending.step)

    @property
    def left_mirror_behind(self) -> bool:
        """Whether a stop has given up on the upload of the last save, so that closing need not try again."""
        return self._unmirrored is not None and self._unmirrored is self._saver.last

    def _ballot(self) -> Ballot:
        now, saver = time.monotonic(), self._saver
        self._requests = [request for request in self._look_for_requests(now) if request not in self._uncleared]
        done = [stats for stats in self._recent if stats.total_seconds is not None]
        return Ballot(
            since_save=now - self._saved_at,
            call_seconds=None if self._voted_at is None else (now - self._voted_at) / self._calls,
            calls=self._calls,
            busy=not saver.thread.last.done(),
            signal=self.signals.received,
            request=max((request.kind for request in self._requests), default=None),  # "stop" over "save"
            seconds_left=None if self._deadline is None else self._deadline - now,
            stall_seconds=min((stats.stall_seconds for stats in done), default=None),
            total_seconds=max((stats.total_seconds or 0 for stats in done), default=None),
            mirrored=saver.mirror is not None,
            upload_seconds=saver.mirror.seconds if saver.mirror else None,
            uploading=not saver.mirror.last_round.done() if saver.mirror else False,
            nbytes=max([self.nbytes, *(stats.nbytes or 0 for stats in done)]),
            restarts=saver.line.restarts,
            trained_seconds=saver.trained_seconds(),
        )

    def _look_for_requests(self, now: float) -> list[Request]:
        """Storage that cannot be listed just now has none. Across a network, the answer is taken at a later vote."""
        disks = self._saver.disks
        if not disks.leads_disk:
            return []
        storage = disks.folder.storage
        if not storage.remote:
            try:
                return policy.pending(storage)
            except OSError:
                return []
        found: list[Request] = []
        if self._poll and self._poll.done():
            found, self._poll = [] if self._poll.exception() else self._poll.result(), None
        if not self._poll and now - self._polled_at >= REMOTE_POLL_SECONDS:
            self._poll, self._polled_at = spawn(lambda: policy.pending(storage)), now
        return found
