"""Copy this rank's share of the captured state into the staging buffer, or into a slot."""

import ctypes
import logging
import socket
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch

from distckpt.background import Workers
from distckpt.comm import Group
from distckpt.comm.host import host_id
from distckpt.errors import CheckpointError, InterruptedSaveError
from distckpt.save import cuda, memory
from distckpt.save.memory import Buffer, Region
from distckpt.save.plan import Plan, PlannedShard, cut_into_shards
from distckpt.state import internals, tensors
from distckpt.state.capture import CapturedState
from distckpt.state.encode import Leaf
from distckpt.state.tensors import as_integers, memory_at, ranges_of

_SMALL = 64 << 10  # bytes that are quicker to copy than to release the GIL for
_STRIDED_BYTES = 16 << 20  # at once from a tensor that is not contiguous: a device makes a temporary copy of them
Move = tuple[int, int, int, int]  # leaf, first byte in it, bytes, offset in the slab


@dataclass(frozen=True)
class Staged:
    """One shard of one save, between the thread that fills it and the threads that write it."""

    shard: PlannedShard
    file: "Future[memoryview]" = field(default_factory=Future)  # once it is filled
    released: "Future[None]" = field(default_factory=Future)  # once its memory may be used again


@dataclass(frozen=True)
class Destination:
    """Where the shards are staged: for each, its moves and its memory."""

    moves: Sequence[list[Move]]
    regions: Sequence[Region]


def plan_moves(plan: Plan, shards: Iterable[PlannedShard], leaves: Sequence[Leaf]) -> list[list[Move]]:
    index = {leaf.name: (number, leaf.local.itemsize) for number, leaf in enumerate(leaves)}
    return [
        [
            (leaf, start * size, (stop - start) * size, len(shard.header) + offset)
            for tensor, _, start, stop, offset in shard.pieces
            for leaf, size in [index[plan.tensors[tensor].name]]
        ]
        for shard in shards
    ]


@dataclass(frozen=True)
class _MemoryReport:
    host: str
    needed: int  # bytes, beyond those that the rank's buffer has
    available: int


