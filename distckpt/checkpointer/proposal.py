"""What each rank proposes to save, and the one commit that they make of it."""

import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass

from distckpt.comm import Gathered
from distckpt.comm.ranks import describe
from distckpt.errors import InvalidArgumentError
from distckpt.format.manifest import Commit
from distckpt.run.labels import Metrics
from distckpt.run.lineage import Lineage
from distckpt.run.select import Ranking, step_number
from distckpt.version import __version__


@dataclass(frozen=True)
class _Step:
    number: int


@dataclass(frozen=True)
class _ProposedLabels:
    pin: bool
    metrics: Metrics


@dataclass(frozen=True)
class _EntryNames:
    names: list[str]


@dataclass(frozen=True)
class _CommitIdentity:
    """From rank 0, whose clock and chance count for all."""

    id: str
    created: float
    trained_seconds: float


def propose(
    rank: int, step: object, metrics: Metrics, pin: object, entries: Iterable[str], trained_seconds: float
) -> list[object]:
    """This rank's messages for the gather that begins a save."""
    messages: list[object] = [_Step(step_number(step)), _ProposedLabels(bool(pin), metrics), _EntryNames(list(entries))]
    if rank == 0:
        messages.append(_CommitIdentity(secrets.token_hex(4), time.time(), trained_seconds))
    return messages


def agreed_commit(proposals: Gathered, lineage: Lineage, world: int, ranked_by: Ranking | None) -> Commit:
    """The commit, still without its sizes. Any rank can pin it, and for each metric the lowest rank's value counts."""
    steps = proposals.with_ranks(_Step)
    if len(steps) > 1:
        given = "; ".join(f"{describe(ranks)}: step {step.number}" for step, ranks in steps)
        raise InvalidArgumentError(f"every rank must save the same step, but they gave {given}. Nothing was saved")
    (identity,) = proposals.distinct(_CommitIdentity)
    labels = proposals.distinct(_ProposedLabels)
    entries = tuple(dict.fromkeys(name for each in proposals.distinct(_EntryNames) for name in each.names))
    return Commit(
        id=identity.id,
        run=lineage.run,
        parent=lineage.head.id if lineage.head else None,
        sequence=lineage.highest + 1,
        abandoned=lineage.abandoned(),
        step=steps[0][0].number,
        created=identity.created,
        world_size=world,
        nbytes=0,
        shard_count=0,
        metrics={name: value for each in reversed(labels) for name, value in each.metrics.items()},
        pinned=any(each.pin for each in labels),
        ranked_by=ranked_by,
        restarts=lineage.restarts,
        trained_seconds=identity.trained_seconds,
        entries=entries,
        given_up=lineage.given_up(entries),
        job=lineage.job,
        origin=lineage.origin,
        rollback=lineage.rollback,
        written_by=__version__,
    )
