"""Whether boxes make up a tensor, each element once."""

from collections.abc import Sequence
from typing import NamedTuple

from distckpt.format.geometry import Box, Shape


class Flaw(NamedTuple):
    """An element that is in no box, or in several. For a box that lies outside the tensor, that box and its corner."""

    element: Shape
    boxes: list[int]  # by index


def find_flaw(shape: Shape, boxes: Sequence[Box]) -> Flaw | None:
    """The first in row-major order. None of the boxes is empty."""
    for index, box in enumerate(boxes):
        if not box.lies_in(shape):
            return Flaw(box.offsets, [index])
    return _sweep(shape, boxes, list(range(len(boxes))), ()) if all(shape) else None


def _sweep(shape: Shape, boxes: Sequence[Box], among: list[int], corner: Shape) -> Flaw | None:
    """`among` are the boxes that hold `corner` in its dimensions. Along the next one, look wherever that changes."""
    dim = len(corner)
    if dim == len(shape):
        return None if len(among) == 1 else Flaw(corner, among)
    edges: dict[int, list[int]] = {0: []}
    for index in among:
        offsets, sizes = boxes[index]
        edges.setdefault(offsets[dim], []).append(index)
        edges.setdefault(offsets[dim] + sizes[dim], []).append(index)
    active: set[int] = set()
    for at, toggled in sorted(edges.items()):
        active.symmetric_difference_update(toggled)
        if at < shape[dim] and (flaw := _sweep(shape, boxes, sorted(active), (*corner, at))):
            return flaw
    return None
