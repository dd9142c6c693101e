"""Bring every needed block of a checkpoint to its ranks, and try other copies of whatever was damaged."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import TYPE_CHECKING, Any

from distckpt.comm.bulk import BulkGather
from distckpt.errors import CorruptCheckpointError, UnreachableError
from distckpt.format.shard import BLOCK
from distckpt.restore.chunks import ChunkReader, Fault, Sink, Sums
from distckpt.restore.pipeline import Pipeline
from distckpt.restore.plan import Needs, count_blocks, own_reads, united
from distckpt.restore.ring import plan_exchange
from distckpt.run.stored import StoredCheckpoint

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class _Lacking:
    shard: int


@dataclass(frozen=True)
class _Wants:
    spans: Any  # a list of (shard, Spans)


class Shards:
    """Reads the shards of one checkpoint, wherever they are. It belongs to one thread, and `read` is collective."""

    def __init__(self, stored: StoredCheckpoint) -> None:
        self.stored = stored
        self.run = stored.run
        self.group = stored.run.group
        self.manifest = stored.manifest
        self._sums: Sums = {}

    def read(self, needs: Sequence[Needs], sink: Sink, devices: Sequence["torch.device"] = ()) -> None:
        """Gives `sink` every needed block, or raises on all ranks. Damaged copies are noted in `stored`.

        With `devices`, the job's process group may carry the blocks that all ranks need: see `BulkGather`.
        """
        meter, records = self.group.reading, self.manifest.shards

        def counting_sink(shard: int, offset: int, data: memoryview) -> None:
            sink(shard, offset, data)
            meter.add(len(data))

        spans = ((shard, span) for part in needs for shard, spans in part.items() for span in spans)
        nbytes = sum(min(stop * BLOCK, records[shard].data_size) - start * BLOCK for shard, (start, stop) in spans)
        with meter.measuring(f"Reading step {self.manifest.commit.step}", nbytes):
            self._read_any_copy(needs, counting_sink, devices)

    def _read_any_copy(self, needs: Sequence[Needs], sink: Sink, devices: Sequence["torch.device"]) -> None:
        holders, damaged = self.stored.holders, self.stored.damaged
        sources = [self._in_fastest_tier(places) for places in holders]
        untried: dict[int, list[int]] = {}
        unreached: dict[int, str] = {}
        while True:
            chunks = self._attempt(needs, sources, sink, devices)
            reports = self.group.all_gather("what was read", partial(_report, chunks))
            for fault in reports.distinct(Fault):
                if fault.is_damage:
                    damaged[fault.shard, fault.place] = fault.message
                else:
                    unreached[fault.shard] = fault.message
            lacking = sorted(each.shard for each in reports.distinct(_Lacking))
            if not lacking:
                return
            # One copy at a time from here on: two that are damaged in different blocks still make a whole.
            for shard in lacking:
                left = untried.setdefault(shard, sorted(holders[shard], key=lambda p: (shard, p) in damaged))
                left[:] = [place for place in left if [place] != sources[shard]]
                if not left and shard in unreached:
                    raise UnreachableError(unreached[shard])
                if not left:
                    reasons = [why for (number, _), why in sorted(damaged.items()) if number == shard]
                    raise CorruptCheckpointError("; ".join(reasons) or self.stored.describe_missing([shard]))
                sources[shard] = left[:1]
            needs = [{shard: united(spans) for shard, spans in chunks.missing.items()}]

    def _in_fastest_tier(self, places: list[int]) -> list[int]:
        fastest = min((self.run.places[place].tier for place in places), default=0)
        return [place for place in places if self.run.places[place].tier == fastest]

    def _attempt(
        self, needs: Sequence[Needs], sources: list[list[int]], sink: Sink, devices: Sequence["torch.device"]
    ) -> ChunkReader:
        """Collective. Try each needed block once, in one of its shard's `sources`. The result says what went wrong."""
        group, places = self.group, self.run.places
        mine = [next((place for place in found if place in self.run.folders), None) for found in sources]
        holders = [reduce(or_, (places[place].ranks for place in found), 0) for found in sources]
        chunks = ChunkReader(self.stored, mine, self._sums, sink, cached=self._page_cache_helps(needs))

        # A shard that every rank has on its own host needs no plan. Any other is read once, for all who need it.
        own: Needs = {}
        far: list[Needs] = [{} for _ in needs]
        for part, far_part in zip(needs, far, strict=True):
            for shard, spans in part.items():
                place = mine[shard]
                if not holders[shard]:
                    chunks.missing.setdefault(shard, []).extend(spans)
                elif place is not None and not places[place].shared and holders[shard] == group.everyone:
                    own[shard] = united([*own.get(shard, ()), *spans])
                else:
                    far_part[shard] = spans
        gathered = group.all_gather("what is needed", lambda: [_Wants(sorted(part.items())) for part in far if part])
        wants = [(dict(each.spans), ranks) for each, ranks in gathered.with_ranks(_Wants)]
        rings, chains = plan_exchange(wants, holders, group.rank, group.world)
        alone = own_reads(own, group.rank)

        for_ring = [transfer for ring in rings for _, transfer in ring.fetches(group.rank)]
        longest = max((transfer.stop - transfer.start for transfer in (*for_ring, *chains, *alone)), default=0)
        remote = any(place is not None and places[place].shared for place in set(mine))
        with Pipeline(group, chunks, longest, remote=remote) as pipeline:
            for ring in rings:
                pipeline.pass_around_ring(ring, BulkGather(group, list(ring.shares), devices))
            pipeline.pass_along_chains(chains)
            pipeline.read_alone(alone)
            pipeline.finish()
        return chunks

    def _page_cache_helps(self, needs: Sequence[Needs]) -> bool:
        """When many ranks of a host read the same bytes, the page cache serves all but the first."""
        crowded = any(self.run.places[place].ranks.bit_count() > 2 for place in self.run.folders)
        return crowded and 2 * count_blocks(needs[0]) > sum(map(count_blocks, needs))


def _report(chunks: ChunkReader) -> list[object]:
    if chunks.failure:
        raise chunks.failure
    return [*chunks.faults.values(), *map(_Lacking, chunks.missing)]
