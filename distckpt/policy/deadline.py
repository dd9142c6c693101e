"""The end of the job's time."""

from collections.abc import Mapping
from datetime import datetime, timedelta


def check_deadline(deadline: object) -> None:
    if not (deadline is None or isinstance(deadline, datetime | timedelta)):
        raise TypeError(f"deadline must be a datetime, a timedelta or None, not {deadline!r}")


def seconds_left(deadline: datetime | timedelta | None, environ: Mapping[str, str], now: float) -> float | None:
    """Seconds from `now`, a `time.time()`, to the deadline, which is SLURM's end of the job by default.

    A timedelta counts from `now`, and a naive datetime is local time.
    """
    check_deadline(deadline)
    if isinstance(deadline, timedelta):
        return deadline.total_seconds()
    if isinstance(deadline, datetime):
        return deadline.timestamp() - now
    end = environ.get("SLURM_JOB_END_TIME", "").strip()
    return int(end) - now if end.isdecimal() and int(end) else None
