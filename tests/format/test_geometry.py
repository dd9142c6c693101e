"""Boxes and cells, against torch's own slicing and chunking."""

import itertools

import pytest
import torch

from distckpt.format.geometry import Box, boxes_of_range, cell_box, cell_count, cells_touching

SHAPE = (5, 3, 4)
WHOLE = torch.arange(60).reshape(SHAPE)
GRIDS = [(), ((0, 2),), ((0, 4),), ((1, 7),), ((0, 2), (2, 3)), ((0, 2), (0, 2)), ((2, 3), (1, 2), (2, 2))]
BOXES = [Box.whole(SHAPE), Box((1, 1, 1), (3, 1, 2)), Box((4, 2, 3), (1, 1, 1)), Box((2, 0, 0), (0, 3, 4))]


def elements(box):
    return WHOLE[box.slices()].flatten().tolist()


def chunked(tensor, grid):
    if not grid:
        return [tensor.flatten().tolist()]
    (dim, parts), *rest = grid
    pieces = [*tensor.chunk(parts, dim), *[tensor.narrow(dim, 0, 0)] * parts][:parts]
    return [cell for piece in pieces for cell in chunked(piece, rest)]


@pytest.mark.parametrize("grid", GRIDS)
def test_cells_are_what_chunk_gives(grid):
    assert [elements(cell_box(SHAPE, grid, cell)) for cell in range(cell_count(grid))] == chunked(WHOLE, grid)


def test_exactly_the_cells_that_overlap_are_touched():
    for grid, box in itertools.product(GRIDS, BOXES):
        expected = [(n, cell) for n, cell in enumerate(chunked(WHOLE, grid)) if set(cell) & set(elements(box))]
        assert [(number, elements(cell)) for number, cell in cells_touching(SHAPE, grid, box)] == expected


def test_overlaps_and_spans():
    for first, second in itertools.product(BOXES, BOXES):
        common, overlap = sorted(set(elements(first)) & set(elements(second))), first.overlap(second)
        assert (elements(overlap) if overlap else None) == (common or None)
        assert not overlap or overlap.span(SHAPE) == (common[0], common[-1] + 1)


def test_a_range_is_a_few_boxes_in_order():
    for start, stop in itertools.combinations(range(61), 2):
        boxes = list(boxes_of_range(SHAPE, start, stop))
        assert [element for box in boxes for element in elements(box)] == list(range(start, stop))
        assert len(boxes) <= 2 * len(SHAPE)
    assert list(boxes_of_range((), 0, 1)) == [Box((), ())]
