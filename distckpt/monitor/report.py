"""A run's report as plain data: what `distckpt report --json` prints, and what its tables are made of."""

import time
from dataclasses import asdict
from datetime import datetime, timezone
from typing import Any

from distckpt.errors import CheckpointNotFoundError
from distckpt.monitor import attempts
from distckpt.monitor.advice import alternatives, seconds_lost_to_saves
from distckpt.monitor.attempts import Attempt, read_attempts
from distckpt.monitor.history import AttemptHistory, Restart
from distckpt.run.catalog import Catalog
from distckpt.run.run import Run


def read_history(run: Run, catalog: Catalog) -> AttemptHistory:
    recorded = read_attempts(folder.storage for folder in run.folders.values())
    history = AttemptHistory.of(recorded, catalog.all_commits, time.time())
    if not history.attempts:
        raise CheckpointNotFoundError(f"{run.where} holds no checkpoint and no record of an attempt")
    return history


def summarize(history: AttemptHistory) -> dict[str, Any]:
    """A sum is None if nothing is known of it. `complete` is false if it covers only some of the attempts."""
    totals, restarts, last = history.totals(), history.restarts(), history.attempts[-1]
    recorded = [attempt for attempt in history.attempts if attempt.process]
    measured = [restart for restart in restarts if restart.steps_redone is not None]
    knows_steps = bool(measured or history.earlier or not totals.restarts)
    knows_failures = knows_steps and bool(recorded)
    first_is_known = bool(history.earlier) or history.attempts[0].restarts == 0
    complete = first_is_known and len(recorded) == len(history.attempts) and len(measured) == len(restarts)
    first_number = totals.restarts - sum(restart.count for restart in restarts) + 1
    rows = []
    for index, attempt in enumerate(history.attempts):
        number = first_number + sum(restart.count for restart in restarts[:index])
        rows.append({"number": number, **_attempt(attempt), **_restart(restarts[index:])})
    return {
        "began": _moment(history.began),
        "wall_seconds": max(last.updated, last.last.time) - history.began,
        "step": last.last.step,
        "running": last.ending == attempts.RUNNING,
        "complete": complete,
        "restarts": totals.restarts,
        "restarts_from_snapshots": totals.restarts_from_snapshots,
        "steps_redone": totals.steps_redone if knows_steps else None,
        "redone_seconds": totals.redone_seconds if knows_failures else None,
        "down_seconds": totals.down_seconds if knows_failures else None,
        "lost_to_failures_seconds": totals.redone_seconds + totals.down_seconds if knows_failures else None,
        "lost_to_saves_seconds": seconds_lost_to_saves(totals) if recorded else None,
        **{name: value if recorded else None for name, value in asdict(totals.costs).items()},
        "attempts": rows,
        "alternatives": [asdict(alternative) for alternative in alternatives(totals)],
    }


def _attempt(attempt: Attempt) -> dict[str, Any]:
    return {
        "began": _moment(attempt.began),
        "seconds": max(attempt.updated, attempt.last.time) - attempt.began,
        "world_size": attempt.world_size,
        "source": attempt.source,
        "from_step": None if attempt.source == attempts.UNKNOWN else attempt.start.step,
        "resume_seconds": attempt.resume_seconds if attempt.process else None,
        "last_step": attempt.last.step,
        "counts_steps": attempt.counts_steps,
        "recorded": attempt.process is not None,
        "saves": attempt.costs.saves,
        "ending": attempt.ending,
        "reason": attempt.reason,
        "diverged_at": attempt.diverged_at,
    }


def _restart(following: list[Restart]) -> dict[str, Any]:
    """What came after an attempt. Nothing has, yet, after the last."""
    if not following:
        return dict.fromkeys(("steps_redone", "redone_seconds", "down_seconds"))
    return {name: value for name, value in asdict(following[0]).items() if name != "count"}


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat()
