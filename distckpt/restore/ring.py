"""The plan for the blocks that many ranks need: all under DDP, or the replicas of a shard under HSDP.

Each of them takes an equal share of the blocks, and a series of all-gathers brings all shares to all. An all-gather
runs around a ring and keeps every link busy, so the whole takes as long as one transfer at any number of ranks.
These are pure functions of plain data.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import zip_longest
from operator import or_

from distckpt.comm.ranks import Ranks, has, lowest, members
from distckpt.format.shard import BLOCK
from distckpt.restore.plan import CHUNK_BLOCKS, Needs, Transfer, chunks, count_blocks, needed_together, plan_transfers

GATHER_BLOCKS = (32 << 20) // BLOCK  # in one all-gather, if that is at least one for each rank
PORTION_BLOCKS = (
    4 << 20
) // BLOCK  # from one rank. gloo copies through a temporary, which malloc reuses if it is small.


@dataclass(frozen=True)
class Ring:
    """Equal on all of its ranks."""

    shares: dict[int, list[Transfer]]  # by rank, in order: what it puts into the all-gathers. It is the one receiver.
    portion_blocks: int  # how many blocks a rank puts into one all-gather

    def fetches(self, rank: int) -> list[tuple[int, Transfer]]:
        """What `rank` reads or receives for the shares, each with the all-gather that it must come before.

        All ranks' lists follow one order, which rules out deadlock.
        """
        found = []
        for owner, share in self.shares.items():
            position = 0
            for transfer in share:
                if rank in (owner, transfer.reader):
                    found.append((position // self.portion_blocks, transfer))
                position += transfer.stop - transfer.start
        return sorted(found, key=lambda fetch: fetch[0])

    def gathers(self) -> Iterator[tuple[list[Transfer], ...]]:
        """For each all-gather, the parts of transfers that are in each rank's portion, in the order of `shares`."""
        return zip_longest(*map(self._portions, self.shares.values()), fillvalue=[])

    def _portions(self, share: list[Transfer]) -> Iterator[list[Transfer]]:
        portion: list[Transfer] = []
        room = self.portion_blocks
        for shard, start, stop, reader, receivers in share:
            while start < stop:
                taken = min(room, stop - start)
                portion.append(Transfer(shard, start, start + taken, reader, receivers))
                start += taken
                room -= taken
                if not room:
                    yield portion
                    portion, room = [], self.portion_blocks
        if portion:
            yield portion


def plan_exchange(
    needs: Sequence[tuple[Needs, Ranks]], holders: Sequence[Ranks], rank: int, world: int
) -> tuple[list[Ring], list[Transfer]]:
    """This rank's rings, the one of all ranks first, and its part in chains for all other blocks."""
    everyone = (1 << world) - 1
    rings = _choose_rings(needed_together(needs, everyone), holders, everyone)
    in_rings = {(shard, ranks) for ranks, blocks in rings.items() for shard in blocks}
    own = [plan_ring(rings[ranks], holders, ranks) for ranks in sorted(rings, reverse=True) if has(ranks, rank)]
    return own, plan_transfers(needs, holders, rank, leave_out=in_rings)


def _choose_rings(together: Mapping[Ranks, Needs], holders: Sequence[Ranks], everyone: Ranks) -> dict[Ranks, Needs]:
    """A ring is worth its set-up where the hops of chains would move more than a chunk between them.

    Rings that share a rank would have to take turns. So besides the ring of all ranks each is in at most one, which
    takes only the shards that its own ranks can read.
    """
    readable = {
        ranks: {shard: spans for shard, spans in needs.items() if holders[shard] & ranks}
        for ranks, needs in together.items()
    }
    hops = {ranks: count_blocks(needs) * (ranks.bit_count() - 1) for ranks, needs in readable.items()}
    chosen, taken = {}, 0
    for ranks in sorted(hops, key=hops.__getitem__, reverse=True):
        is_worthwhile = hops[ranks] > CHUNK_BLOCKS and not _is_one_hop(readable[ranks], holders, ranks)
        if is_worthwhile and (ranks == everyone or not ranks & taken):
            chosen[ranks] = readable[ranks]
            if ranks != everyone:
                taken |= ranks
    return chosen


def _is_one_hop(needs: Needs, holders: Sequence[Ranks], ranks: Ranks) -> bool:
    """Whether one of two ranks has all to give. A ring would send half of it there and back, at twice the time."""
    readers = reduce(or_, (holders[shard] for shard in needs), 0) & ranks
    return ranks.bit_count() == 2 and readers.bit_count() == 1


def plan_ring(needs: Needs, holders: Sequence[Ranks], ranks: Ranks) -> Ring:
    """A rank's share comes from storage that it can read, as far as that goes. Others of `ranks` read it the rest."""
    shares: dict[int, list[Transfer]] = {rank: [] for rank in members(ranks)}
    quota = -(-count_blocks(needs) // len(shares))
    room = dict.fromkeys(shares, quota)
    with_room = ranks

    def share_out(shard: int, start: int, stop: int, takers: Ranks) -> int:
        """Returns the first block for which the takers had no room."""
        nonlocal with_room
        while start < stop and takers & with_room:
            owner = lowest(takers & with_room)
            taken = min(room[owner], stop - start)
            reader = _reader_for(owner, holders[shard] & ranks)
            shares[owner] += [Transfer(shard, *chunk, reader, 1 << owner) for chunk in chunks(start, start + taken)]
            start += taken
            room[owner] -= taken
            if not room[owner]:
                with_room ^= 1 << owner
        return start

    left = []
    for shard in sorted(needs, key=lambda shard: ((holders[shard] & ranks).bit_count(), shard)):  # least choice first
        for start, stop in needs[shard]:
            left.append((shard, share_out(shard, start, stop, holders[shard]), stop))
    for shard, start, stop in left:
        share_out(shard, start, stop, with_room)
    return Ring(shares, max(1, min(quota, PORTION_BLOCKS, GATHER_BLOCKS // len(shares))))


def _reader_for(owner: int, holders: Ranks) -> int:
    if has(holders, owner):
        return owner
    readers = members(holders)
    return readers[owner % len(readers)]
