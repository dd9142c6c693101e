"""The read plan: which blocks a rank needs, and who reads each for whom. Pure functions of plain data."""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import count, zip_longest
from math import prod
from operator import or_
from typing import NamedTuple

from distckpt.comm.ranks import Ranks, has, members
from distckpt.format.geometry import AnyGrid, Box, FlatGrid, Shape, cell_count, cells_touching
from distckpt.format.manifest import ITEM_SIZES, Manifest
from distckpt.format.shard import BLOCK, CHUNK, blocks_in

Spans = list[tuple[int, int]]  # of blocks: sorted, apart from each other, each without its end
Needs = dict[int, Spans]  # by shard
CHUNK_BLOCKS = CHUNK // BLOCK


class ReadExtent(NamedTuple):
    """Bytes of a shard's data that hold elements of a target, and perhaps others in between."""

    offset: int
    end: int
    target: int
    first: int  # the element of the cell that is at `offset`
    cell: Box  # in the whole tensor


class Transfer(NamedTuple):
    shard: int
    start: int  # blocks
    stop: int
    reader: int
    receivers: Ranks  # may include the reader


class _InCell(NamedTuple):
    """The elements of a cell, from `start` to `stop`, among which are those of a wanted box."""

    number: int
    elements: int  # of the whole cell
    start: int
    stop: int
    box: Box  # the cell, or the whole tensor if the cell is no box of it
    skipped: int  # the elements of `box` that come before the cell


def _in_cells(shape: Shape, grid: AnyGrid, wanted: Box) -> Iterator[_InCell]:
    if not isinstance(grid, FlatGrid):
        for number, cell in cells_touching(shape, grid, wanted):
            if part := cell.overlap(wanted):
                yield _InCell(number, prod(cell.sizes), *part.seen_from(cell.offsets).span(cell.sizes), cell, 0)
    elif all(wanted.sizes):
        start, stop = wanted.span(shape)
        for each in _in_cells((prod(shape),), ((0, grid.flat),), Box((start,), (stop - start,))):
            yield each._replace(box=Box.whole(shape), skipped=each.box.offsets[0])


def find_extents(manifest: Manifest, wanted: Iterable[tuple[int, int, Box]]) -> dict[int, list[ReadExtent]]:
    """For each (record, version, box), where its bytes are. By shard, in order."""
    extents: dict[int, list[ReadExtent]] = {}
    cells: dict[tuple[Shape, int, Box], list[_InCell]] = {}
    for target, (record, version, box) in enumerate(wanted):
        _, dtype, shape, layout = manifest.tensors[record]
        grid, size = manifest.layouts[layout].grid, ITEM_SIZES[dtype]
        if (found := cells.get((shape, layout, box))) is None:
            found = cells[shape, layout, box] = list(_in_cells(shape, grid, box))
        for number, elements, start, stop, cell, skipped in found:
            for shard, segment in manifest.locate(
                record, version * cell_count(grid) + number if version else number, elements
            ):
                _, _, begin, end, offset = segment
                first, last = start if start > begin else begin, stop if stop < end else end
                if first < last:
                    offset += (first - begin) * size
                    extents.setdefault(shard, []).append(
                        ReadExtent(offset, offset + (last - first) * size, target, skipped + first, cell)
                    )
    return {shard: sorted(found) for shard, found in extents.items()}


def united(spans: Iterable[tuple[int, int]]) -> Spans:
    result: Spans = []
    for start, stop in sorted(spans):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(stop, result[-1][1])
        else:
            result.append((start, stop))
    return result


