"""The save plan: who holds each tensor, and which of its elements each rank writes. Pure functions of plain data."""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

from distckpt.comm.ranks import Ranks, has, lowest, members
from distckpt.errors import UnsupportedValueError
from distckpt.format.geometry import Grid, Shape, cell_box, cell_count
from distckpt.format.manifest import ITEM_SIZES, ElementRun, Layout, Segment, TensorRecord
from distckpt.format.schema import Json, to_json
from distckpt.format.shard import blank_header
from distckpt.save.tilings import CellStretch, InPiece, Spec, TiledGroup, Tiling

Cells = tuple[tuple[int, ...], ...]  # the ranks that hold each cell
_HEADER_BYTES = 16 << 20  # at most, about, so that a shard of many tiny tensors still opens in safetensors


@dataclass(frozen=True)
class TensorGroup:
    """Tensors that the same ranks hold in the same way."""

    tensors: list[Spec]
    grid: Grid
    units: list[Cells]  # each holds whole tensors: one rank, or one mesh. Fingerprints tell whether they agree.
    per_rank: bool

    @property
    def compared(self) -> bool:
        return len(self.units) > 1 and not self.per_rank

    def seat(self, rank: int) -> tuple[int, int] | None:
        """The unit and the cell that a rank holds."""
        seats = (
            (unit, cell) for unit, cells in enumerate(self.units) for cell, ranks in enumerate(cells) if rank in ranks
        )
        return next(seats, None)


@dataclass(frozen=True)
class Description:
    """What a rank tells the others about tensors that it holds in one way."""

    grid: Grid
    cells: Cells | None  # None unless they are DTensors
    per_rank: bool
    tensors: Any  # the name, dtype and shape of each: too many to check one by one


def group_tensors(descriptions: Iterable[tuple[Description, Ranks]], but: Collection[str] = ()) -> list[TensorGroup]:
    """Each description comes with the ranks that gave it. The names in `but` are left out."""
    meshes: dict[Cells | None, int] = {None: 0}
    holders: dict[tuple[Spec, Grid, bool], dict[int, Ranks]] = {}
    for description, ranks in descriptions:
        mesh = meshes.setdefault(description.cells, len(meshes))
        for name, dtype, shape in (spec for spec in description.tensors if spec[0] not in but):
            held = holders.setdefault(((name, dtype, tuple(shape)), description.grid, description.per_rank), {})
            held[mesh] = held.get(mesh, 0) | ranks
    listed, groups = list(meshes), {}
    for (spec, grid, per_rank), held in holders.items():
        if (key := (grid, per_rank, *held.items())) not in groups:
            units = [unit for mesh, ranks in held.items() for unit in _units(listed[mesh], ranks, spec[0])]
            groups[key] = TensorGroup([], grid, sorted(units), per_rank)
        groups[key].tensors.append(spec)
    return list(groups.values())


def _units(mesh: Cells | None, ranks: Ranks, name: str) -> list[Cells]:
    if mesh is None:
        return [((rank,),) for rank in members(ranks)]
    cells = tuple(tuple(rank for rank in cell if has(ranks, rank)) for cell in mesh)
    if not all(cells):
        raise UnsupportedValueError(
            f"{name} is sharded over ranks that do not save it: the manager's process_group must cover its mesh, "
            "and every rank of the mesh must have it under this name"
        )
    return [cells]


class Part(NamedTuple):
    """A segment that this rank writes, before it has a place in a shard."""

    tensor: int
    variant: int
    start: int
    stop: int
    sizes: Shape  # of its cell


@dataclass(frozen=True)
class Plan:
    layouts: tuple[Layout, ...]
    tensors: tuple[TensorRecord, ...]
    parts: list[Part]  # this rank's, largest items first, which keeps all of them aligned
    held: tuple[int | None, ...] = ()  # for each layout, a number that is equal on ranks that have the same values
    groups: Sequence[TensorGroup] = ()  # as `make_plan` was given them
    differing: Sequence[Collection[int]] = ()
    tiled: Sequence[TiledGroup] = ()
    origins: Mapping[int, Sequence[InPiece]] = field(default_factory=dict)  # by tensor, for those in pieces

    def for_rank(self, rank: int) -> "Plan":
        return make_plan(self.groups, self.differing, rank, self.tiled)

    def origin_of(self, segment: Segment) -> tuple[int, int]:
        """Which of this rank's leaves of that name holds the segment, and from which of its elements."""
        if segment.tensor not in self.origins:
            return 0, segment.start
        return next(
            (piece, first + segment.start - start)
            for (cell, start, stop), piece, first in self.origins[segment.tensor]
            if cell == segment.variant and start <= segment.start < stop
        )

    @property
    def nbytes(self) -> int:
        return sum((part.stop - part.start) * ITEM_SIZES[self.tensors[part.tensor].dtype] for part in self.parts)

    @cached_property
    def tensors_json(self) -> Json:
        return to_json(self.tensors)


