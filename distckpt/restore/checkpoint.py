"""One checkpoint, opened by one process with no process group."""

import threading
from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from distckpt.errors import CheckpointNotFoundError, CorruptCheckpointError
from distckpt.format.manifest import ITEM_SIZES
from distckpt.format.trees import Node, nodes_in
from distckpt.restore.load import read_value
from distckpt.restore.read import Shards
from distckpt.run.run import Location, Run
from distckpt.run.select import Step, check_step, open_stored
from distckpt.run.stored import StoredCheckpoint
from distckpt.run.verify import verify
from distckpt.state.decode import decode
from distckpt.state.lazy import LazyTensor
from distckpt.state.objects.plain import without_absent_classes
from distckpt.state.tensors import DTYPES


class Checkpoint:
    """`info` describes it, and `entries` names what it holds. Where ranks differed, the lowest rank counts.

    Several threads may use it. Their reads take turns, and each read keeps the disk busy by itself.
    """

    def __init__(self, stored: StoredCheckpoint) -> None:
        self.info = stored.run.info(stored.catalog, stored.commit)
        self.manifest = stored.manifest
        self.entries = list(stored.manifest.entries)
        self._stored = stored
        self._shards = Shards(stored)
        self._lazy: dict[str, _Stored] = {}
        self._lock = threading.RLock()  # the manifest's index is built as it is used

    def __repr__(self) -> str:
        return f"<Checkpoint of step {self.info.step} at {self.info.path!r}: {', '.join(self.entries)}>"

    def read(self, entry: str) -> Any:
        """The entry as ordinary values, with whole tensors on the CPU. A module gives its state dict."""
        return self._read(without_absent_classes(self._tree(entry)))

    def lazy(self, entry: str) -> Any:
        """Like `read`, with a LazyTensor for each tensor. Values of registered types stay in their encoded form."""
        tree = self._tree(entry)

        def stand_in(node: Node) -> LazyTensor:
            return self._lazy.setdefault(node[1], _Stored(self, node))

        with self._lock:
            return self._shards.group.run_on_all("decode", lambda: decode(tree, self._read, stand_in))

    def verify(self) -> None:
        """Check every byte of every copy. Raises CorruptCheckpointError, naming each damaged or missing file."""
        stored = self._stored
        if problems := verify(stored.run, stored.catalog, stored.commit).problems:
            raise CorruptCheckpointError(f"step {self.info.step} is damaged:\n  " + "\n  ".join(problems.values()))

    def _tree(self, entry: str) -> Node:
        if entry not in self.manifest.entries:
            raise CheckpointNotFoundError(f"{self.info.path} has no entry {entry!r}, only {self.entries}")
        return self.manifest.entries[entry]

    def _read(self, node: Node) -> Any:
        with self._lock:
            if not all(self._stored.holders):
                self._check_room(node)
            return read_value(self._shards, node, None)

    def _check_room(self, node: Node) -> None:
        """The size that a manifest gives for an absent file is only a claim, and no reason to allocate."""
        manifest, holders = self.manifest, self._stored.holders
        records = {manifest.find(found[1], None)[0] for found in nodes_in(node) if found[0] == "tensor"}
        needed = sum(prod(manifest.tensors[r].shape) * ITEM_SIZES[manifest.tensors[r].dtype] for r in records)
        if needed > sum(shard.data_size for shard, places in zip(manifest.shards, holders, strict=True) if places):
            self._stored.check_whole()


class _Stored(LazyTensor):
    def __init__(self, checkpoint: Checkpoint, node: Node) -> None:
        record = checkpoint.manifest.tensors[checkpoint.manifest.find(node[1], None)[0]]
        self.shape, self.dtype = record.shape, DTYPES[record.dtype]
        self._checkpoint, self._node = checkpoint, node

    def read(self) -> torch.Tensor:
        tensor: torch.Tensor = self._checkpoint._read(self._node)
        return tensor


def open_checkpoint(directory: Location | Sequence[Location], step: Step = None) -> Checkpoint:
    """Open a step folder, or a step of a run folder or of several nodes' folders: by default what would be resumed."""
    return Checkpoint(open_stored(Run.open(directory), check_step(step)))
