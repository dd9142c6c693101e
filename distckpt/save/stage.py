"""Copy this rank's share of the captured state into the staging buffer, or into a slot."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import compress

import torch

from distckpt.background import Workers
from distckpt.comm import Group
from distckpt.errors import CheckpointError, InterruptedSaveError
from distckpt.save import cuda, memory
from distckpt.save.copies import Destination, ShardCopy, plan_moves
from distckpt.save.hosts import find_shortages
from distckpt.save.memory import Buffer, Region
from distckpt.save.overlap import StepHooks
from distckpt.save.plan import Plan, PlannedShard, cut_into_shards
from distckpt.state.capture import CapturedState
from distckpt.tensors import internals
from distckpt.values.encode import Leaf


@dataclass(frozen=True)
class Staged:
    """One shard of one save, between the thread that fills it and the threads that write it."""

    shard: PlannedShard
    file: "Future[memoryview]" = field(default_factory=Future)  # once it is filled
    released: "Future[None]" = field(default_factory=Future)  # once its memory may be used again


class Stager:
    """Owns the staging buffer and fills it at each save. It belongs to the caller's thread.

    `arrange_if_new` is collective. With `overlap`, one background task finishes the copy, and a hook makes the
    optimizers' next step wait for it.
    """

    def __init__(self, group: Group, state: Mapping[str, object], overlap: bool, lent: Buffer | None = None) -> None:
        self.buffer = lent or Buffer()
        self._owns_buffer = lent is None
        self._plan: Plan | None = None  # that the buffer is laid out for
        self.shards: list[PlannedShard] = []
        self.bounded = False  # the shards take turns in two slabs
        self.on_wait: Callable[[float], None] | None = None  # told how long a step has waited for what was staged last
        self._group = group
        self._in_buffer = Destination([], [])
        self._devices: set[torch.device] = set()  # the GPUs that the last save read
        self._warned = False
        self._copier = Workers("copy")  # kept, since starting a thread waits for it and gives it the GIL
        self._hooks = StepHooks(state, self._before_step) if overlap else None

    def arrange_if_new(self, plan: Plan, leaves: Sequence[Leaf]) -> None:
        """Collective. Lay a new plan out in memory: all of it if the host has room, else two small shards at a time."""
        if plan is self._plan:
            return
        self._plan = None
        self.buffer.stop_preparing()
        shortages = find_shortages(self._group, max(plan.nbytes - self.buffer.nbytes, 0))
        here = next((each for each in shortages if self._group.rank in each.ranks), None)
        bound = memory.bounded_shard_bytes(here.available, len(here.ranks)) if here else None
        if here and not self._warned and self._group.rank == here.ranks[0]:
            self._warned = True
            logging.getLogger("distckpt").warning(
                "Staging needs %s: saves will stall until most of the checkpoint is written", here
            )
        self._group.run_on_all("allocate staging memory", lambda: self._lay_out(plan, leaves, bound))
        self._plan = plan

    def queued_work(self) -> cuda.QueuedWork:
        """Call it as a save begins. The GPUs are those of the previous save."""
        return cuda.QueuedWork(self._devices)

    @contextmanager
    def counted_wait(self) -> Iterator[None]:
        """Around a wait inside an optimizer's step. It costs only the time for which the GPUs have nothing to run."""
        began, queued = time.perf_counter(), cuda.QueuedWork(() if cuda.is_capturing() else self._devices)
        yield
        if self.on_wait and not queued.is_running:
            self.on_wait(max(0.0, time.perf_counter() - began - queued.seconds()))

    def _lay_out(self, plan: Plan, leaves: Sequence[Leaf], bound: int | None) -> None:
        self.shards, self.bounded = cut_into_shards(plan, bound or memory.SHARD_BYTES), bound is not None
        sizes = [shard.size for shard in self.shards]
        device = next((leaf.local.device for leaf in leaves if leaf.local.is_cuda), None)
        self.buffer.resize([max(sizes[turn::2]) for turn in range(len(sizes[:2]))] if bound else sizes, device)
        slabs = [self.buffer.slabs[number % 2 if bound else number] for number in range(len(sizes))]
        self._in_buffer = Destination(plan_moves(plan, self.shards, leaves), slabs)

    def stage(
        self,
        captured: CapturedState,
        staged: Sequence[Staged],
        start_writing: Callable[[], object],
        into: Destination | None = None,
    ) -> None:
        """Fill the shards, by default in the buffer. On return nothing that training may do can change them.

        It may empty `captured.leaves`. Whatever goes wrong, the last shard fails, and the writer starts and learns of
        it, since the other ranks' writers count on this one.
        """
        leaves, started = captured.leaves, False
        into = into or self._in_buffer
        try:
            self._devices = devices = {leaf.local.device for leaf in leaves if leaf.local.is_cuda}
            late = [] if self.bounded else self._late(captured)
            at_once, behind = into.copies(late)
            if self.bounded:
                started = True
                start_writing()
                self._stream(leaves, staged, at_once, cuda.mark(devices))
            elif any(late):
                # On training's own stream, these need no waiting for: whatever it does next comes after them.
                for copy in at_once:
                    copy.run(leaves)
                shards = list(zip(behind, staged, into.regions, strict=True))
                self._copier.submit(partial(_copy_behind, _Promise(captured, late), shards, cuda.mark(devices)))
            else:
                with cuda.side_streams(cuda.mark(devices)):
                    for copy in at_once:
                        copy.run(leaves)
                for each, region in zip(staged, into.regions, strict=True):
                    _hand_over(each, region)
                # Freeing each of `state_dict`'s views releases the GIL, which the writer would then take and keep.
                leaves.clear()
        except BaseException as error:
            _fail(staged, error)
            if not isinstance(error, Exception):
                raise
        finally:
            if not started:
                start_writing()

    def wait_for_copy(self) -> None:
        self._copier.last.result()

    def close(self) -> None:
        if self._hooks:
            self._hooks.close()
        self.wait_for_copy()
        self._copier.close()
        self._in_buffer, self.on_wait = Destination([], []), None
        if self._owns_buffer:
            self.buffer.close()

    def _late(self, captured: CapturedState) -> list[bool]:
        """For each leaf, whether its copy can wait: only an optimizer's step may change it, and that will wait."""
        if not self._hooks or not self._hooks.guard(captured.optimizers):
            return []
        pairs = zip(captured.stepped, captured.leaves, strict=True)
        return [stepped and (leaf.local.is_cuda or leaf.local.is_cpu) for stepped, leaf in pairs]

    def _before_step(self) -> None:
        if not self._copier.last.done():
            with self.counted_wait():
                self.wait_for_copy()

    def _stream(
        self, leaves: Sequence[Leaf], staged: Sequence[Staged], copies: Sequence[ShardCopy], marks: cuda.Marks
    ) -> None:
        for number, (each, copy) in enumerate(zip(staged, copies, strict=True)):
            if number >= 2:
                self._group.channel.detector.result(
                    staged[number - 2].released, "writer", self._group.channel.operation
                )
            with cuda.side_streams(marks):
                copy.run(leaves)
            _hand_over(each, self._in_buffer.regions[number])


