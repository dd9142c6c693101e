"""What the ranks tell each other about the tensors that they hold in pieces, and the check that replicas agree."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_64_hexdigest

from distckpt import comm
from distckpt.comm.group import Gathered
from distckpt.comm.ranks import Ranks, describe
from distckpt.errors import UnsupportedValueError
from distckpt.format.geometry import Box, Range, Region
from distckpt.format.nodes import Node, is_flat
from distckpt.save.tilings import NOTHING, Holding, Spec, TiledGroup, regions_text, tiled_groups
from distckpt.state.capture import CapturedState
from distckpt.tensors import uneven
from distckpt.tensors.fingerprints import fingerprints
from distckpt.tensors.sharding import Sharding
from distckpt.tensors.stored_fingerprints import fingerprint_shares
from distckpt.tensors.uneven import Uneven, UnevenCell
from distckpt.values.encode import Leaf


@dataclass(frozen=True)
class _PiecedNames:
    names: Any  # a list of str, too long to check one by one


@dataclass(frozen=True)
class _Specs:
    """Apart from the regions, since most ranks send the same."""

    specs: Any


@dataclass(frozen=True)
class _Regions:
    texts: Any


@dataclass(frozen=True)
class _RegionNumbers:
    """For each of the rank's specs, which of its regions that has. Ranks that cut every tensor send the same."""

    numbers: Any


@dataclass(frozen=True)
class _Ties:
    names: dict[str, str]


@dataclass(frozen=True)
class _PiecesDigest:
    """Of the pieces that just these ranks hold. All of them should send the same."""

    ranks: str  # the mask, in hex
    digest: str


@dataclass(frozen=True)
class _PieceValues:
    name: str
    part: str
    fingerprint: str


def announce(leaves: Sequence[Leaf]) -> list[object]:
    """This rank's messages for `PiecedTensors.agree`."""
    names = list(dict.fromkeys(leaf.name for leaf in leaves if isinstance(leaf.sharding, Box | Range)))
    cells = [leaf.sharding.message(leaf.name) for leaf in leaves if isinstance(leaf.sharding, Uneven)]
    return [_PiecedNames(names), *cells] if names else list(cells)


class PiecedTensors:
    """The tensors that any rank holds in pieces, for as long as the structure stays. For the caller's thread."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.groups: list[TiledGroup] = []
        self._replicated: dict[Ranks, list[tuple[int, str]]] = {}  # by their holders: this rank's leaves, and parts
        self._ties: dict[str, str] = {}  # for this rank's empty pieces, the name that other ranks tie them to

    @staticmethod
    def agree(group: comm.Group, captured: CapturedState, announced: Gathered) -> "PiecedTensors":
        """Collective if any rank has announced pieces. Raises on all ranks unless they make up their tensors."""
        result, unusual = PiecedTensors(), uneven.by_name(announced.distinct(UnevenCell))
        result.names = {name for each in announced.distinct(_PiecedNames) for name in each.names} | unusual.keys()
        if not result.names:
            return result
        own: dict[Spec, list[int]] = {}
        for index, leaf in enumerate(captured.leaves):
            if leaf.name in result.names:
                own.setdefault((leaf.name, leaf.dtype, tuple(leaf.shape)), []).append(index)

        def messages() -> list[object]:
            texts = [regions_text(_region_of(captured.leaves[i], unusual) for i in each) for each in own.values()]
            return [_Specs(list(own)), *_region_messages(own, texts), _Ties(captured.tied_pieces)]

        gathered = group.all_gather("describe pieces", messages)
        ties = {name: first for each in gathered.distinct(_Ties) for name, first in each.names.items()}
        held, ties = _without_strays(_holdings(gathered), ties)
        result.groups = tiled_groups(held)
        result._ties = {name: ties[name] for name, _, _ in own if name in ties}
        result._find_replicas(own, group.rank)
        return result

    def tie(self, trees: dict[str, Node]) -> None:
        """An empty piece has no memory that would show what it is tied to. This mends the trees that name one."""
        if self._ties:
            trees.update({entry: _renamed(tree, self._ties) for entry, tree in trees.items()})

    def digests(self, captured: CapturedState) -> list[object]:
        """This rank's messages for `check_replicas`."""
        leaves = [leaf for held in self._replicated.values() for leaf, _ in held]
        if not leaves:
            return []
        found = fingerprints([captured.leaves[i].local for i in leaves], [captured.synchronised[i] for i in leaves])
        values = iter(found)
        return [
            _PiecesDigest(hex(ranks), xxh3_64_hexdigest(str([next(values) for _ in held]).encode()))
            for ranks, held in self._replicated.items()
        ]

    def check_replicas(self, group: comm.Group, captured: CapturedState, digests: Gathered) -> None:
        """Collective if the digests differ. Raises on all ranks if that is because the values do."""
        senders = [each.ranks for each in digests.distinct(_PiecesDigest)]
        if len(set(senders)) == len(senders):
            return

        def messages() -> Iterator[_PieceValues]:
            """Unlike the quick fingerprints, these depend neither on the device nor on the strides."""
            for index, part in (each for held in self._replicated.values() for each in held):
                leaf = captured.leaves[index]
                yield _PieceValues(leaf.name, part, hex(fingerprint_shares([leaf.local.reshape(-1)])[0]))

        first: dict[tuple[str, str], Ranks] = {}
        for each, ranks in group.all_gather("compare pieces", messages).with_ranks(_PieceValues):
            if (others := first.setdefault((each.name, each.part), ranks)) != ranks:
                raise UnsupportedValueError(
                    f"the pieces of {each.name} overlap without being replicas: {describe(others)} and "
                    f"{describe(ranks)} give the same part, with different values. If those are different tensors, "
                    "give them different names. Nothing was saved"
                )

    def _find_replicas(self, own: Mapping[Spec, Sequence[int]], rank: int) -> None:
        """All holders list them in the same order."""
        for spec, tiling in (each for group in self.groups for each in group.tensors):
            for stretch, piece, first in sorted(tiling.origins_on(rank)):
                if not first and (ranks := tiling.holders[stretch]).bit_count() > 1:
                    self._replicated.setdefault(ranks, []).append((own[spec][piece], f"{spec[1:]} {stretch}"))


