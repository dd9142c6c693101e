"""When to save and when to stop. Nothing here reads a clock, so equal statuses give equal decisions on every rank."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from distckpt.policy.keep import positive_int

VOTE_SECONDS = 1.0
MAX_CALLS_BETWEEN_VOTES = 100
DEADLINE_MARGIN_SECONDS = 10.0

# Until a save has been measured.
PRIOR_STALL_BYTES_PER_SECOND = 1e9
PRIOR_WRITE_BYTES_PER_SECOND = 1e8
PRIOR_OVERHEAD_SECONDS = 1.0
# "auto" starts as if the run had already failed once in this time; its own record soon outweighs that.
PRIOR_SECONDS_BETWEEN_FAILURES = 6 * 3600.0
# The share of a background write that "auto" takes to be lost to training.
BACKGROUND_COST = 0.05


@dataclass(frozen=True)
class RankStatus:
    """What one rank knows at a vote. Times are durations, so the ranks' clocks need not agree."""

    since_save: float = 0.0  # seconds since the last save began, or since training did
    call_seconds: float | None = None  # the mean time from one call to the next, since the last vote
    calls: int = 1  # calls since the last vote
    busy: bool = False  # a save is in flight
    failed: bool = False  # a save has failed, and no call has raised that yet
    signal: str | None = None
    request: str | None = None  # "save" or "stop"
    seconds_left: float | None = None  # until the deadline
    stall_seconds: float | None = None  # of recent saves
    total_seconds: float | None = None
    mirrored: bool = False
    upload_seconds: float | None = None  # of the last upload to the mirror
    uploading: bool = False
    nbytes: int = 0
    restarts: int = 0
    trained_seconds: float = 0.0  # over all of the run's attempts


@dataclass(frozen=True)
class SaveDecision:
    save: bool  # always true with `stop`
    stop: str | None  # "request", "SIGTERM", "SIGUSR1" or "deadline"
    calls_to_next_vote: int
    report_failure: bool = False


@dataclass(frozen=True)
class Schedule:
    every: int | timedelta | Literal["auto"]

    def __post_init__(self) -> None:
        if isinstance(self.every, timedelta):
            if self.every <= timedelta(0):
                raise ValueError(f"every must be a positive time, not {self.every!r}")
        elif isinstance(self.every, str):
            if self.every != "auto":
                raise ValueError(f"every must be a number of steps, a timedelta or 'auto', not {self.every!r}")
        else:
            object.__setattr__(self, "every", positive_int("every, unless it is a timedelta or 'auto',", self.every))

    def due(self, step: int) -> bool:
        """Whether an interval in steps asks for this one. That takes no vote."""
        return isinstance(self.every, int) and step % self.every == 0

    def interval(self, statuses: Sequence[RankStatus]) -> float:
        """Seconds from the start of one save by the clock to the next."""
        if isinstance(self.every, int):
            return math.inf
        return self.every.total_seconds() if isinstance(self.every, timedelta) else _young_daly(statuses)

    def decide(self, statuses: Sequence[RankStatus]) -> SaveDecision:
        calls = _calls_to_next_vote(statuses)
        stop = _reason_to_stop(statuses, calls)
        asked = any(status.request for status in statuses)
        idle = not any(status.busy for status in statuses)
        by_clock = idle and max(status.since_save for status in statuses) >= self.interval(statuses)
        return SaveDecision(
            stop is not None or asked or by_clock, stop, calls, any(status.failed for status in statuses)
        )


def _call_seconds(statuses: Sequence[RankStatus]) -> float:
    return max(status.call_seconds or 0.0 for status in statuses)


def _calls_to_next_vote(statuses: Sequence[RankStatus]) -> int:
    """The gap at most doubles, so that a few quick calls do not put the next vote far away."""
    seconds = _call_seconds(statuses)
    if seconds <= 0:
        return 1
    return max(
        1, int(min(VOTE_SECONDS / seconds, 2 * min(status.calls for status in statuses), MAX_CALLS_BETWEEN_VOTES))
    )


def _slowest(measured: Sequence[float | None], statuses: Sequence[RankStatus], bytes_per_second: float) -> float:
    prior = PRIOR_OVERHEAD_SECONDS + max(status.nbytes for status in statuses) / bytes_per_second
    return max((seconds for seconds in measured if seconds is not None), default=prior)


def _save_seconds(statuses: Sequence[RankStatus]) -> float:
    return _slowest([status.total_seconds for status in statuses], statuses, PRIOR_WRITE_BYTES_PER_SECOND)


def _young_daly(statuses: Sequence[RankStatus]) -> float:
    stall = _slowest([status.stall_seconds for status in statuses], statuses, PRIOR_STALL_BYTES_PER_SECOND)
    cost = stall + BACKGROUND_COST * max(0.0, _save_seconds(statuses) - stall)
    trained = max(status.trained_seconds for status in statuses)
    return least_loss_interval(cost, trained, max(status.restarts for status in statuses))


def least_loss_interval(cost_seconds: float, trained_seconds: float, restarts: int) -> float:
    """The interval that loses least to saves and to failures together: sqrt(2 x cost x time between failures)."""
    return math.sqrt(2 * cost_seconds * (PRIOR_SECONDS_BETWEEN_FAILURES + trained_seconds) / (1 + restarts))


def _reason_to_stop(statuses: Sequence[RankStatus], calls: int) -> str | None:
    # A request comes first: it is served only once, and any other reason has the job restarted.
    if any(status.request == "stop" for status in statuses):
        return "request"
    if signals := [status.signal for status in statuses if status.signal]:
        return min(signals)
    # Going on must leave time for the next vote, a save in flight and the last save, each half as slow again.
    saves = 2 if any(status.busy for status in statuses) else 1
    seconds = calls * _call_seconds(statuses) + saves * _save_seconds(statuses)
    if any(status.mirrored for status in statuses):
        uploads = 2 if any(status.busy or status.uploading for status in statuses) else 1
        seconds += uploads * _slowest([b.upload_seconds for b in statuses], statuses, PRIOR_WRITE_BYTES_PER_SECOND)
    needed = 1.5 * seconds + DEADLINE_MARGIN_SECONDS
    late = any(status.seconds_left is not None and status.seconds_left <= needed for status in statuses)
    return "deadline" if late else None
