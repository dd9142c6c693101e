"""Copy tensors into the memory of one shard: by address from the host, and in batches from a device."""

import ctypes
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from distckpt.errors import CheckpointError
from distckpt.format.manifest import Segment
from distckpt.save import cuda
from distckpt.save.memory import Region
from distckpt.save.plan import Plan, PlannedShard
from distckpt.tensors import sharding
from distckpt.tensors.sharding import as_integers, memory_at, ranges_of
from distckpt.values.encode import Leaf

BATCH_BYTES = 32 << 20  # divides `cuda.LOCK_BYTES`, since CUDA refuses a copy that spans two locked parts
_SMALL = 64 << 10  # bytes that are quicker to copy than to release the GIL for
_STRIDED_BYTES = 16 << 20  # at once from a tensor that is not contiguous: a device makes a temporary copy of them
_SAMPLE_BYTES = 64
_UNWRITTEN = b"\xa5"  # fills a sample beforehand, so that a lost copy shows even if the tensor holds zeros


class Move(NamedTuple):
    leaf: int
    start: int  # the first byte in the leaf
    nbytes: int
    offset: int  # in the shard's memory


def plan_moves(plan: Plan, shards: Iterable[PlannedShard], leaves: Sequence[Leaf]) -> list[list[Move]]:
    """`plan` is this rank's. The shards may be those of another rank, of whose values this one has replicas."""
    by_name: dict[str, list[int]] = {}
    for number, leaf in enumerate(leaves):
        by_name.setdefault(leaf.name, []).append(number)

    def move(segment: Segment, header_size: int) -> Move:
        piece, first = plan.origin_of(segment)
        leaf = by_name[plan.tensors[segment.tensor].name][piece]
        size = leaves[leaf].local.itemsize
        return Move(leaf, first * size, (segment.stop - segment.start) * size, header_size + segment.offset)

    return [[move(segment, len(shard.header)) for segment in shard.segments] for shard in shards]


@dataclass
class _CopyBatch:
    """The moves from GPUs into one stretch of `BATCH_BYTES`."""

    moves: list[Move] = field(default_factory=list)
    whole: list[int] = field(default_factory=list)  # the leaves that are contiguous, and are moved at once
    targets: list[torch.Tensor] = field(default_factory=list)  # for each of those, a view of its place in the shard
    rest: list[Move] = field(default_factory=list)


class ShardCopy:
    """Some moves into one region, which each save makes again. It keeps no live tensor. For one thread at a time.

    The first time, it compares a sample of what came from a GPU with a plain read. So make a new one whenever the
    region's memory has been page-locked anew.
    """

    def __init__(self, moves: Sequence[Move], region: Region) -> None:
        self._moves = moves
        self._region = region
        self._leaves = [move.leaf for move in moves]
        self._kinds: list[bool | None] | None = None  # for each leaf: None off the GPUs, else whether it is contiguous
        self._off_gpu: list[Move] = []
        self._batches: list[_CopyBatch] = []
        self._unchecked: list[Move] = []

    def run(self, leaves: Sequence[Leaf], held: list[torch.Tensor] | None = None) -> None:
        """Copies from a GPU may only have been queued on return.

        `held` is given beside training. It keeps what is read alive, since offloading may assign to `.data`.
        """
        tensors = {number: leaves[number].local for number in self._leaves}
        if held is not None:
            tensors |= {number: each.detach() for number, each in tensors.items() if _is_read_without_gil(each)}
            held += tensors.values()
        for number, tensor in () if all(map(torch.Tensor.data_ptr, tensors.values())) else tensors.items():
            if not tensor.data_ptr() and (tensor.is_cpu or tensor.is_cuda):
                raise _freed(leaves[number])
        kinds = [tensor.is_contiguous() if tensor.is_cuda else None for tensor in tensors.values()]
        if kinds != self._kinds:
            self._arrange(tensors)
            self._kinds = kinds

        memory = self._region.memory
        for _, _, nbytes, offset in self._unchecked:
            memory[offset : offset + nbytes] = _UNWRITTEN * nbytes
        for batch in self._batches:
            self._queue(batch, tensors)
            if held is not None:
                cuda.let_others_copy(tensors[batch.moves[0].leaf].device)
        for leaf, start, nbytes, offset in self._off_gpu:
            tensor = tensors[leaf]
            if not sharding.is_host_memory(tensor):
                _copy_with_torch(tensor, start, memory[offset : offset + nbytes])
            elif start + nbytes > tensor.nbytes:
                raise _freed(leaves[leaf])
            elif nbytes < _SMALL:
                memory[offset : offset + nbytes] = memory_at(tensor.data_ptr() + start, nbytes)
            else:
                ctypes.memmove(self._region.address + offset, tensor.data_ptr() + start, nbytes)
        for leaf, start, nbytes, offset in self._unchecked:
            if _read(tensors[leaf], start, nbytes) != memory[offset : offset + nbytes]:
                raise CheckpointError(
                    f"the copy of {leaves[leaf].name} to host memory differs from a plain read of "
                    f"{tensors[leaf].device}, so it is not saved: run `distckpt check` on this node"
                )
        self._unchecked = []

    def _arrange(self, tensors: dict[int, torch.Tensor]) -> None:
        batches: dict[int, _CopyBatch] = {}
        self._off_gpu = [move for move in self._moves if not tensors[move.leaf].is_cuda]
        for move in self._moves:
            tensor = tensors[move.leaf]
            for stretch, part in _cut(move, self._region.offset) if tensor.is_cuda else ():
                batch = batches.get(stretch) or batches.setdefault(stretch, _CopyBatch())
                batch.moves.append(part)
                if part.nbytes == tensor.nbytes and tensor.is_contiguous():
                    batch.whole.append(part.leaf)
                    batch.targets.append(_view_like(tensor, self._memory_of(part)))
                else:
                    batch.rest.append(part)
        self._batches = list(batches.values())
        ends = {batch.moves[end] for batch in self._batches for end in (0, -1)}
        self._unchecked = [move._replace(nbytes=min(move.nbytes, _SAMPLE_BYTES)) for move in sorted(ends)]

    def _queue(self, batch: _CopyBatch, tensors: dict[int, torch.Tensor]) -> None:
        if batch.whole:
            cuda.copy_all(batch.targets, list(map(tensors.__getitem__, batch.whole)))
        for move in batch.rest:
            _copy_with_torch(tensors[move.leaf], move.start, self._memory_of(move))

    def _memory_of(self, move: Move) -> memoryview:
        return self._region.memory[move.offset : move.offset + move.nbytes]