def _region_of(leaf: Leaf, unusual: Mapping[str, Collection[UnevenCell]]) -> Region:
    """Under the name of another rank's piece, this rank may have an ordinary tensor or a DTensor."""
    held = leaf.sharding.sharding if isinstance(leaf.sharding, Uneven) else leaf.sharding
    if held is None:
        return Range(0, leaf.local.numel())
    if not isinstance(held, Sharding):
        return held
    if held.cell is None:
        return Range(0, 0)
    return uneven.own_box(leaf.name, tuple(leaf.shape), held, unusual.get(leaf.name, ())).simplest_in(leaf.shape)


def _region_messages(specs: Iterable[Spec], texts: Iterable[str]) -> list[object]:
    """Tensors of one shape mostly have the same region, which then travels once."""
    found: dict[tuple[object, str], int] = {}
    numbers = [found.setdefault((spec[2], text), len(found)) for spec, text in zip(specs, texts, strict=True)]
    return [_Regions([text for _, text in found]), _RegionNumbers(numbers)]


def _holdings(gathered: Gathered) -> dict[Spec, list[Holding]]:
    held: dict[Spec, list[Holding]] = {}
    regions, numberings = gathered.with_ranks(_Regions), gathered.with_ranks(_RegionNumbers)
    for listed, with_specs in gathered.with_ranks(_Specs):
        by_spec = [held.setdefault((name, dtype, tuple(shape)), []) for name, dtype, shape in listed.specs]
        for numbering, with_numbers in numberings:
            if not (senders := with_specs & with_numbers):
                continue
            alike = [[(text, ranks & senders) for text in each.texts] for each, ranks in regions if ranks & senders]
            by_number = list(zip(*alike, strict=True))
            for holdings, number in zip(by_spec, numbering.numbers, strict=True):
                holdings += by_number[number]
    return held


def _without_strays(
    held: dict[Spec, list[Holding]], ties: Mapping[str, str]
) -> tuple[dict[Spec, list[Holding]], dict[str, str]]:
    """Empty pieces may have another dtype than the rest of their tensor, or a name that other ranks have tied.

    They join that rest. Also returns the ties that this has followed.
    """
    filled = {(spec[0], spec[2]): spec for spec, each in held.items() if any(text != NOTHING for text, _ in each)}
    result: dict[Spec, list[Holding]] = {}
    followed: dict[str, str] = {}
    for spec, holdings in held.items():
        name, _, shape = spec
        if all(text == NOTHING for text, _ in holdings):
            spec = filled.get((name, shape)) or filled.get((ties.get(name, name), shape)) or spec
            followed |= {name: spec[0]} if spec[0] != name else {}
        result.setdefault(spec, []).extend(holdings)
    return result, followed


def _renamed(node: Node, names: Mapping[str, str]) -> Node:
    """A copy, since the trees of several saves may share nodes."""
    if type(node) is dict:
        return {key: _renamed(child, names) for key, child in node.items()}
    if type(node) is not list:
        return node
    if node[0] == "tensor":
        return ["tensor", names.get(str(node[1]), node[1]), *node[2:]]
    return node if is_flat(node) else [_renamed(child, names) for child in node]
