"""How the ranks' pieces make up each tensor, and how that is stored. Pure functions of plain data.

Pieces that a grid describes are stored as its cells, and ranges as runs in the one cell of the whole tensor. Version 3
of the format is only for other boxes, which need a list, and for many even ranges, which are cells of a flat grid.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from distckpt.comm.ranks import Ranks, describe, has
from distckpt.errors import UnsupportedValueError
from distckpt.format.geometry import (
    AnyGrid,
    Box,
    Boxes,
    FlatGrid,
    Grid,
    Range,
    Region,
    Shape,
    boxes_of_range,
    cell_box,
    cell_count,
)
from distckpt.format.schema import to_json
from distckpt.format.tiling import find_flaw

Spec = tuple[str, str, Shape]  # name, dtype, shape
# The regions that some ranks hold of one tensor, as from `regions_text`. Very many are equal, and are parsed once.
Holding = tuple[str, Ranks]
# Without cells each range is a run of its own in the manifest. Under ZeRO-3 those number tensors x ranks.
FEW_RANGES = 8


class CellStretch(NamedTuple):
    """Consecutive elements of one cell."""

    cell: int
    start: int
    stop: int


class InPiece(NamedTuple):
    """Where a rank has a stretch: in which of its pieces of that tensor, and from which element of it."""

    stretch: CellStretch
    piece: int
    first: int


@dataclass(frozen=True, eq=False)
class Tiling:
    """It serves all tensors of one shape that the ranks hold in the same way."""

    grid: AnyGrid
    ranks: Ranks  # with those whose pieces are empty
    holders: dict[CellStretch, Ranks]
    origins: list[tuple[Ranks, InPiece]]

    def origins_on(self, rank: int) -> list[InPiece]:
        return [origin for ranks, origin in self.origins if has(ranks, rank)]


@dataclass(frozen=True)
class TiledGroup:
    """Tensors in pieces that share a layout."""

    grid: AnyGrid
    ranks: Ranks
    tensors: list[tuple[Spec, Tiling]]


def regions_text(regions: Iterable[Region]) -> str:
    return str(to_json(list(regions)))


NOTHING = regions_text([Range(0, 0)])


def tiled_groups(held: Mapping[Spec, Sequence[Holding]]) -> list[TiledGroup]:
    """Raises if the pieces of any tensor leave a gap, or overlap without being the same."""
    tilings: dict[object, Tiling] = {}
    groups: dict[object, TiledGroup] = {}
    for spec, holdings in held.items():
        key = spec[2], *holdings
        if not (tiling := tilings.get(key)):
            try:
                tilings[key] = tiling = _tile(spec[2], holdings)
            except UnsupportedValueError as error:
                others = [f"{dtype} {shape}" for name, dtype, shape in held if name == spec[0]]
                hint = f". The ranks give it as {' and as '.join(others)}" if len(others) > 1 else ""
                raise UnsupportedValueError(f"the pieces of {spec[0]} {error}{hint}. Nothing was saved") from None
        group = groups.setdefault((tiling.grid, tiling.ranks), TiledGroup(tiling.grid, tiling.ranks, []))
        group.tensors.append((spec, tiling))
    return list(groups.values())


def _tile(shape: Shape, holdings: Sequence[Holding]) -> Tiling:
    everyone, holders = 0, dict[Region, Ranks]()
    pieces: list[tuple[Ranks, int, Region]] = []
    for text, ranks in holdings:
        everyone |= ranks
        if text == NOTHING:  # the quick answer for most ranks, where they divide one flat buffer
            continue
        for number, region in enumerate(map(_region, json.loads(text))):
            if region == Range(0, 0):
                continue
            if holders.get(region, 0) & ranks:
                raise UnsupportedValueError(f"overlap: {describe(ranks)} has the same part twice")
            holders[region] = holders.get(region, 0) | ranks
            pieces.append((ranks, number, region))

    boxes = {region: list(_boxes_in(region, shape)) for region in holders}
    listed = sorted((box, holders[region]) for region, found in boxes.items() for box in found)
    _check(shape, listed)
    grid: AnyGrid | None = _grid_of(shape, [box for box, _ in listed], everyone.bit_count())
    stretches: dict[Region, list[CellStretch]]
    ranges = sorted(region for region in holders if isinstance(region, Range))
    if grid is None and len(ranges) == len(holders):
        if FEW_RANGES < len(ranges) <= everyone.bit_count() and _are_chunks(ranges):
            grid = FlatGrid(len(ranges))
            stretches = {each: [CellStretch(cell, 0, each.stop - each.start)] for cell, each in enumerate(ranges)}
        else:
            grid, stretches = (), {each: [CellStretch(0, *each)] for each in ranges}
    else:
        grid = Boxes(tuple(box for box, _ in listed)) if grid is None else grid
        cells = {cell_box(shape, grid, cell): cell for cell in range(cell_count(grid))}
        stretches = {each: [CellStretch(cells[box], 0, prod(box.sizes)) for box in boxes[each]] for each in holders}

    origins = []
    for ranks, number, region in pieces:
        first = 0
        for stretch in stretches[region]:
            origins.append((ranks, InPiece(stretch, number, first)))
            first += stretch.stop - stretch.start
    by_stretch = {stretch: ranks for region, ranks in holders.items() for stretch in stretches[region]}
    return Tiling(grid, everyone, by_stretch, origins)


def _region(plain: list[int] | list[list[int]]) -> Region:
    first, second = plain
    if isinstance(first, int) and isinstance(second, int):
        return Range(first, second)
    return Box(tuple(first), tuple(second))  # type: ignore[arg-type]


def _boxes_in(region: Region, shape: Shape) -> Iterator[Box]:
    return boxes_of_range(shape, *region) if isinstance(region, Range) else iter([region])


def _check(shape: Shape, boxes: Sequence[tuple[Box, Ranks]]) -> None:
    if not (flaw := find_flaw(shape, [box for box, _ in boxes])):
        return
    where = f"the element {list(flaw.element)} of its shape {shape}"
    if not flaw.boxes:
        raise UnsupportedValueError(
            f"leave a gap: no rank has {where}. The manager's process_group must cover all ranks that hold a part, "
            "and they must have it under one name"
        )
    holders = " and ".join(f"one of {describe(boxes[index][1])}" for index in flaw.boxes[:2])
    raise UnsupportedValueError(f"overlap without being the same part: {where} is in {holders}")


def _are_chunks(ranges: Sequence[Range]) -> bool:
    """Whether `torch.chunk` would cut a flat tensor into these ranges, which are in order and make it up."""
    size = -(-ranges[-1].stop // len(ranges))
    return all(each.start == index * size for index, each in enumerate(ranges))


def _grid_of(shape: Shape, boxes: Sequence[Box], most: int) -> Grid | None:
    """One of at most `most` cells that cuts the tensor into just these boxes, which make it up."""
    counts = (len({box.offsets[dim] for box in boxes}) for dim in range(len(shape)))
    grid = tuple((dim, count) for dim, count in enumerate(counts) if count > 1)
    if not boxes or cell_count(grid) != len(boxes) or len(boxes) > most:
        return None
    return grid if {cell_box(shape, grid, cell) for cell in range(len(boxes))} == set(boxes) else None