def make_plan(
    groups: Sequence[TensorGroup], differing: Sequence[Collection[int]], rank: int, tiled: Sequence[TiledGroup] = ()
) -> Plan:
    """`differing` says, for each group, which of its tensors are stored once for each unit."""
    layouts: list[Layout] = []
    tensors: list[TensorRecord] = []
    parts: list[Part] = []
    held: list[int | None] = []
    for group, split in zip(groups, differing, strict=True):
        seat = group.seat(rank)
        for apart in (False, True):
            specs = [spec for index, spec in enumerate(group.tensors) if (group.per_rank or index in split) == apart]
            if not specs:
                continue
            versions = [[unit] for unit in group.units] if apart else [group.units]
            first, layout = len(tensors), len(layouts)
            layouts.append(Layout(group.grid, tuple(_ranks_of(units) for units in versions)))
            tensors += [TensorRecord(*spec, layout) for spec in sorted(specs, key=lambda spec: -ITEM_SIZES[spec[1]])]
            held.append(None)
            if seat:
                version, cell = seat[0] if apart else 0, seat[1]
                held[layout] = variant = version * len(group.units[0]) + cell
                holders = sorted(holder for unit in versions[version] for holder in unit[cell])
                sizes = [cell_box(tensor.shape, group.grid, cell).sizes for tensor in tensors[first:]]
                turn = (holders.index(rank) - layout) % len(holders)  # so that small groups fall to different ranks
                for index, start, stop in _share(
                    sizes, [ITEM_SIZES[t.dtype] for t in tensors[first:]], turn, len(holders)
                ):
                    parts.append(Part(first + index, variant, start, stop, sizes[index]))
    origins: dict[int, list[InPiece]] = {}
    for each in tiled:
        listed = sorted(each.tensors, key=lambda tensor: -ITEM_SIZES[tensor[0][1]])
        tilings = {index: tiling for index, (_, tiling) in enumerate(listed, start=len(tensors))}
        tensors += [TensorRecord(*spec, len(layouts)) for spec, _ in listed]
        layouts.append(Layout(each.grid, (tuple(members(each.ranks)),)))
        own = {tiling: tiling.origins_on(rank) for tiling in set(tilings.values())}
        origins |= {index: own[tiling] for index, tiling in tilings.items()}
        held.append(_first_alike(own, each.ranks, rank))
        stretches = [(index, origin.stretch) for index, tiling in tilings.items() for origin in own[tiling]]
        parts += _tiled_parts(stretches, tilings, tensors, rank)
    parts.sort(key=lambda part: -ITEM_SIZES[tensors[part.tensor].dtype])
    return Plan(tuple(layouts), tuple(tensors), parts, tuple(held), groups, differing, tiled, origins)


def _first_alike(tilings: Iterable[Tiling], ranks: Ranks, rank: int) -> int | None:
    """The lowest of the ranks that hold just what this one does."""
    for holders in {holders for tiling in tilings for holders in tiling.holders.values()}:
        ranks &= holders if has(holders, rank) else ~holders
    return lowest(ranks) if has(ranks, rank) else None


def _tiled_parts(
    stretches: Iterable[tuple[int, CellStretch]],
    tilings: Mapping[int, Tiling],
    tensors: Sequence[TensorRecord],
    rank: int,
) -> Iterator[Part]:
    """This rank's share of its stretches. Those that the same ranks hold are laid end to end, as whole tensors are."""
    by_holders: dict[Ranks, list[Part]] = {}
    for index, stretch in sorted(stretches, key=lambda each: (each[1].cell, each)):
        sizes = cell_box(tensors[index].shape, tilings[index].grid, stretch.cell).sizes
        by_holders.setdefault(tilings[index].holders[stretch], []).append(Part(index, *stretch, sizes))
    for holders, parts in by_holders.items():
        shapes = [part.sizes if (count := part.stop - part.start) == prod(part.sizes) else (count,) for part in parts]
        item_sizes = [ITEM_SIZES[tensors[part.tensor].dtype] for part in parts]
        turn = (members(holders).index(rank) - tensors[parts[0].tensor].layout) % holders.bit_count()
        for index, start, stop in _share(shapes, item_sizes, turn, holders.bit_count()):
            yield parts[index]._replace(start=parts[index].start + start, stop=parts[index].start + stop)


