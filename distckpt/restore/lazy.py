"""Read one of our checkpoints with no state to bind it to: as plain values, or with tensors that are read later."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from math import prod
from typing import Any

import torch

from distckpt.errors import CheckpointNotFoundError, CorruptCheckpointError, StateMismatchError
from distckpt.format.geometry import Box
from distckpt.format.manifest import ITEM_SIZES, TensorRecord
from distckpt.format.nodes import Node, tensor_name, tensor_names_in
from distckpt.restore.fill import fill
from distckpt.restore.read import Shards
from distckpt.restore.trees import own_rank, trees_for
from distckpt.run.stored import StoredCheckpoint
from distckpt.state.ranks.own_values import tensors_of_single_ranks
from distckpt.state.targets import Targets
from distckpt.tensors.lazy import LazyTensor
from distckpt.tensors.sharding import DTYPES
from distckpt.values.decode import decode, tensors_that_cannot_wait
from distckpt.values.subclass_nodes import SavedSubclass


class SavedTensor(LazyTensor):
    """A tensor of a checkpoint. Unless the ranks have prefetched it together, `read` goes to the files alone."""

    def __init__(self, node: Node, record: TensorRecord, alone: Callable[[], "LazyReader"]) -> None:
        self.shape, self.dtype = record.shape, DTYPES[record.dtype]
        self.node = node
        self.value: torch.Tensor | None = None  # once it has been prefetched
        self._alone = alone

    def read(self) -> torch.Tensor:
        tensor: torch.Tensor = self._alone().read(self.node) if self.value is None else self.value
        return tensor


class LazyReader:
    """One checkpoint as one of the ranks that saved it had it, or with `rank` None, as all of them had it.

    Where they differed it follows the rule of `resume`: see `state/ranks/own_values.py`. The methods that read are
    collective on the run's group, and belong to its thread.
    """

    def __init__(
        self, stored: StoredCheckpoint, rank: int | None, alone: Callable[[], "LazyReader"] | None = None
    ) -> None:
        """`alone` gives the reader for tensors that are read later, when the group may be gone. By default this one."""
        self.alone = alone or (lambda: self)
        self.manifest, self._stored, self._rank = stored.manifest, stored, rank
        self._shards = Shards(stored)
        self._tensors: dict[str, SavedTensor] = {}

    def reading(self) -> AbstractContextManager[None]:
        """Is entered for every read."""
        return nullcontext()

    def trees(self, entries: Collection[str]) -> dict[str, Node]:
        with self.reading():
            trees = trees_for(self._shards, self._rank, entries)
        return {name: trees[name] for name in entries}

    def nbytes(self, tree: Node) -> int:
        records = map(self._record, set(tensor_names_in(tree)))
        return sum(prod(record.shape) * ITEM_SIZES[record.dtype] for record in records)

    def read(self, tree: Node) -> Any:
        """As ordinary values, with whole tensors on the CPU."""
        group, targets = self._shards.group, Targets(self.manifest, self._rank, None)

        def allocate() -> Callable[[], Any]:
            self._check(tree)
            return targets.value(tree)

        with self.reading():
            build = group.run_on_all("allocate tensors", allocate)
            fill(self._shards, targets)
            return group.run_on_all("build values", build)

    def lazy(self, trees: Mapping[str, Node]) -> dict[str, Any]:
        """With a SavedTensor for each tensor, and the contents in place of each object or registered type."""
        with self.reading():
            at_once = {tensor_name(node): node for tree in trees.values() for node in tensors_that_cannot_wait(tree)}
            fetched = self.read(at_once)

            def fetch(node: Node) -> torch.Tensor:
                if saved := SavedSubclass.of(node):
                    raise saved.cannot_reshard()
                tensor: torch.Tensor = fetched[tensor_name(node)]
                return tensor

            return self._shards.group.run_on_all(
                "decode", lambda: {name: decode(tree, fetch, self._tensor) for name, tree in trees.items()}
            )

    def prefetch(self, tensors: Iterable[LazyTensor]) -> None:
        """Read these in one pass, so that their own `read` involves no other rank. One that it would refuse stays."""
        unread = [each for each in tensors if isinstance(each, SavedTensor) and each.value is None]
        wanted = [each for each in unread if not self._is_refused(tensor_name(each.node))]
        for tensor, value in zip(wanted, self.read(["list", *(each.node for each in wanted)]), strict=True):
            tensor.value = value

    def read_parts(self, parts: Iterable[tuple[SavedTensor, Box, torch.Tensor]]) -> None:
        """`read_part` for many, in one pass that brings each rank only the blocks that it needs."""
        targets = Targets(self.manifest, self._rank, None)

        def aim() -> None:
            for tensor, box, target in parts:
                self.check_shared([tensor])
                targets.into(tensor_name(tensor.node), target, box=box)

        with self.reading():
            self._shards.group.run_on_all("choose targets", aim)
            fill(self._shards, targets)

    def check_shared(self, tensors: Iterable[LazyTensor]) -> None:
        """Not collective. Raise what reading these would, if any is another rank's own."""
        self._refuse(tensor_name(each.node) for each in tensors if isinstance(each, SavedTensor))

    def _check(self, tree: Node) -> None:
        self._refuse(tensor_names_in(tree))
        # The size that a manifest gives for an absent file is only a claim, and no reason to allocate.
        holders = self._stored.holders
        if not all(holders):
            present = (shard.data_size for shard, places in zip(self.manifest.shards, holders, strict=True) if places)
            if self.nbytes(tree) > sum(present):
                self._stored.check_whole()

    def _refuse(self, names: Iterable[str]) -> None:
        if name := next(filter(self._is_refused, names), None):
            commit = self.manifest.commit
            raise StateMismatchError(
                f"{name} differed between the ranks that saved step {commit.step}, as experts do, so no one value "
                f"stands for it. Load it on {commit.world_size} ranks, or take one rank's values: give rank=0 to "
                "open_checkpoint or export, or --rank 0 to the command"
            )

    def _is_refused(self, name: str) -> bool:
        return self.manifest.is_ambiguous(name, self._rank) and name in self._of_single_ranks

    @cached_property
    def _of_single_ranks(self) -> set[str]:
        return tensors_of_single_ranks(self.manifest)

    def _record(self, name: str) -> TensorRecord:
        return self.manifest.tensors[self.manifest.find(name, self._rank)[0]]

    def _tensor(self, node: Node) -> SavedTensor:
        name = tensor_name(node)
        if name not in self._tensors:
            self._tensors[name] = SavedTensor(node, self._record(name), self.alone)
        return self._tensors[name]


class LoneReader(LazyReader):
    """For a run that this process has opened by itself, beside a job that may prune it. Threads take turns at it."""

    def __init__(self, stored: StoredCheckpoint, rank: int | None) -> None:
        super().__init__(stored, rank)
        self._lock = threading.RLock()  # the manifest's index is built as it is used

    @contextmanager
    def reading(self) -> Iterator[None]:
        stored = self._stored
        with self._lock:
            try:
                yield
            except CorruptCheckpointError as error:
                if stored.commit.id in stored.run.survey().folders:
                    raise
                raise CheckpointNotFoundError(
                    f"step {stored.commit.step} has been removed from {stored.run.where} since it was opened: "
                    "open the run again, or pin the step"
                ) from error


def peek_entry(stored: StoredCheckpoint, entry: str, default: object) -> Any:
    """Collective. The entry as new values, as this rank would resume it."""
    if entry not in stored.manifest.entries:
        return default
    reader = LazyReader(stored, own_rank(stored.manifest, stored.run.group))
    return reader.read(reader.trees([entry])[entry])