class Stager:
    """Owns the staging buffer and fills it at each save. It belongs to the caller's thread.

    `arrange_if_new` is collective. With `overlap`, one background task finishes the copy, and a hook makes the
    optimizers' next step wait for it.
    """

    def __init__(self, group: Group, overlap: bool, lent: Buffer | None = None) -> None:
        self.buffer = lent or Buffer()
        self._owns_buffer = lent is None
        self._plan: Plan | None = None  # that the buffer is laid out for
        self.shards: list[PlannedShard] = []
        self.bounded = False  # the shards take turns in two slabs
        self._group, self._overlap = group, overlap
        self._moves: list[list[Move]] = []
        self._devices: set[torch.device] = set()  # the GPUs that the last save read
        self._warned = False
        self._copier = Workers("copy")  # kept, since starting a thread waits for it and gives it the GIL
        self._behind: Future[None] | None = None
        self._hooks: dict[int, tuple[object, Any]] = {}

    def arrange_if_new(self, plan: Plan, leaves: Sequence[Leaf]) -> None:
        """Collective. Lay a new plan out in memory: all of it if the host has room, else two small shards at a time."""
        if plan is self._plan:
            return
        self._plan = None
        self.buffer.stop_preparing()
        host, needed = host_id(), max(plan.nbytes - self.buffer.nbytes, 0)
        gathered = self._group.all_gather(
            "staging memory", lambda: [_MemoryReport(host, needed, max(memory.available_memory(), 0))]
        )
        here = {rank: report for rank, report in gathered.by_rank(_MemoryReport).items() if report.host == host}
        needed = sum(report.needed for report in here.values())
        available = min(report.available for report in here.values())
        bound = memory.bounded_shard_bytes(needed, available, len(here))
        if bound and not self._warned and self._group.rank == min(here):
            self._warned = True
            logging.getLogger("distckpt").warning(
                "Staging needs %d MB more on %s, where %d MB are available: saves will stall until most of the "
                "checkpoint is written", needed >> 20, socket.gethostname(), available >> 20,
            )  # fmt: skip
        self._group.run_on_all("allocate staging memory", lambda: self._lay_out(plan, leaves, bound))
        self._plan = plan

    def queued_work(self) -> cuda.QueuedWork:
        """Call it as a save begins. The GPUs are those of the previous save."""
        return cuda.QueuedWork(self._devices)

    def _lay_out(self, plan: Plan, leaves: Sequence[Leaf], bound: int | None) -> None:
        self.shards, self.bounded = cut_into_shards(plan, bound or memory.SHARD_BYTES), bound is not None
        self._moves = plan_moves(plan, self.shards, leaves)
        sizes = [shard.size for shard in self.shards]
        device = next((leaf.local.device for leaf in leaves if leaf.local.is_cuda), None)
        self.buffer.resize([max(sizes[turn::2]) for turn in range(len(sizes[:2]))] if bound else sizes, device)

    def stage(
        self,
        snapshot: CapturedState,
        staged: Sequence[Staged],
        start_writing: Callable[[], object],
        into: Destination | None = None,
    ) -> None:
        """Fill the shards, by default in the buffer. On return nothing that training may do can change them.

        It may empty `snapshot.leaves`. Whatever goes wrong, the writer starts and learns of it, since the other
        ranks' writers count on this one.
        """
        leaves, started = snapshot.leaves, False
        into = into or Destination(self._moves, self.buffer.slabs)
        try:
            self._devices = devices = {leaf.local.device for leaf in leaves if leaf.local.is_cuda}
            if self.bounded:
                started = True
                start_writing()
                self._stream(leaves, staged, cuda.mark(devices))
            elif any(late := self._late(snapshot)):
                # On training's own stream, these need no waiting for: whatever it does next comes after them.
                for moves, region in zip(into.moves, into.regions, strict=True):
                    _copy([move for move in moves if not late[move[0]]], leaves, region)
                self._copy_behind(snapshot, staged, into, late, cuda.mark(devices))
            else:
                with cuda.side_streams(cuda.mark(devices)):
                    for moves, region in zip(into.moves, into.regions, strict=True):
                        _copy(moves, leaves, region)
                self._hand_over(staged, into.regions)
                # Freeing each of `state_dict`'s views releases the GIL, which the writer would then take and keep.
                leaves.clear()
        except BaseException as error:
            _fail(staged, error)
            if not isinstance(error, Exception):
                raise
        finally:
            if not started:
                start_writing()

    def close(self) -> None:
        for _, hook in self._hooks.values():
            hook.remove()
        self._hooks.clear()
        self.wait_for_copy()
        self._copier.close()
        if self._owns_buffer:
            self.buffer.close()

    def _late(self, snapshot: CapturedState) -> list[bool]:
        """For each leaf, whether its copy can wait. A step that is replayed in a CUDA graph would run no hook."""
        groups = (group for optimizer in snapshot.optimizers for group in optimizer.param_groups)
        if not self._overlap or any(group.get("capturable") for group in groups):
            return []
        pairs = zip(snapshot.stepped, snapshot.leaves, strict=True)
        return [stepped and (leaf.local.is_cpu or leaf.local.is_cuda) for stepped, leaf in pairs]

    def _hand_over(self, staged: Iterable[Staged], regions: Iterable[Region]) -> None:
        for each, region in zip(staged, regions, strict=True):
            region.memory[: len(each.shard.header)] = each.shard.header
            each.file.set_result(region.memory[: each.shard.size])

    def _stream(self, leaves: Sequence[Leaf], staged: Sequence[Staged], marks: dict[torch.device, Any]) -> None:
        for number, each in enumerate(staged):
            if number >= 2:
                self._group.channel.detector.result(
                    staged[number - 2].released, "writer", self._group.channel.operation
                )
            with cuda.side_streams(marks):
                _copy(self._moves[number], leaves, slab := self.buffer.slabs[number % 2])
            self._hand_over([each], [slab])

    def _copy_behind(
        self,
        snapshot: CapturedState,
        staged: Sequence[Staged],
        into: Destination,
        late: list[bool],
        marks: dict[torch.device, Any],
    ) -> None:
        """Copy what only an optimizer's step may change while training goes on, and make that step wait."""
        for optimizer in snapshot.optimizers:
            if id(optimizer) not in self._hooks:
                hook = optimizer.register_step_pre_hook(torch.compiler.disable(self.wait_for_copy))
                self._hooks[id(optimizer)] = optimizer, hook
        leaves = snapshot.leaves
        watched = [
            *(leaf.local for leaf, behind in zip(leaves, late, strict=True) if behind),
            *snapshot.watched,
        ]
        versions = list(map(internals.version_of, watched))

        def copy() -> None:
            try:
                held: list[torch.Tensor] = []
                with cuda.side_streams(marks):
                    for moves, region in zip(into.moves, into.regions, strict=True):
                        _copy([move for move in moves if late[move[0]]], leaves, region, held)
                for tensor, version in zip(watched, versions, strict=True):
                    if internals.version_of(tensor) != version:
                        name = next((leaf.name for leaf in leaves if leaf.local is tensor), "a sharded parameter")
                        raise CheckpointError(
                            f"overlap=True, but {name} changed outside optimizer.step() while it was being copied"
                        )
                self._hand_over(staged, into.regions)
            except Exception as error:
                _fail(staged, error)

        self._behind = self._copier.submit(copy)

    def wait_for_copy(self, *_: object) -> None:
        if self._behind:
            self._behind.result()
            self._behind = None


def _fail(staged: Iterable[Staged], error: BaseException) -> None:
    for each in staged:
        if not each.file.done():
            each.file.set_exception(
                error if isinstance(error, Exception) else InterruptedSaveError("the copy was interrupted")
            )


def _copy(
    moves: Iterable[Move], leaves: Sequence[Leaf], region: Region, held: list[torch.Tensor] | None = None
) -> None:
    """`held` keeps what is read alive beside training, which may assign to `.data`, as offloading does."""
    buffer = region.memory
    for leaf, start, nbytes, offset in moves:
        tensor = leaves[leaf].local
        if held is not None and (nbytes >= _SMALL or tensor.is_cuda):
            held.append(tensor := tensor.detach())
        if not tensors.is_host_memory(tensor):
            _copy_with_torch(tensor, start, buffer[offset : offset + nbytes])
        elif not (address := tensor.data_ptr()) or start + nbytes > tensor.nbytes:
            raise CheckpointError(f"the memory of {leaves[leaf].name} was freed, or shrank, before it was copied")
        elif nbytes < _SMALL:
            buffer[offset : offset + nbytes] = memory_at(address + start, nbytes)
        else:
            ctypes.memmove(region.address + offset, address + start, nbytes)


def _copy_with_torch(tensor: torch.Tensor, start: int, target: memoryview) -> None:
    source = as_integers(tensor)
    destination = torch.frombuffer(target, dtype=source.dtype)
    first, used, count = start // source.itemsize, 0, len(destination)
    at_once = count if source.is_contiguous() else _STRIDED_BYTES // source.itemsize
    for begin in range(first, first + count, at_once):
        for part in ranges_of(source, begin, min(begin + at_once, first + count)):
            destination[used : (used := used + part.numel())].view(part.shape).copy_(part, non_blocking=part.is_cuda)