def _ranks_of(units: Iterable[Cells]) -> tuple[int, ...]:
    return tuple(sorted(rank for unit in units for cell in unit for rank in cell))


def _share(
    shapes: Sequence[Shape], item_sizes: Sequence[int], turn: int, holders: int
) -> Iterator[tuple[int, int, int]]:
    """One holder's even share of the tensors laid end to end, as (index, first element, end)."""
    counts = list(map(prod, shapes))
    starts = [0, *accumulate(count * size for count, size in zip(counts, item_sizes, strict=True))]
    total = starts[-1]
    # A little that everyone needs is not spread over a thousand files, which everyone would then have to read.
    writers = min(holders, max(1, min(8, total >> 12), total >> 20))
    if turn >= writers or not total:
        return

    def boundary(number: int) -> tuple[int, int]:
        if number == writers:
            return len(shapes) - 1, counts[-1]
        byte = total * number // writers
        index = bisect_right(starts, byte) - 1
        return index, _to_row(
            (byte - starts[index]) // item_sizes[index], shapes[index], total // writers // item_sizes[index]
        )

    (first, start), (last, stop) = boundary(turn), boundary(turn + 1)
    for index in range(first, last + 1):
        begin, end = start if index == first else 0, stop if index == last else counts[index]
        if begin < end:
            yield index, begin, end


def _to_row(element: int, shape: Shape, room: int) -> int:
    """Cuts fall between rows, unless a row is too large a part of the `room` elements being filled."""
    row = prod(shape[1:])
    return element - element % row if 16 * row <= room else element


@dataclass(frozen=True)
class PlannedShard:
    segments: list[Segment]
    runs: tuple[ElementRun, ...]
    header: bytes  # with room for the checksums
    data_size: int

    @property
    def size(self) -> int:
        return len(self.header) + self.data_size


def cut_into_shards(plan: Plan, limit: int) -> list[PlannedShard]:
    """This rank's parts as shards of at most `limit` bytes of data."""
    shards: list[list[Part]] = [[]]
    used = header = 0
    for part in plan.parts:
        tensor = plan.tensors[part.tensor]
        size = ITEM_SIZES[tensor.dtype]
        while True:
            room = (limit - used) // size if header < _HEADER_BYTES else 0
            stop = (
                part.stop if part.stop - part.start <= room else _to_row(part.start + room, part.sizes, limit // size)
            )
            if stop > part.start:
                shards[-1].append(part if stop == part.stop else part._replace(stop=stop))
                used += (stop - part.start) * size
                header += 6 * len(tensor.name) + 100
            if stop == part.stop:
                break
            part, used, header = part._replace(start=max(stop, part.start)), 0, 0
            shards.append([])
    return [_lay_out(plan, parts) for parts in shards if parts]


def _follows(plan: Plan, last: Segment, segment: Segment) -> bool:
    """Whether one run can hold both, which are of one layout: no element of their variant lies between them."""
    if segment.variant != last.variant or segment.tensor <= last.tensor or segment.start:
        return False
    grid = plan.layouts[plan.tensors[last.tensor].layout].grid
    cell = last.variant % cell_count(grid)
    counts = (prod(cell_box(plan.tensors[i].shape, grid, cell).sizes) for i in range(last.tensor, segment.tensor))
    return next(counts) == last.stop and not any(counts)


def _lay_out(plan: Plan, parts: list[Part]) -> PlannedShard:
    segments: list[Segment] = []
    runs: list[tuple[int, Segment, Segment]] = []  # layout, first segment, last segment
    contents, offset = [], 0
    for index, variant, start, stop, sizes in parts:
        name, dtype, shape, layout = plan.tensors[index]
        segments.append(segment := Segment(index, variant, start, stop, offset))
        continues = runs and runs[-1][0] == layout and _follows(plan, runs[-1][2], segment)
        runs.append((layout, runs.pop()[1] if continues else segment, segment))
        nbytes = (stop - start) * ITEM_SIZES[dtype]
        if stop - start != prod(shape):
            row = prod(sizes[1:])
            name = f"{name}[{variant}:{start}:{stop}]"
            shape = (stop - start,) if start % row or stop % row else ((stop - start) // row, *sizes[1:])
        contents.append((name, dtype, shape, nbytes))
        offset += nbytes
    spans = tuple(
        ElementRun(first.variant, first.tensor, first.start, last.tensor, last.stop, first.offset)
        for _, first, last in runs
    )
    return PlannedShard(segments, spans, blank_header(contents), offset)
