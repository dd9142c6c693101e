"""Choose the checkpoint to use, the same on every rank, and go back to an older one only when bytes are lost."""

import logging
import operator
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from distckpt.background import spawn
from distckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    InvalidArgumentError,
    UnreachableError,
)
from distckpt.format.manifest import Commit
from distckpt.policy import best
from distckpt.run.catalog import Catalog
from distckpt.run.first_save import check_for_lost_manifests
from distckpt.run.folder import shard_name
from distckpt.run.run import DIRECTORY, Run
from distckpt.run.stored import Damage, StoredCheckpoint

T = TypeVar("T")
Step = int | Literal["best"] | None
Ranking = tuple[str, str]  # a metric, and "min" or "max"
LISTINGS = 10  # how often to start over because a live job changed the directory
log = logging.getLogger("distckpt")


def step_number(step: Any) -> int:
    """A Python, NumPy or torch integer as an int."""
    with suppress(TypeError):
        if not isinstance(step, bool) and 0 <= (number := operator.index(step)) < 2**63:
            return number
    raise InvalidArgumentError(f"a step is a whole number, 0 or more, not {step!r}")


def check_step(step: object) -> Step:
    if step is None:
        return None
    return "best" if isinstance(step, str) and step == "best" else step_number(step)


def candidates(catalog: Catalog, step: Step, ranked_by: Ranking | None, where: str) -> list[Commit]:
    """The commits that would do, in order of preference. One that was rolled back is taken only by its step."""
    if isinstance(step, int):
        return catalog.at_step(step, where)
    line = catalog.line()
    if step is None:
        return line
    if not line and not catalog.problems:
        raise CheckpointNotFoundError(f"{where} has no checkpoint, so none is best")
    if not line:
        return []
    if not (ranked_by := ranked_by or line[0].ranked_by):
        raise InvalidArgumentError("'best' needs a metric: give the manager keep=Keep(best=1, metric=..., mode=...)")
    current = catalog.current_line()
    if not (ranking := best(current, *ranked_by)):
        rolled_back = ", but for those that were rolled back" if best(catalog.commits, *ranked_by) else ""
        raise CheckpointNotFoundError(f"no checkpoint in {where} has the metric {ranked_by[0]!r}{rolled_back}")
    return [current[index] for index in ranking]


def choose(catalog: Catalog, step: Step, ranked_by: Ranking | None, where: str) -> Commit:
    """The first candidate that has all its files. If none has, the first, so that it can be looked into."""
    commits = candidates(catalog, step, ranked_by, where)
    if not commits and catalog.problems:
        raise CorruptCheckpointError(catalog.problems[0])
    if not commits and catalog.commits:
        last = catalog.commits[-1].step
        raise CheckpointNotFoundError(f"{where} has no sound checkpoint: step {last} has diverged. Name it to use it")
    if not commits:
        raise CheckpointNotFoundError(f"{where} has no checkpoint that distckpt committed")
    commit = next(filter(catalog.is_whole, commits), commits[0])
    if not isinstance(step, int):
        incomplete = [f"step {other.step} lacks files here" for other in commits[: commits.index(commit)]]
        for reason in (*catalog.problems, *incomplete):
            log.warning("Taking step %d: %s", commit.step, reason)
    return commit


def open_stored(run: Run, step: Step) -> StoredCheckpoint:
    """Collective. The checkpoint that `choose` gives, beside any running job."""
    catalog = run.survey()
    for _ in range(LISTINGS):
        try:
            return StoredCheckpoint.fetch(run, catalog, choose(catalog, step, None, run.where))
        except (CorruptCheckpointError, CheckpointNotFoundError):
            # A live job may have replaced one checkpoint by another while they were listed.
            before, catalog = catalog, run.survey()
            if catalog.listings == before.listings:
                raise
    raise _too_fast(run)


@dataclass
class Found(Generic[T]):
    """The outcome of `find`."""

    catalog: Catalog
    commit: Commit | None = None  # None if there is no history, or all of it has diverged
    result: T | None = None
    lost: dict[str, str] = field(default_factory=dict)  # the commits passed over: id -> why
    damaged: Damage = field(default_factory=dict)  # among the copies of the chosen one's shards