class Destination:
    """Where the shards are staged: for each, its moves and its memory. It is kept for as long as both stay."""

    def __init__(self, moves: Sequence[list[Move]], regions: Sequence[Region]) -> None:
        self.regions = regions
        self._moves = moves
        self._late: list[bool] | None = None
        self._copies: tuple[list[ShardCopy], list[ShardCopy]] = [], []

    def copies(self, late: list[bool]) -> tuple[list[ShardCopy], list[ShardCopy]]:
        """For each shard, the copy to make at once and the one that can wait. `late` is by leaf, or empty for none."""
        if late != self._late:
            waiting = {leaf for leaf, can_wait in enumerate(late) if can_wait}
            shards = list(zip(self._moves, self.regions, strict=True))
            self._copies = (
                [ShardCopy([move for move in moves if move.leaf not in waiting], region) for moves, region in shards],
                [ShardCopy([move for move in moves if move.leaf in waiting], region) for moves, region in shards],
            )
            self._late = late
        return self._copies


def _is_read_without_gil(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda or tensor.nbytes >= _SMALL


def _freed(leaf: Leaf) -> CheckpointError:
    return CheckpointError(f"the memory of {leaf.name} was freed, or shrank, before it was copied")


def _cut(move: Move, region_offset: int) -> Iterator[tuple[int, Move]]:
    """At each multiple of `BATCH_BYTES` in the region's mapping. Each part comes with the number of its stretch."""
    done = 0
    while done < move.nbytes:
        stretch, inside = divmod(region_offset + move.offset + done, BATCH_BYTES)
        nbytes = min(move.nbytes - done, BATCH_BYTES - inside)
        yield stretch, Move(move.leaf, move.start + done, nbytes, move.offset + done)
        done += nbytes


def _view_like(tensor: torch.Tensor, memory: memoryview) -> torch.Tensor:
    with torch.inference_mode(False):  # or no later save could write to it outside that mode
        return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)


def _copy_with_torch(tensor: torch.Tensor, start: int, target: memoryview) -> None:
    source = as_integers(tensor)
    destination = torch.frombuffer(target, dtype=source.dtype)
    first, used, count = start // source.itemsize, 0, len(destination)
    at_once = count if source.is_contiguous() else _STRIDED_BYTES // source.itemsize
    for begin in range(first, first + count, at_once):
        for part in ranges_of(source, begin, min(begin + at_once, first + count)):
            destination[used : (used := used + part.numel())].view(part.shape).copy_(part, non_blocking=part.is_cuda)


def _read(tensor: torch.Tensor, start: int, nbytes: int) -> bytes:
    """By a blocking copy into ordinary memory, which also waits for all that the stream has queued."""
    parts = ranges_of(as_integers(tensor), start // tensor.itemsize, (start + nbytes) // tensor.itemsize)
    return b"".join(part.cpu().numpy().tobytes() for part in parts)
