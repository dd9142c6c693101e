"""DTensors whose parts have other sizes than `torch.chunk` gives.

A rank cannot tell where its part of one begins, even if that part has the usual size. So the ranks exchange the
unusual sizes first.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from distckpt.errors import UnsupportedValueError
from distckpt.format.geometry import Box, Grid, Shape, cell_box
from distckpt.format.tiling import find_flaw
from distckpt.tensors.sharding import Sharding


@dataclass(frozen=True)
class UnevenCell:
    """What a rank tells the others."""

    name: str
    cells: tuple[tuple[int, ...], ...]  # tell the meshes apart
    cell: int
    sizes: Shape


class Uneven(NamedTuple):
    """This rank's part of such a DTensor."""

    sharding: Sharding
    sizes: Shape

    def message(self, name: str) -> UnevenCell:
        return UnevenCell(name, self.sharding.cells, self.sharding.cell or 0, self.sizes)


def by_name(messages: Iterable[UnevenCell]) -> dict[str, list[UnevenCell]]:
    found: dict[str, list[UnevenCell]] = {}
    for message in messages:
        found.setdefault(message.name, []).append(message)
    return found


def own_box(name: str, shape: Shape, sharding: Sharding, unusual: Iterable[UnevenCell]) -> Box:
    """This rank's cell, if the cells follow each other in their order. `unusual` are those of this name."""
    grid, cells = sharding.grid, range(len(sharding.cells))
    nothing = tuple(0 if dim in dict(grid) else size for dim, size in enumerate(shape))
    told = {
        (each.cell, nothing if each.sizes == (0,) else each.sizes) for each in unusual if each.cells == sharding.cells
    }
    sizes = {cell: cell_box(shape, grid, cell).sizes for cell in cells} | dict(told)
    if len(dict(told)) == len(told) and all(len(each) == len(shape) for each in sizes.values()):
        offsets = zip(*(_offsets_along(dim, grid, sizes) for dim in range(len(shape))), strict=True)
        boxes = [Box(corner, sizes[cell]) for cell, corner in enumerate(offsets)]
        if boxes and not find_flaw(shape, [box for box in boxes if prod(box.sizes)]):
            return boxes[sharding.cell or 0]
    raise UnsupportedValueError(
        f"{name} is a DTensor of shape {tuple(shape)}, which its local shapes do not make up: "
        + ", ".join(map(str, dict.fromkeys([*sizes.values(), *(each for _, each in told)])))
    )


def _offsets_along(dim: int, grid: Grid, sizes: dict[int, Shape]) -> list[int]:
    """For each cell. It comes after the earlier cells from which only cuts of this dimension part it."""
    reached: dict[tuple[int, ...], int] = {}
    offsets = []
    for cell in range(len(sizes)):
        rest, line = cell, []
        for cut_dim, parts in reversed(grid):
            rest, index = divmod(rest, parts)
            line += [index] if cut_dim != dim else []
        offsets.append(reached.get(tuple(line), 0))
        reached[tuple(line)] = offsets[-1] + sizes[cell][dim]
    return offsets
