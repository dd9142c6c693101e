"""From staged bytes to the shards of a manifest: compare values, number the shards, and hash them.

A save and a snapshot both do this, and a save that is written from a snapshot uses what the snapshot has done.
"""

import socket
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from distckpt.background import for_each
from distckpt.comm import Group
from distckpt.errors import DivergedError
from distckpt.format.manifest import Commit, Manifest, Shard, dump_manifest
from distckpt.format.nodes import Node
from distckpt.format.schema import to_json
from distckpt.format.script import ScriptRecord
from distckpt.format.shard import fill_header, values_file
from distckpt.save.finite import FiniteScan, NonFinite, divergence_in
from distckpt.save.plan import Plan, PlannedShard
from distckpt.save.stage import Staged
from distckpt.save.trees import UnitedTrees, unite_trees


@dataclass(frozen=True)
class Draft:
    """A checkpoint or a snapshot whose shards are being staged. Its commit lacks the sizes."""

    commit: Commit
    trees: dict[str, Node]
    frozen: dict[str, str]
    plan: Plan
    script: Sequence[ScriptRecord] = ()
    scan: FiniteScan | None = None
    for_save: bool = True
    staged: Sequence[Staged] = ()
    is_streamed: bool = False  # its shards take turns in memory, so they can be written only once
    # If it is staged in a slot. The snapshot's thread sets it, and then hashes the shards.
    from_snapshot: "Future[NumberedShards] | None" = None

    def release(self) -> None:
        """Its staging memory may be used again."""
        release(self.staged)

    def as_save(self, commit: Commit) -> "Draft":
        """A save of this snapshot, from the bytes that are still in its slot."""
        staged = [Staged(each.shard, each.file) for each in self.staged]
        return replace(
            self, commit=replace(commit, id=self.commit.id), for_save=True, staged=staged, from_snapshot=None
        )


@dataclass(frozen=True)
class NumberedShards:
    """This rank's shards of a draft, among those of all ranks. One thread calls `hash_all`, and any may wait for it."""

    draft: Draft
    trees: UnitedTrees
    rank: int
    sizes: list[list[int]]  # by rank; the shards are numbered in this order
    own: dict[int, Staged]  # by number; last comes the shard of this rank's own values, if it has any
    hashed: "dict[int, Future[Shard]]" = field(repr=False)  # by number, once the checksums are in the shard's header
    nonfinite: dict[int, list[NonFinite]] = field(default_factory=dict)  # by number, of the shards that are hashed

    @property
    def all_sizes(self) -> list[int]:
        return [size for each in self.sizes for size in each]

    def hash_all(self, threads: int = 1) -> None:
        """In order, each as soon as it is filled, so that the disk has the first one early. It does not raise."""
        host = socket.gethostname()

        def hash_one(number: int) -> None:
            try:
                self.hashed[number].set_result(self._hash(number, host))
            except Exception as error:
                self.hashed[number].set_exception(error)

        for_each(hash_one, list(self.own), threads)

    def gather(self, group: Group, name: str, work: Callable[[], None]) -> "HashedShards":
        """Collective. Do `work` while the shards are hashed, and then tell every rank what their checksums are."""

        def messages() -> list[object]:
            work()
            records = _Records([future.result() for future in self.hashed.values()])
            return [records, *(each for number in self.own for each in self.nonfinite.get(number, ()))]

        gathered = group.all_gather(name, messages)
        sizes, nonfinite = self.all_sizes, gathered.distinct(NonFinite)
        divergence = divergence_in(nonfinite, self.draft.commit.step)
        commit = replace(
            self.draft.commit,
            nbytes=sum(sizes),
            shard_count=len(sizes),
            nonfinite=len({each.tensor for each in nonfinite}) if self.draft.scan else None,
            diverged=divergence is not None,
        )
        records = [record for each in gathered.by_rank(_Records).values() for record in each.shards]
        return HashedShards(commit, self, records, divergence)

    def _hash(self, number: int, host: str) -> Shard:
        staged = self.own[number]
        shard, header_size = staged.shard, len(staged.shard.header)
        found: list[NonFinite] = []

        def look(at: int, window: memoryview) -> None:
            if scan := self.draft.scan:
                found.extend(scan.look(shard, at, window, for_save=self.draft.for_save))

        checksum = fill_header(staged.file.result(), header_size, look)
        self.nonfinite[number] = list(dict.fromkeys(found))
        return Shard(host, header_size, shard.data_size, checksum, shard.runs, None if shard.runs else self.rank)


@dataclass(frozen=True)
class HashedShards:
    """All that a manifest says."""

    commit: Commit  # with its sizes
    numbered: NumberedShards
    records: list[Any]  # of all shards, as plain data: no rank needs to parse them
    divergence: DivergedError | None

    def manifest_for(self, commit: Commit) -> bytes:
        draft, trees = self.numbered.draft, self.numbered.trees
        manifest = Manifest(commit, {}, trees.own_entries, draft.frozen, draft.plan.layouts, (), (), trees.script)
        encoded = {"entries": trees.entries, "tensors": draft.plan.tensors_json, "shards": to_json(self.records)}
        return dump_manifest(manifest, trees.format_version, **encoded)


@dataclass(frozen=True)
class _Sizes:
    sizes: list[int]


@dataclass(frozen=True)
class _Records:
    shards: Any  # each a Shard


def number_shards(group: Group, draft: Draft) -> NumberedShards:
    """Collective. It needs no tensor's bytes, so it does not wait for the copy."""
    trees = unite_trees(group, draft.trees, draft.script)
    own_trees = {entry: tree for entry, tree in draft.trees.items() if entry in trees.own_entries}
    staged = [*draft.staged, *_own_values(own_trees)]
    gathered = group.all_gather("number the shards", lambda: [_Sizes([file.shard.size for file in staged])])
    sizes = [each.sizes for each in gathered.by_rank(_Sizes).values()]
    own = dict(enumerate(staged, start=sum(map(len, sizes[: group.rank]))))
    # Without its future, or the two would hold each other, and the slot's mapping, until a garbage collection.
    draft = replace(draft, from_snapshot=None)
    return NumberedShards(draft, trees, group.rank, sizes, own, {number: Future() for number in own})


def release(files: Iterable[Staged]) -> None:
    for file in files:
        with suppress(InvalidStateError):
            file.released.set_result(None)


def _own_values(trees: dict[str, Node]) -> list[Staged]:
    if not trees:
        return []
    file, header_size = values_file(trees)
    staged = Staged(PlannedShard([], (), bytes(file[:header_size]), len(file) - header_size))
    staged.file.set_result(file)
    return [staged]
