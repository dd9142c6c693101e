"""Take a run's checkpoints one by one, as a job commits them."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import timedelta

from distckpt.errors import CorruptCheckpointError, InvalidArgumentError
from distckpt.format.manifest import Commit
from distckpt.restore.checkpoint import Checkpoint
from distckpt.run.catalog import Catalog
from distckpt.run.holds import HoldFile
from distckpt.run.run import Location, Run
from distckpt.run.stored import StoredCheckpoint

LOCAL_SECONDS, REMOTE_SECONDS = 0.5, 5.0  # between two looks at the run
log = logging.getLogger("distckpt")


def follow(
    directory: Location | Sequence[Location], *, timeout: timedelta | float | None = None
) -> Iterator[Checkpoint]:
    """Each checkpoint of a run, once and oldest first: those that are there, and then each new one.

    It ends once it has waited for `timeout`, a timedelta or seconds, and by default never. The run need not exist yet.
    Checkpoints that have diverged, or were rolled back or pruned before their turn, are passed over. The job does not
    prune the one in use, nor under `Keep(best=...)` those that are still to get their score from `Checkpoint.record`.
    """
    seconds = math.inf if timeout is None else timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, int | float) or not seconds >= 0:
        raise InvalidArgumentError(f"timeout must be a timedelta or a number of seconds, 0 or more, not {timeout!r}")
    return _checkpoints(Run.open(directory), seconds)


def _checkpoints(run: Run, timeout: float) -> Iterator[Checkpoint]:
    storages = [folder.storage for folder in run.folders.values()]
    pause = REMOTE_SECONDS if any(storage.remote for storage in storages) else LOCAL_SECONDS
    taken: set[str] = set()
    unusable: dict[str, int] = {}  # how often each was found so
    deadline = time.monotonic() + timeout
    with closing(HoldFile(storages)) as hold_file:
        hold_file.hold([], follows_from=0)
        while True:
            catalog = run.survey()
            for commit in (each for each in catalog.current_line() if each.id not in taken):
                if stored := _fetch(run, catalog, commit, unusable):
                    hold_file.hold([commit], follows_from=commit.sequence + 1)
                    taken.add(commit.id)
                    yield Checkpoint(stored)
                    deadline = time.monotonic() + timeout
                    break
            else:
                if (left := deadline - time.monotonic()) <= 0:
                    return
                time.sleep(min(pause, left))


def _fetch(run: Run, catalog: Catalog, commit: Commit, unusable: dict[str, int]) -> StoredCheckpoint | None:
    """At first sight a checkpoint may only be half pruned or half visible, so the warning comes at the second."""
    try:
        stored = StoredCheckpoint.fetch(run, catalog, commit)
        stored.check_whole()
    except CorruptCheckpointError as error:
        unusable[commit.id] = unusable.get(commit.id, 0) + 1
        if unusable[commit.id] == 2:
            log.warning("Passing over step %d (name the folders of all its nodes): %s", commit.step, error)
        return None
    return stored
