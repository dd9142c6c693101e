"""Whether a job hangs, and who is at fault, from the ranks' heartbeats. Pure decisions: see `watchdog` for the rest."""

from collections.abc import Mapping
from dataclasses import dataclass

from distckpt.comm.ranks import describe, mask_of

# What a rank is doing. The first three stop its clock.
PAUSED = "paused"  # in `paused()`, or in a first step that has no limit
CLOSED = "closed"
WORKING = "working"  # in a call of the manager, or with a save in flight
WAITING = "waiting"  # in a call of the manager, for another rank to arrive
COMMUNICATING = "communicating"  # in torch's collectives or its backward pass, or waiting for its GPU
SCRIPT = "script"  # anywhere else


@dataclass(frozen=True)
class Heartbeat:
    """From each rank to rank 0, and from rank 0 to all."""

    activity: str
    stalled_seconds: float  # since its clock last stood still


@dataclass(frozen=True)
class Hang:
    """The job is to end. From rank 0 to all."""

    reason: str
    frozen: list[int]


@dataclass(frozen=True)
class LastHeard:
    heartbeat: Heartbeat
    silent_seconds: float


def find_frozen(peers: Mapping[int, LastHeard], limit: float) -> Hang | None:
    """A frozen rank sends nothing: it is stopped or cut off, or holds the GIL."""
    frozen = [
        rank
        for rank, heard in sorted(peers.items())
        if heard.silent_seconds >= limit and heard.heartbeat.activity not in (PAUSED, CLOSED)
    ]
    if not frozen:
        return None
    return Hang(f"{describe(mask_of(frozen))} did not answer for {limit:.3g} s (frozen or cut off)", frozen)


def find_stall(heartbeats: Mapping[int, Heartbeat], limit: float) -> Hang | None:
    """A rank that waits for a busy one is not at fault, so the clock must have run out on every rank."""
    ranks = {rank: heartbeat for rank, heartbeat in heartbeats.items() if heartbeat.activity != CLOSED}
    if any(heartbeat.stalled_seconds < limit for heartbeat in ranks.values()):
        return None
    in_script = mask_of(rank for rank, heartbeat in ranks.items() if heartbeat.activity == SCRIPT)
    communicating = mask_of(rank for rank, heartbeat in ranks.items() if heartbeat.activity == COMMUNICATING)
    late = in_script or communicating
    if not late:  # all are inside the manager, which has a timeout of its own
        return None
    reason = f"{describe(late)} did not reach maybe_save for {limit:g} s"
    if others := mask_of(ranks) & ~late:
        reason += f", and kept {describe(others)} waiting"
    return Hang(reason, [])
