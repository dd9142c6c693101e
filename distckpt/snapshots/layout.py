"""What each rank holds of a snapshot, so that the loss of a node loses nothing. Pure functions of plain data.

A rank's *backers* are the ranks on other nodes that hold its shards too. What they have replicas of, they copy from
their own state, with no traffic. The rest is sent to them: before the seal if it is small, else behind training.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from distckpt.format.slot import HEAD_BYTES, Extent
from distckpt.save.memory import SHARD_BYTES
from distckpt.save.plan import Plan, PlannedShard, cut_into_shards
from distckpt.storage import ALIGNMENT

SMALL_BYTES = 4 << 20  # of one rank's tensors without replicas, which are sent before the seal


class Node(NamedTuple):
    """The ranks that are lost together: those of one launcher on one host."""

    host: str
    launcher: int  # its pid, or 0


class Held(NamedTuple):
    """The shard at `index` among those of `rank`."""

    rank: int
    index: int  # type: ignore[assignment]
    shard: PlannedShard


@dataclass(frozen=True)
class SnapshotLayout:
    """One rank's part in the snapshots of one plan."""

    plan: Plan
    own: list[Held]
    replicas: list[Held]  # other ranks' shards, made from this rank's state
    backers: list[int]
    backed: list[int]  # the ranks whose backer this is, in the order in which they send
    to_send: list[Held]  # to each backer
    to_receive: list[Held]
    lagging: bool = False  # some rank has too much to send before the seal

    @property
    def staged(self) -> list[Held]:
        """In the order of their places in a slot."""
        return [*self.own, *self.replicas]

    @property
    def sends_much(self) -> bool:
        return sum(each.shard.size for each in self.to_send) > SMALL_BYTES


def extents(shards: Sequence[Held]) -> list[Extent]:
    """Where the shards lie in a slot."""
    return [Extent(offset, each.shard.size) for each, offset in zip(shards, _offsets(shards), strict=False)]


def slot_bytes(shards: Sequence[Held]) -> int:
    return _offsets(shards)[-1]


def _offsets(shards: Sequence[Held]) -> list[int]:
    return list(accumulate((each.shard.size + -each.shard.size % ALIGNMENT for each in shards), initial=HEAD_BYTES))


def choose_backers(nodes: Sequence[Node], copies: int) -> list[list[int]]:
    """For each rank, the rank at the same position on each of the next nodes, which under HSDP has its replicas."""
    ranks: dict[Node, list[int]] = {}
    for rank, node in enumerate(nodes):
        ranks.setdefault(node, []).append(rank)
    # Launchers that share a host are kept apart in the ring.
    turns, seen = {}, Counter[str]()
    for node in ranks:
        turns[node] = seen[node.host]
        seen[node.host] += 1
    ring = [ranks[node] for node in sorted(ranks, key=turns.__getitem__)]
    backers: list[list[int]] = [[] for _ in nodes]
    for place, members in enumerate(ring):
        following = [ring[(place + distance) % len(ring)] for distance in range(1, min(copies, len(ring)))]
        for position, rank in enumerate(members):
            backers[rank] = [others[position % len(others)] for others in following]
    return backers


def lay_out(plan: Plan, rank: int, backers: Sequence[Sequence[int]]) -> SnapshotLayout:
    @cache
    def plan_of(other: int) -> Plan:
        return plan if other == rank else plan.for_rank(other)

    def shards_of(owner: int) -> tuple[list[Held], list[Held]]:
        """Those that all its backers have replicas of, and the others."""
        whole = plan_of(owner)
        replicated = [
            all(plan_of(backer).held[layout] == slot for backer in backers[owner])
            for layout, slot in enumerate(whole.held)
        ]
        first, second = (
            cut_into_shards(
                replace(whole, parts=[p for p in whole.parts if replicated[whole.tensors[p.tensor].layout] == wanted]),
                SHARD_BYTES,
            )
            for wanted in (True, False)
        )
        held = [Held(owner, index, shard) for index, shard in enumerate([*first, *second])]
        return held[: len(first)], held[len(first) :]

    turns = sorted((theirs.index(rank), other) for other, theirs in enumerate(backers) if rank in theirs)
    backed = {other: shards_of(other) for _, other in turns}
    replicated, unique = shards_of(rank)
    return SnapshotLayout(
        plan=plan,
        own=[*replicated, *unique],
        replicas=[each for shards, _ in backed.values() for each in shards],
        backers=list(backers[rank]),
        backed=list(backed),
        to_send=unique,
        to_receive=[each for _, shards in backed.values() for each in shards],
    )