def find(run: Run, step: Step, ranked_by: Ranking | None, use: Callable[[StoredCheckpoint], T]) -> Found[T]:
    """Collective. Call `use` on one candidate after another, for as long as it raises CorruptCheckpointError.

    A mirror that is down is an error only if nothing in the directory is whole: it may hold the whole run.
    """
    if run.tiers == {DIRECTORY}:
        return _first_usable(run, step, ranked_by, use)
    try:
        run.group.run_on_all("reach the mirror", lambda: reach_other_tiers(run))
        return _first_usable(run, step, ranked_by, use)
    except UnreachableError as error:
        try:
            found = _first_usable(run.only(DIRECTORY), step, ranked_by, use)
        except (CorruptCheckpointError, CheckpointNotFoundError) as local:
            raise UnreachableError(f"the mirror may have what the disks lack, but {error}\n{local}") from error
        if not found.commit:
            raise UnreachableError(f"there is no local checkpoint, and the mirror may have one: {error}") from error
        log.warning("Resuming without the mirror: %s", error)
        return found


def reach_other_tiers(run: Run) -> None:
    """Gives up before the other ranks would take this one for frozen."""
    if run.group.rank != 0:
        return
    for tier in run.tiers - {DIRECTORY}:
        storage = run.only(tier).storage
        listing = spawn(storage.names)
        answered = wait([listing], run.group.channel.detector.timeout / 2).done
        if failure := listing.exception() if answered else "no answer":
            raise UnreachableError(f"cannot list {storage.url}: {failure}")


def _first_usable(run: Run, step: Step, ranked_by: Ranking | None, use: Callable[[StoredCheckpoint], T]) -> Found[T]:
    catalog = run.survey()
    reasons: list[str] = []
    for _ in range(LISTINGS):
        found: Found[T] = Found(catalog)
        for commit in candidates(catalog, step, ranked_by, run.where):
            try:
                stored = StoredCheckpoint.fetch(run, catalog, commit)
                stored.check_whole()
                found.result = use(stored)
            except CorruptCheckpointError as error:
                found.lost[commit.id] = f"step {commit.step}: {error}"
                reasons = list(found.lost.values())
            else:
                found.commit, found.damaged = commit, stored.damaged
                _warn_about_damage(found, commit)
                return found
            # Disks are not listed at one instant: a manifest may have been seen without its newest shards.
            catalog = run.survey()
            if catalog.folders != found.catalog.folders or catalog.holders(commit) != found.catalog.holders(commit):
                break
        else:
            # Between two listings a live job may commit one step and remove another, so that neither is seen.
            if not found.lost and catalog.uncommitted:
                time.sleep(0.05)
                catalog = run.survey()
            if catalog.folders == found.catalog.folders and catalog.uncommitted == found.catalog.uncommitted:
                if reasons := [*reasons, *catalog.problems]:
                    raise CorruptCheckpointError(
                        f"{run.where} has checkpoints, but none that can be used:\n  "
                        + "\n  ".join(reasons[:20])
                        + "\nBring back the missing disks or files, or start afresh with resume(step=0)"
                    )
                check_for_lost_manifests(catalog, run.where)
                return found
    raise _too_fast(run)


def _too_fast(run: Run) -> CheckpointError:
    return CheckpointError(f"the checkpoints in {run.where} are replaced faster than they can be read")


def _warn_about_damage(found: Found[T], commit: Commit) -> None:
    catalog = found.catalog
    for problem in (*catalog.problems, *found.lost.values()):
        log.warning("Passing over what cannot be used, and taking step %d: %s", commit.step, problem)
    cut = {
        f"{shard_name(catalog.folders[commit.id], commit.id, number)} has the wrong size on one disk"
        for number, _ in catalog.wrong_sizes(commit)
    }
    for damage in (*found.damaged.values(), *sorted(cut)):
        log.warning("Using another copy: %s", damage)
    if steps := [other.step for other in catalog.rivals() if other.run == commit.run]:
        log.warning("Disks that were apart hold rival lines of this run: passing over steps %s", steps)
