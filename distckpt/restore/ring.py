"""The plan for the blocks that every rank needs. Pure functions of plain data.

Each rank takes an equal share of the blocks, and a series of all-gathers brings all shares to all ranks. An all-gather
runs around a ring and keeps every link busy, so the whole takes as long as one transfer at any number of ranks.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from distckpt.comm.ranks import Ranks, has, lowest, members
from distckpt.format.shard import BLOCK
from distckpt.restore.plan import CHUNK_BLOCKS, Needs, Transfer, chunks, count_blocks, needed_by_all, plan_transfers

GATHER_BLOCKS = (32 << 20) // BLOCK  # in one all-gather, if that is at least one for each rank
SLOT_BLOCKS = (4 << 20) // BLOCK  # from one rank. gloo copies through a temporary, which malloc reuses if it is small.


@dataclass(frozen=True)
class Ring:
    """Equal on all ranks."""

    shares: list[list[Transfer]]  # by rank: what it puts into the all-gathers, in order. It is the one receiver.
    slot_blocks: int  # how many blocks a rank puts into one all-gather

    def fetches(self, rank: int) -> list[tuple[int, Transfer]]:
        """What `rank` reads or receives for the shares, each with the all-gather that it must come before.

        All ranks' lists follow one order, which rules out deadlock.
        """
        found = []
        for owner, share in enumerate(self.shares):
            position = 0
            for transfer in share:
                if rank in (owner, transfer.reader):
                    found.append((position // self.slot_blocks, transfer))
                position += transfer.stop - transfer.start
        return sorted(found, key=lambda fetch: fetch[0])

    def gathers(self) -> Iterator[tuple[list[Transfer], ...]]:
        """For each all-gather, the parts of transfers that are in each rank's slot."""
        return zip_longest(*map(self._slots, self.shares), fillvalue=[])

    def _slots(self, share: list[Transfer]) -> Iterator[list[Transfer]]:
        slot: list[Transfer] = []
        room = self.slot_blocks
        for shard, start, stop, reader, receivers in share:
            while start < stop:
                taken = min(room, stop - start)
                slot.append(Transfer(shard, start, start + taken, reader, receivers))
                start += taken
                room -= taken
                if not room:
                    yield slot
                    slot, room = [], self.slot_blocks
        if slot:
            yield slot


def plan_exchange(
    needs: Sequence[tuple[Needs, Ranks]], holders: Sequence[Ranks], rank: int, world: int
) -> tuple[Ring | None, list[Transfer]]:
    """A ring for what all ranks need, and this rank's part in chains for the rest.

    There is no ring if the hops of a chain would move no more than a chunk between them.
    """
    everyone = (1 << world) - 1
    common = needed_by_all(needs, everyone)
    if count_blocks(common) * (world - 1) <= CHUNK_BLOCKS:
        return None, plan_transfers(needs, holders, rank)
    return plan_ring(common, holders, world), plan_transfers(needs, holders, rank, leave_out=everyone)


def plan_ring(needs: Needs, holders: Sequence[Ranks], world: int) -> Ring:
    """A rank's share comes from storage that it can read, as far as that goes. Holders read the rest for it."""
    quota = -(-count_blocks(needs) // world)
    shares: list[list[Transfer]] = [[] for _ in range(world)]
    room = [quota] * world
    with_room: Ranks = (1 << world) - 1

    def share_out(shard: int, start: int, stop: int, takers: Ranks) -> int:
        """Returns the first block for which the takers had no room."""
        nonlocal with_room
        while start < stop and takers & with_room:
            owner = lowest(takers & with_room)
            taken = min(room[owner], stop - start)
            reader = _reader_for(owner, holders[shard])
            shares[owner] += [Transfer(shard, *chunk, reader, 1 << owner) for chunk in chunks(start, start + taken)]
            start += taken
            room[owner] -= taken
            if not room[owner]:
                with_room ^= 1 << owner
        return start

    left = []
    for shard in sorted(needs, key=lambda shard: (holders[shard].bit_count(), shard)):  # the least choice first
        for start, stop in needs[shard]:
            left.append((shard, share_out(shard, start, stop, holders[shard]), stop))
    for shard, start, stop in left:
        share_out(shard, start, stop, with_room)
    return Ring(shares, max(1, min(quota, SLOT_BLOCKS, GATHER_BLOCKS // world)))


def _reader_for(owner: int, holders: Ranks) -> int:
    if has(holders, owner):
        return owner
    readers = members(holders)
    return readers[owner % len(readers)]
