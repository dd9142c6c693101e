"""A Checkpointer's options, and checking them before the ranks rely on them."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Literal

from distckpt.monitor.events import Event
from distckpt.monitor.stats import Stats
from distckpt.policy import Keep, Schedule, check_deadline
from distckpt.policy.keep import positive_int
from distckpt.run.run import Location

DEFAULT_TIMEOUT = timedelta(minutes=10)


@dataclass(frozen=True)
class Options:
    """As the user gave them: see CheckpointManager. Those that show in the `repr` must be equal on all ranks."""

    keep: int | Keep | None = None
    every: int | timedelta | Literal["auto"] = timedelta(minutes=30)
    snapshot_every: int | Literal["auto"] | None = None
    copies: int | None = None
    overlap: bool = False
    step_timeout: timedelta | None = None
    mirror: Location | None = field(default=None, repr=False)
    deadline: datetime | timedelta | None = field(default=None, repr=False)
    timeout: timedelta = field(default=DEFAULT_TIMEOUT, repr=False)
    on_event: Callable[[Event], object] | None = field(default=None, repr=False)
    stats: Stats | None = field(default=None, repr=False)  # for an integration whose Checkpointers count together
    record_attempts: bool = field(default=True, repr=False)  # for `distckpt report`

    @property
    def retention(self) -> Keep | None:
        if self.keep is None or isinstance(self.keep, Keep):
            return self.keep
        return Keep(last=positive_int("keep", self.keep))

    @property
    def ranked_by(self) -> tuple[str, str] | None:
        keep = self.retention
        return (keep.metric, keep.mode) if keep and keep.metric and keep.mode else None

    @property
    def has_schedule(self) -> bool:
        """With `every=timedelta.max`, `maybe_save` saves only to stop, so the job may never write at all."""
        return self.every != timedelta.max

    @property
    def timeout_seconds(self) -> float:
        """A rank with a bad timeout must still meet the others, to tell them. It waits for as long as by default."""
        valid = isinstance(self.timeout, timedelta) and self.timeout > timedelta(0)
        return (self.timeout if valid else DEFAULT_TIMEOUT).total_seconds()

    def checked(self) -> "Options":
        """The options in a form that is equal wherever they mean the same. Raises TypeError or ValueError."""
        _check_timeout("timeout", self.timeout)
        if self.step_timeout is not None:
            _check_timeout("step_timeout", self.step_timeout)
        check_deadline(self.deadline)
        if self.on_event is not None and not callable(self.on_event):
            raise TypeError(f"on_event must be a function that takes an Event, not {self.on_event!r}")
        return replace(
            self,
            keep=self.retention,
            every=Schedule(self.every).every,
            snapshot_every=_checked_snapshot_every(self.snapshot_every),
            copies=None if self.copies is None else positive_int("copies", self.copies),
            overlap=bool(self.overlap),
        )


def _checked_snapshot_every(value: int | Literal["auto"] | None) -> int | Literal["auto"] | None:
    if value is None:
        return None
    if sys.platform != "linux":
        raise ValueError("snapshot_every needs Linux")
    if isinstance(value, str):
        if value != "auto":
            raise ValueError(f"snapshot_every must be a number of steps or 'auto', not {value!r}")
        return value
    return positive_int("snapshot_every, unless it is 'auto',", value)


def _check_timeout(name: str, value: object) -> None:
    if not isinstance(value, timedelta):
        raise TypeError(f"{name} must be a timedelta, not {value!r}")
    if value <= timedelta(0):
        raise ValueError(f"{name} must be positive, not {value!r}")