def needs_of(extents: Mapping[int, Iterable[ReadExtent]]) -> Needs:
    spans = {shard: united((e.offset // BLOCK, blocks_in(e.end)) for e in found) for shard, found in extents.items()}
    return {shard: found for shard, found in spans.items() if found}


def count_blocks(needs: Needs) -> int:
    return sum(stop - start for spans in needs.values() for start, stop in spans)


def touching(extents: Sequence[ReadExtent], reach: Sequence[int], start: int, stop: int) -> Iterator[ReadExtent]:
    """The extents that overlap these bytes. `reach` is the running maximum of their ends."""
    for index in range(bisect_right(reach, start), len(extents)):
        if extents[index].offset >= stop:
            break
        if extents[index].end > start:
            yield extents[index]


def chunks(start: int, stop: int) -> Iterator[tuple[int, int]]:
    return ((at, min(at + CHUNK_BLOCKS, stop)) for at in range(start, stop, CHUNK_BLOCKS))


def own_reads(needs: Needs, rank: int) -> list[Transfer]:
    """For shards that this rank reads by itself, from its own disk."""
    return [
        Transfer(shard, *chunk, rank, 1 << rank)
        for shard, spans in sorted(needs.items())
        for span in spans
        for chunk in chunks(*span)
    ]


def needed_together(needs: Iterable[tuple[Needs, Ranks]], everyone: Ranks) -> dict[Ranks, Needs]:
    """The blocks that replicas need, or all ranks, by the exact set of ranks that needs them."""
    found: dict[Ranks, Needs] = {}
    for shard, wants in sorted(_by_shard(needs).items()):
        groups = [ranks for _, ranks in wants]
        if reduce(or_, groups) == everyone or any(ranks.bit_count() > 1 for ranks in groups):
            for start, stop, ranks in _stretches(wants):
                found.setdefault(ranks, {}).setdefault(shard, []).append((start, stop))
    return found


def plan_transfers(
    needs: Iterable[tuple[Needs, Ranks]],
    holders: Sequence[Ranks],
    rank: int,
    *,
    leave_out: Collection[tuple[int, Ranks]] = (),
) -> list[Transfer]:
    """This rank's part in reading each needed block once and passing it along a chain of all who need it.

    For each (shard, ranks) in `leave_out`, the blocks that exactly those ranks need are no part of this plan.

    A block is read by a rank that needs it where one can, and such ranks take turns. Every rank's list follows one
    order, which rules out deadlock, and that order goes across shards first, so that all readers work at once.
    """
    by_shard = _by_shard(needs)
    listed: dict[Ranks, list[int]] = {}
    columns = []
    for shard, wants in sorted(by_shard.items()):
        if not any(has(ranks, rank) or (has(holders[shard], rank) and ranks & ~holders[shard]) for _, ranks in wants):
            continue
        column, turns = [], count(shard)
        for start, stop, receivers in _stretches(wants):
            if (shard, receivers) in leave_out:
                continue
            able = holders[shard] & receivers or holders[shard]
            readers = listed.get(able) or listed.setdefault(able, members(able))
            # With fewer shards than readers each is shared out. With more, each has one reader and one header read.
            spread = max(len(readers) // len(by_shard), 1)
            for chunk in chunks(start, stop):
                reader = readers[(shard * spread + next(turns) % spread) % len(readers)]
                involved = reader == rank or has(receivers, rank)
                column.append(Transfer(shard, *chunk, reader, receivers) if involved else None)
        columns.append(column)
    return [transfer for row in zip_longest(*columns) for transfer in row if transfer]


def _by_shard(needs: Iterable[tuple[Needs, Ranks]]) -> dict[int, list[tuple[Spans, Ranks]]]:
    by_shard: dict[int, list[tuple[Spans, Ranks]]] = {}
    for spans_by_shard, ranks in needs:
        for shard, spans in spans_by_shard.items():
            by_shard.setdefault(shard, []).append((spans, ranks))
    return by_shard


def _stretches(wants: Sequence[tuple[Spans, Ranks]]) -> Iterator[tuple[int, int, Ranks]]:
    """Stretches of blocks over which the same ranks are in need."""
    changes: dict[int, list[int]] = {}
    for index, (spans, _) in enumerate(wants):
        for start, stop in spans:
            changes.setdefault(start, []).append(index)
            changes.setdefault(stop, []).append(index)
    active: set[int] = set()
    since, current = 0, 0
    for block, toggled in sorted(changes.items()):
        active.symmetric_difference_update(toggled)
        ranks = 0
        for index in active:
            ranks |= wants[index][1]
        if ranks != current:
            if current:
                yield since, block, current
            since, current = block, ranks