class _Promise:
    """The user's, with `overlap`: that the late leaves stay as they are now until the next step."""

    def __init__(self, captured: CapturedState, late: list[bool]) -> None:
        self.leaves = captured.leaves
        self._watched = [*(leaf.local for leaf in compress(self.leaves, late)), *captured.watched]
        self._versions = internals.versions_of(self._watched)

    def broken(self) -> CheckpointError | None:
        for tensor, then, now in zip(self._watched, self._versions, internals.versions_of(self._watched), strict=True):
            if now != then:
                name = next((leaf.name for leaf in self.leaves if leaf.local is tensor), "a sharded parameter")
                return CheckpointError(
                    f"overlap=True, but {name} changed outside optimizer.step() while it was being copied"
                )
        return None


def _copy_behind(promise: _Promise, shards: Sequence[tuple[ShardCopy, Staged, Region]], marks: cuda.Marks) -> None:
    """On the copy thread. Each shard is handed over as it arrives, while the GPUs copy the next."""
    held: list[torch.Tensor] = []
    try:
        with cuda.side_streams(marks):
            arriving: tuple[cuda.Marks, Staged, Region] | None = None
            for copy, each, region in shards:
                copy.run(promise.leaves, held)
                previous, arriving = arriving, (cuda.mark(marks), each, region)
                if previous:
                    cuda.wait_for(previous[0])
                    _hand_over(*previous[1:])
        if error := promise.broken():
            raise error
        if arriving:
            _hand_over(*arriving[1:])
    except Exception as error:
        _fail((each for _, each, _ in shards), promise.broken() or error)


def _hand_over(staged: Staged, region: Region) -> None:
    region.memory[: len(staged.shard.header)] = staged.shard.header
    staged.file.set_result(region.memory[: staged.shard.size])


def _fail(staged: Iterable[Staged], error: BaseException) -> None:
    for each in staged:
        if not each.file.done():
            each.file.set_exception(
                error if isinstance(error, Exception) else InterruptedSaveError("the copy was interrupted")
            )
