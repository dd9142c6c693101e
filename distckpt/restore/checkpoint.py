"""One checkpoint, opened by one process with no process group."""

import logging
from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from distckpt.comm import Cluster, Group
from distckpt.errors import CheckpointNotFoundError, CorruptCheckpointError
from distckpt.format.manifest import ITEM_SIZES
from distckpt.format.shard import read_shard
from distckpt.restore.choose import LISTINGS, Found, Step, candidates, check_step, fetch_manifest
from distckpt.restore.load import read_value
from distckpt.restore.read import Shards
from distckpt.run.catalog import Catalog, CheckpointInfo, Location, open_storages
from distckpt.run.disks import Disks
from distckpt.state.decode import decode, nodes_in
from distckpt.state.encode import Node
from distckpt.state.lazy import LazyTensor
from distckpt.state.tensors import DTYPES


class Checkpoint:
    """`info` describes it, and `entries` names what it holds. Where ranks differed, the lowest rank counts."""

    def __init__(self, shards: Shards, info: CheckpointInfo, problems: Sequence[str]) -> None:
        self.info = info
        self._problems = problems  # with copies of the manifest
        self.manifest = shards.manifest
        self.entries = list(shards.manifest.entries)
        self._shards = shards
        self._lazy: dict[str, _Stored] = {}

    def __repr__(self) -> str:
        return f"<Checkpoint of step {self.info.step} at {self.info.path!r}: {', '.join(self.entries)}>"

    def read(self, entry: str) -> Any:
        """The entry as ordinary values, with whole tensors on the CPU. A module gives its state dict."""
        return self._read(self._tree(entry))

    def lazy(self, entry: str) -> Any:
        """Like `read`, with a LazyTensor for each tensor. Values of registered types stay in their encoded form."""
        tree = self._tree(entry)

        def stand_in(node: Node) -> LazyTensor:
            return self._lazy.setdefault(node[1], _Stored(self, node))

        return self._shards.group.together(lambda: decode(tree, self._read, stand_in))

    def verify(self) -> None:
        """Check every byte of every copy. Raises CorruptCheckpointError, naming each damaged or missing file."""
        shards, faults = self._shards, list(self._problems)
        for number, (shard, places) in enumerate(zip(self.manifest.shards, shards.present, strict=True)):
            faults += [] if places else [shards.missing([number])]
            for place in places:
                try:
                    for _ in read_shard(shards.disks.mine[place].storage, shards.name(number), shard):
                        pass
                except CorruptCheckpointError as error:
                    faults.append(str(error))
                except OSError as error:
                    faults.append(f"cannot read {shards.name(number)}: {error}")
        if faults:
            raise CorruptCheckpointError(f"step {self.info.step} is damaged:\n  " + "\n  ".join(faults))

    def _tree(self, entry: str) -> Node:
        if entry not in self.manifest.entries:
            raise CheckpointNotFoundError(f"{self.info.path} has no entry {entry!r}, only {self.entries}")
        return self.manifest.entries[entry]

    def _read(self, node: Node) -> Any:
        if not all(self._shards.holders):
            self._check_room(node)
        return read_value(self._shards, node, None)

    def _check_room(self, node: Node) -> None:
        """The size that a manifest gives for an absent file is only a claim, and no reason to allocate."""
        manifest, holders = self.manifest, self._shards.holders
        records = {manifest.find(found[1], None)[0] for found in nodes_in(node) if found[0] == "tensor"}
        needed = sum(prod(manifest.tensors[r].shape) * ITEM_SIZES[manifest.tensors[r].dtype] for r in records)
        if needed > sum(shard.data_size for shard, places in zip(manifest.shards, holders, strict=True) if places):
            raise CorruptCheckpointError(self._shards.missing([n for n, places in enumerate(holders) if not places]))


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
    disks, group = Disks.local(open_storages(directory)), Cluster.alone().caller
    catalog, step = disks.survey(group), check_step(step)
    for _ in range(LISTINGS):
        try:
            return _open(group, disks, catalog, step)
        except (CorruptCheckpointError, CheckpointNotFoundError):
            # A live job may have replaced one checkpoint by another while they were listed.
            before, catalog = catalog, disks.survey(group)
            if catalog.listings == before.listings:
                raise
    return _open(group, disks, catalog, step)


def _open(group: Group, disks: Disks, catalog: Catalog, step: Step) -> Checkpoint:
    where = ", ".join(place.url for place in disks.places)
    commits = candidates(catalog, step, None, where)
    if not commits:
        raise (
            CorruptCheckpointError(catalog.problems[0])
            if catalog.problems
            else CheckpointNotFoundError(f"{where} has no checkpoint")
        )
    # If none is whole, the best is opened all the same, so that it can be looked into and verified.
    commit = next(filter(catalog.is_whole, commits), commits[0])
    passed = [f"step {other.step} lacks files" for other in commits[: commits.index(commit)]]
    for reason in (*catalog.problems, *passed) if not isinstance(step, int) else ():
        logging.getLogger("distckpt").warning("Opening step %d: %s", commit.step, reason)
    info = Found[None](catalog, commit).info(disks)
    assert info
    shards = Shards(group, disks, catalog, fetch_manifest(group, disks, catalog, commit)[0])
    folders = (listing.get(catalog.folders[commit.id]) for listing in catalog.listings)
    return Checkpoint(shards, info, [folder.problem for folder in folders if folder and folder.problem])
