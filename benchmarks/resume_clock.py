"""The real plan of a DDP resume from local disks, replayed on a simulated clock.

Each rank has a link that sends and receives at once. A rank works through its part of the plan in order, so a hop of a
chain occupies both of its ranks. Disks, checksums and copies cost nothing.
"""

from collections.abc import Sequence

from distckpt.comm.group import FAN_OUT
from distckpt.comm.ranks import Ranks, members
from distckpt.format.shard import BLOCK
from distckpt.restore.chunks import ROOM_PER_BLOCK
from distckpt.restore.plan import Needs, Transfer, count_blocks
from distckpt.restore.ring import Ring, plan_exchange

LINK = 2e9  # bytes a second
LATENCY = 20e-6  # seconds for each message
RANKS_PER_HOST = 8


def holders_on_local_disks(writers: Sequence[int], world: int, copies: int, *, lost_host: bool = False) -> list[Ranks]:
    """A shard is on its writer's host, and its copies are on the next hosts. A lost host comes back empty."""
    hosts = [(1 << min(first + RANKS_PER_HOST, world)) - (1 << first) for first in range(0, world, RANKS_PER_HOST)]
    if lost_host:
        hosts[0] = 0
    return [
        sum({hosts[(writer // RANKS_PER_HOST + copy) % len(hosts)] for copy in range(copies)}) for writer in writers
    ]


def one_transfer(needs: Needs) -> float:
    return count_blocks(needs) * BLOCK / LINK


def resume_seconds(needs: Needs, holders: Sequence[Ranks], world: int) -> float:
    """Until every rank has all of `needs`."""
    # Rank 0 takes part in every chain, so its list is the whole job's.
    rings, chains = plan_exchange([(needs, (1 << world) - 1)], holders, 0, world)
    clocks = [float(sum(_ring_seconds(ring, world) for ring in rings))] * world
    for transfer in chains:
        _pass_along_chain(transfer, clocks)
    return max(clocks)


def _ring_seconds(ring: Ring, world: int) -> float:
    fetches: dict[int, list[Transfer]] = {}
    for rank in range(world):
        for gather, transfer in ring.fetches(rank):
            if transfer.reader != rank:
                fetches.setdefault(gather, []).append(transfer)
    # In each step of an all-gather, every rank sends one portion to the next while it receives another.
    all_gather = (world - 1) * (LATENCY + ring.portion_blocks * ROOM_PER_BLOCK / LINK)
    now = 0.0
    for gather, _ in enumerate(ring.gathers()):
        clocks = [now] * world
        for transfer in fetches.get(gather, ()):
            _pass_along_chain(transfer, clocks)
        now = max(clocks) + _barrier_seconds(world) + all_gather
    return now


def _pass_along_chain(transfer: Transfer, clocks: list[float]) -> None:
    hop = LATENCY + (transfer.stop - transfer.start) * BLOCK / LINK
    sender = transfer.reader
    for receiver in sorted(members(transfer.receivers), key=lambda rank: (rank - transfer.reader) % len(clocks)):
        if receiver != sender:
            clocks[sender] = clocks[receiver] = max(clocks[sender], clocks[receiver]) + hop
            sender = receiver


def _barrier_seconds(world: int) -> float:
    """Up the tree of ranks and down again. A parent serves its children one by one."""
    depth, rank = 0, world - 1
    while rank:
        depth, rank = depth + 1, (rank - 1) // FAN_OUT
    return 2 * depth * FAN_OUT * LATENCY
