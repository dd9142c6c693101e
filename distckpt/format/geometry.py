"""Boxes inside tensors: how a grid cuts a tensor into cells, and where a run of elements lies."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import NamedTuple

Shape = tuple[int, ...]
# Each (dimension, parts) cuts what the one before left, as `torch.chunk` does: the last parts may be short or empty.
# Cells are numbered with the first cut as the most significant digit. The empty grid has one cell, the whole tensor.
Grid = tuple[tuple[int, int], ...]


class Range(NamedTuple):
    """Consecutive elements of a tensor, in row-major order."""

    start: int
    stop: int


class Box(NamedTuple):
    offsets: Shape
    sizes: Shape

    @staticmethod
    def whole(shape: Shape) -> "Box":
        return Box((0,) * len(shape), shape)

    def along(self, dim: int, offset: int, size: int) -> "Box":
        offsets, sizes = self
        return Box((*offsets[:dim], offset, *offsets[dim + 1 :]), (*sizes[:dim], size, *sizes[dim + 1 :]))

    def overlap(self, other: "Box") -> "Box | None":
        starts = tuple(map(max, self.offsets, other.offsets))
        sizes = tuple(min(a + m, b + n) - at for a, m, b, n, at in zip(*self, *other, starts, strict=True))
        return Box(starts, sizes) if all(size > 0 for size in sizes) else None

    def seen_from(self, origin: Shape) -> "Box":
        return Box(tuple(a - b for a, b in zip(self.offsets, origin, strict=True)), self.sizes)

    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(offset, offset + size) for offset, size in zip(*self, strict=True))

    def span(self, shape: Shape) -> tuple[int, int]:
        """The shortest range of row-major positions in `shape` that holds this box, which is not empty."""
        first = last = 0
        for offset, size, extent in zip(*self, shape, strict=True):
            first, last = first * extent + offset, last * extent + offset + size - 1
        return first, last + 1

    def lies_in(self, shape: Shape) -> bool:
        if not len(self.offsets) == len(self.sizes) == len(shape):
            return False
        return all(0 <= offset <= offset + size <= extent for offset, size, extent in zip(*self, shape, strict=True))

    def simplest_in(self, shape: Shape) -> "Region":
        """A range, if that has the same elements."""
        start, stop = self.span(shape) if all(self.sizes) else (0, 0)
        return Range(start, stop) if stop - start == prod(self.sizes) else self


Region = Range | Box


@dataclass(frozen=True)
class Boxes:
    """Takes the place of a grid where none gives the cells."""

    boxes: tuple[Box, ...]


@dataclass(frozen=True)
class FlatGrid:
    """Cuts the flattened tensor as `torch.chunk` does. Its cells are boxes of that, with one dimension."""

    flat: int  # parts


AnyGrid = Grid | Boxes | FlatGrid


def cell_count(grid: AnyGrid) -> int:
    if isinstance(grid, FlatGrid):
        return grid.flat
    return len(grid.boxes) if isinstance(grid, Boxes) else prod(parts for _, parts in grid)


def _part(box: Box, dim: int, parts: int, index: int) -> Box:
    size = box.sizes[dim]
    chunk = -(-size // parts)
    start = min(index * chunk, size)
    return box.along(dim, box.offsets[dim] + start, min(chunk, size - start))


def cell_box(shape: Shape, grid: AnyGrid, cell: int) -> Box:
    if isinstance(grid, FlatGrid):
        return _cell_of_grid((prod(shape),), ((0, grid.flat),), cell)
    return grid.boxes[cell] if isinstance(grid, Boxes) else _cell_of_grid(shape, grid, cell)


@lru_cache(maxsize=4096)
def _cell_of_grid(shape: Shape, grid: Grid, cell: int) -> Box:
    box, below = Box.whole(shape), cell_count(grid)
    for dim, parts in grid:
        below //= parts
        box = _part(box, dim, parts, cell // below % parts)
    return box


def cells_touching(shape: Shape, grid: Grid | Boxes, wanted: Box) -> list[tuple[int, Box]]:
    """The cells that hold any of `wanted`. Those of a grid are found without visiting the others."""
    if isinstance(grid, Boxes):
        return [(cell, box) for cell, box in enumerate(grid.boxes) if box.overlap(wanted)]
    cells = [(0, Box.whole(shape))] if all(wanted.sizes) else []
    for dim, parts in grid:
        finer = []
        for cell, box in cells:
            chunk = -(-box.sizes[dim] // parts)
            start = max(wanted.offsets[dim] - box.offsets[dim], 0)
            stop = min(wanted.offsets[dim] + wanted.sizes[dim] - box.offsets[dim], box.sizes[dim])
            finer += [(cell * parts + i, _part(box, dim, parts, i)) for i in range(start // chunk, -(-stop // chunk))]
        cells = finer
    return cells


def boxes_of_range(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The row-major positions from `start` to `stop`, in order, as at most two boxes per dimension."""
    while start < stop:
        if not shape:
            yield Box((), ())
            return
        dim, stride = 0, prod(shape[1:])
        while start % stride or stride > stop - start:
            dim += 1
            stride //= shape[dim]
        offsets = tuple(start // prod(shape[d + 1 :]) % shape[d] for d in range(len(shape)))
        count = min(shape[dim] - offsets[dim], (stop - start) // stride)
        yield Box(offsets, (*(1,) * dim, count, *shape[dim + 1 :]))
        start += count * stride
