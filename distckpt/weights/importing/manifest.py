"""A manifest for tensors that lie in someone else's file, so that the binder can choose where they are to go."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from distckpt.format.geometry import Box
from distckpt.format.manifest import Commit, Layout, Manifest, TensorRecord
from distckpt.format.nodes import Node
from distckpt.state.targets import Targets
from distckpt.tensors.conversion import check_range
from distckpt.tensors.lazy import LazyTensor
from distckpt.tensors.sharding import DTYPE_NAMES


class PendingRead(NamedTuple):
    """A part of a lazy tensor, and the memory that it is to fill."""

    name: str
    tensor: LazyTensor
    box: Box
    target: torch.Tensor


def run_reads(reads: Iterable[PendingRead]) -> None:
    """One at a time, so that they need the memory of the largest tensor at most."""
    for name, tensor, box, target in reads:
        if tensor.dtype == target.dtype or not target.numel():
            tensor.read_part(box, target)
            continue
        tensor.read_part(box, values := torch.empty(box.sizes, dtype=tensor.dtype, device="cpu"))
        check_range(values, target.detach(), name)
        target.detach().copy_(values)


@dataclass(frozen=True)
class FileManifest(Manifest):
    """Describes a file as one rank's save of whole tensors, of which every rank here has a copy. It has no shards."""

    contents: Mapping[str, LazyTensor] = field(default_factory=dict)

    @staticmethod
    def of(trees: dict[str, Node], tensors: Mapping[str, LazyTensor], step: int, world: int) -> "FileManifest":
        commit = Commit(
            id="",
            run="",
            parent=None,
            sequence=0,
            abandoned=(),
            step=step,
            created=0,
            world_size=1,
            nbytes=0,
            shard_count=0,
            metrics={},
            pinned=False,
            ranked_by=None,
            restarts=0,
            trained_seconds=0,
        )
        layout = Layout(grid=(), versions=(tuple(range(world)),))
        records = tuple(TensorRecord(name, DTYPE_NAMES[each.dtype], each.shape, 0) for name, each in tensors.items())
        return FileManifest(commit, trees, (), {}, (layout,), records, (), contents=tensors)

    def reads(self, targets: Targets) -> list[PendingRead]:
        names = (self.tensors[target.record].name for target in targets.all)
        return [
            PendingRead(name, self.contents[name], target.box, target.local)
            for name, target in zip(names, targets.all, strict=True)
        ]

    def held_together(self, name: str, other: str) -> bool:
        """DCP and `clone()` store tied tensors apart, so only other values show that two were not tied."""
        if other not in self.contents:
            return False
        first, second = (self.contents[each].read() for each in (name, other))
        return first.dtype != second.dtype or not torch.equal(_bytes_of(first), _bytes_of(second))


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)
