"""The manifest's trees, from those of all ranks. Equal trees do not travel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_64_hexdigest

from distckpt.comm import Group
from distckpt.comm.ranks import Ranks, lowest
from distckpt.format.nodes import Node, optimizer_fields, tag_of
from distckpt.format.schema import Json, json_object, to_json
from distckpt.format.script import ScriptRecord
from distckpt.format.trees import version_for
from distckpt.values.merge import merge


@dataclass(frozen=True)
class UnitedTrees:
    entries: Json
    own_entries: tuple[str, ...]  # those in which ranks differ
    format_version: int
    script: tuple[ScriptRecord, ...]


@dataclass(frozen=True)
class _Digest:
    entry: str
    digest: str
    format_version: int


@dataclass(frozen=True)
class _Tree:
    entry: str
    tree: Any


def unite_trees(group: Group, trees: dict[str, Node], script: Sequence[ScriptRecord]) -> UnitedTrees:
    """Collective."""
    texts: dict[str, Json] = {}

    def digests() -> list[object]:
        texts.update((name, to_json(tree)) for name, tree in trees.items())
        own = [_Digest(name, xxh3_64_hexdigest(text.encode()), version_for(text)) for name, text in texts.items()]
        return [*own, *script]

    gathered = group.all_gather("compare values", digests)
    found, records = gathered.with_ranks(_Digest), tuple(gathered.distinct(ScriptRecord))
    version = max((digest.format_version for digest, _ in found), default=1)
    holders: dict[str, list[Ranks]] = {}  # for each entry, the ranks that hold each of its distinct trees
    for digest, ranks in found:
        holders.setdefault(digest.entry, []).append(ranks)
    travelling = [name for name, masks in holders.items() if masks != [group.everyone]]
    if not travelling:
        return UnitedTrees(json_object(texts), (), version, records)

    def own_trees() -> Iterator[_Tree]:
        for name in travelling:
            tree = trees.get(name)
            # Of a PerRank entry the manifest holds only the lowest rank's.
            senders = holders[name][:1] if tag_of(tree) == "per_rank" else holders[name]
            if group.rank not in map(lowest, senders):
                continue
            if fields := optimizer_fields(tree):
                # Field by field, since under ZeRO every rank has a different state but the same groups.
                yield from (_Tree(name, ["optimizer", {key: node}]) for key, node in fields.items())
            else:
                yield _Tree(name, tree)

    united: dict[str, Node] = {}
    for each in group.all_gather("unite values", own_trees).distinct(_Tree):
        united[each.entry] = merge(united[each.entry], each.tree) if each.entry in united else each.tree
    entries = json_object({name: united[name] if name in united else texts[name] for name in holders})
    return UnitedTrees(entries, tuple(name for name in travelling if len(holders[name]) > 1), version, records)
