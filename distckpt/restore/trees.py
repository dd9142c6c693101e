"""The trees that a rank is to load: its own where the ranks differed, with what has moved to it from others."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from distckpt.comm import Group
from distckpt.errors import CorruptCheckpointError, StateMismatchError
from distckpt.format.manifest import Manifest, parse_own_trees
from distckpt.format.nodes import Node
from distckpt.format.shard import blocks_in
from distckpt.restore.read import Shards
from distckpt.state.live import Live
from distckpt.state.ranks.pieces import for_own_pieces, paths_to_pieces
from distckpt.state.ranks.regroup import Regrouping
from distckpt.values.generators import RNG
from distckpt.values.merge import overlay
from distckpt.wording import abridged


@dataclass(frozen=True)
class _Gained:
    paths: Any  # a list of str


@dataclass(frozen=True)
class _PiecePaths:
    paths: Any  # a list of str


def own_rank(manifest: Manifest, group: Group) -> int | None:
    """Whose values this rank takes where the ranks differed. None, for the lowest rank's, on another world size."""
    return group.rank if manifest.commit.world_size == group.world else None


def trees_for(shards: Shards, rank: int | None, entries: Collection[str]) -> dict[str, Node]:
    """Collective. The trees of the entries as `rank` saved them, or as the lowest rank did."""
    manifest = shards.manifest
    if not manifest.own_entries:
        return manifest.entries
    wanted = rank is not None and any(name in entries for name in manifest.own_entries)
    numbers = [number for number, shard in enumerate(manifest.shards) if wanted and shard.values_of == rank][:1]
    text = bytearray(sum(manifest.shards[number].data_size for number in numbers))

    def collect(_: int, offset: int, data: memoryview) -> None:
        text[offset : offset + len(data)] = data

    def parse() -> dict[str, Node]:
        try:
            own = parse_own_trees(text or b"{}", manifest)
        except ValueError as error:
            raise CorruptCheckpointError(f"the values of rank {rank} cannot be read: {error}") from None
        return manifest.entries | {name: overlay(tree, manifest.entries[name]) for name, tree in own.items()}

    shards.read([{number: [(0, blocks_in(len(text)))] for number in numbers}], collect)
    return shards.group.run_on_all("parse own values", parse)


def trees_for_state(shards: Shards, live: Live, skip: Collection[str]) -> dict[str, Node]:
    """Collective. `trees_for`, with the names that this rank's stateful objects and pieces have now."""
    group, merged = shards.group, shards.manifest.entries
    wanted = [name for name in live.entries if name not in skip]
    trees = _regrouped_trees(shards, live, wanted)
    names = [name for name in wanted if name in trees]
    gathered = group.all_gather("find pieces", lambda: [_PiecePaths(paths_to_pieces(live, name)) for name in names])
    anywhere = {path for each in gathered.distinct(_PiecePaths) for path in each.paths}
    if not anywhere and set(shards.manifest.own_entries) <= {RNG}:
        return trees

    def fitted(name: str) -> Node:
        return for_own_pieces(live, live.entries[name], trees[name], merged[name], name, anywhere)

    return trees | group.run_on_all("take own pieces", lambda: {name: fitted(name) for name in names})


def _regrouped_trees(shards: Shards, live: Live, wanted: Collection[str]) -> dict[str, Node]:
    group, manifest = shards.group, shards.manifest
    rank = own_rank(manifest, group)
    trees = trees_for(shards, rank, wanted)
    if rank is not None and not manifest.own_entries:
        return trees
    names = [name for name in wanted if name in trees and live.objects.get(name)]
    names = [name for name in names if rank is None or name in manifest.own_entries]

    def regrouped(regrouping: Regrouping) -> dict[str, Node]:
        own = {} if rank is None else trees
        return {
            name: regrouping.tree(live.entries[name], own.get(name), manifest.entries[name], name) for name in names
        }

    def gained() -> list[_Gained]:
        regrouped(first := Regrouping(live))
        if rank is not None and first.gained and first.by_position:  # on another world size, its tensors are named
            raise StateMismatchError(
                f"Layers have moved between the ranks, but {abridged(first.by_position)} is an optimizer's state by "
                "position, which cannot follow them. Resume with the saved stages, and make it an entry of its own"
            )
        return [_Gained(first.gained)]

    moved = {path for each in group.all_gather("moved names", gained).distinct(_Gained) for path in each.paths}
    return trees | group.run_on_all("regroup", lambda: regrouped(Regrouping(live, moved)))
