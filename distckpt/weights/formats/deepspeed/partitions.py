"""Whole tensors out of DeepSpeed's flat buffers, of which each rank's file has a partition."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch

from distckpt.format.geometry import Box
from distckpt.tensors.lazy import LazyTensor
from distckpt.weights.formats import limits

Shapes = Mapping[str, Sequence[int]]  # of the parameters in one flat buffer, in its order


class _PartitionRange(NamedTuple):
    """Consecutive elements of a partition."""

    partition: LazyTensor
    start: int
    length: int


class JoinedTensor(LazyTensor):
    """In row-major order, its elements are those of some ranges, end to end. Any beyond that are padding.

    The ranges are listed only for a read, since ZeRO-3 has one for each parameter and rank.
    """

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, ranges: Callable[[], Iterable[_PartitionRange]]
    ) -> None:
        self.shape, self.dtype, self._ranges = tuple(shape), dtype, ranges

    def read(self) -> torch.Tensor:
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self._read_range(0, whole.view(-1))
        return whole

    def read_part(self, box: Box, target: torch.Tensor) -> None:
        if not target.numel():
            return
        target = target.detach()
        start, stop = box.span(self.shape)
        if stop - start == target.numel() and type(target) is torch.Tensor and target.is_contiguous():
            self._read_range(start, target.view(-1))
            return
        self._read_range(start, span := torch.empty(stop - start, dtype=self.dtype, device="cpu"))
        strides = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        target.copy_(span.as_strided(box.sizes, strides))

    def _read_range(self, start: int, target: torch.Tensor) -> None:
        position = 0
        for partition, offset, length in self._ranges():
            first, stop = max(start, position), min(start + len(target), position + length)
            if first < stop:
                box = Box((offset + first - position,), (stop - first,))
                partition.read_part(box, target[first - start : stop - start])
            position += length


def cut_as_one(
    partitions: Sequence[LazyTensor], shapes: Shapes, gaps: Sequence[int] | None = None
) -> dict[str, LazyTensor]:
    """Up to ZeRO-2, the parameters lie end to end, and the buffer is cut. `gaps` is the padding after each."""
    tensors: dict[str, LazyTensor] = {}
    offset = 0
    for (name, shape), gap in zip(shapes.items(), gaps or [0] * len(shapes), strict=True):
        limits.check_shape([*shape, gap])
        tensors[name] = JoinedTensor(shape, partitions[0].dtype, partial(_from_offset, partitions, offset))
        offset += math.prod(shape) + gap
    # The buffer is padded so that each partition has an even length.
    if not 0 <= (found := sum(map(_length, partitions))) - offset < 2 * len(partitions):
        raise ValueError(f"its parameters have {offset:,} elements, and the partitions that hold them {found:,}")
    return tensors


def cut_one_by_one(partitions: Sequence[LazyTensor], shapes: Shapes) -> dict[str, LazyTensor]:
    """Under ZeRO-3, each parameter is cut into equal parts, and a partition has one rank's parts end to end."""
    tensors: dict[str, LazyTensor] = {}
    offset = 0
    for name, shape in shapes.items():
        limits.check_shape(shape)
        length = -(-math.prod(shape) // len(partitions))
        tensors[name] = JoinedTensor(shape, partitions[0].dtype, partial(_from_each, partitions, offset, length))
        offset += length
    if others := set(map(_length, partitions)) - {offset}:
        raise ValueError(f"each rank should have {offset:,} elements of a buffer, and one has {min(others):,}")
    return tensors


def view_at(flat: LazyTensor, offset: int, shape: Sequence[int]) -> LazyTensor:
    return JoinedTensor(shape, flat.dtype, partial(_from_offset, [flat], offset))


def _length(partition: LazyTensor) -> int:
    (length,) = partition.shape
    return length


def _from_offset(partitions: Sequence[LazyTensor], offset: int) -> Iterator[_PartitionRange]:
    for partition in partitions:
        if offset < _length(partition):
            yield _PartitionRange(partition, offset, _length(partition) - offset)
        offset = max(0, offset - _length(partition))


def _from_each(partitions: Sequence[LazyTensor], offset: int, length: int) -> Iterator[_PartitionRange]:
    return (_PartitionRange(partition, offset, length) for partition in partitions)
