"""Find out which ranks hold each tensor and whether their values agree, and notice at each save if that has changed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import numpy.typing as npt
from xxhash import xxh3_64_hexdigest

from distckpt import comm
from distckpt.comm.group import Gathered
from distckpt.save.pieces import PiecedTensors, announce
from distckpt.save.plan import Description, Plan, TensorGroup, group_tensors, make_plan
from distckpt.state.capture import CapturedState
from distckpt.state.models import frozen
from distckpt.tensors.fingerprints import fingerprints
from distckpt.tensors.sharding import Sharding
from distckpt.values.encode import Leaf

Fingerprints = dict[int, npt.NDArray[np.uint64]]  # by group, one for each of its tensors
_LONG, _SHORT = "<u8", "<u2"  # how much of a fingerprint travels


@dataclass(frozen=True)
class _StructureChanged:
    """A rank has other tensors than the plan was made for."""


@dataclass(frozen=True)
class _ReplicaDigest:
    """Of those tensors of a group that the plan stores once. All who hold the cell should send the same."""

    group: int
    cell: int
    digest: str


@dataclass(frozen=True)
class _CellFingerprints:
    group: int
    cell: int
    values: str  # in hex, one for each tensor


@dataclass(frozen=True)
class _FrozenShares:
    shares: Any  # each a `frozen.Share`, whose term may be too large for a count


@dataclass(frozen=True)
class _Compared:
    """This rank's part in a group whose replicas are compared."""

    cell: int
    leaves: list[int]


class Ownership:
    """Keeps the save plan for as long as the structure stays and the same tensors agree between ranks.

    It belongs to the caller's thread. Each save gathers `report` from all ranks, and passes the result to `update`.
    """

    def __init__(self, ranks: comm.Group, global_ranks: Sequence[int] | None) -> None:
        self._ranks = ranks
        self._rank_of = {rank: index for index, rank in enumerate(global_ranks or [0])}
        self._structure: object = None  # that `plan` was made for
        self._groups: list[TensorGroup] = []
        self._pieced = PiecedTensors()
        self._compared: dict[int, _Compared] = {}  # by group
        self._differing: list[list[int]] = []  # for each group, the tensors that differ between replicas
        self._fingerprints: Fingerprints | None = None  # of this save, if `report` has taken them
        self.plan = Plan((), (), [])
        self.frozen: dict[str, str] = {}

    def report(self, captured: CapturedState) -> list[object]:
        """This rank's messages for a save's one gather. Their size does not grow with the tensors that agree."""
        self._fingerprints = None
        if self._structure != _structure(captured):
            return [_StructureChanged()]
        messages = self._pieced.digests(captured)
        for group, values in self._fingerprints_of(captured).items():
            cell, differing = self._compared[group].cell, self._differing[group]
            messages.append(_ReplicaDigest(group, cell, xxh3_64_hexdigest(np.delete(values, differing).tobytes())))
            if differing:
                # Short forms are enough to see that a tensor may have come to agree; a new plan then looks closer.
                messages.append(_CellFingerprints(group, cell, values[differing].astype(_SHORT).tobytes().hex()))
        return messages

    def update(self, captured: CapturedState, reports: Gathered) -> bool:
        """Collective if the plan no longer holds. Says whether there is a new one. It may change `captured.trees`."""
        if reports.distinct(_StructureChanged):
            self._regroup(captured)
        elif _plan_holds(reports):
            self._pieced.check_replicas(self._ranks, captured, reports)
            self._pieced.tie(captured.trees)
            return False
        self._structure = None  # in case of a failure, so that the next save starts again

        def all_fingerprints() -> list[_CellFingerprints]:
            return [
                _CellFingerprints(group, self._compared[group].cell, values.astype(_LONG).tobytes().hex())
                for group, values in self._fingerprints_of(captured).items()
            ]

        gathered = self._ranks.all_gather(
            "compare replicas", lambda: [*all_fingerprints(), *self._pieced.digests(captured)]
        )
        self._pieced.check_replicas(self._ranks, captured, gathered)
        self._pieced.tie(captured.trees)
        differ = _differences(gathered.distinct(_CellFingerprints), _LONG)
        self._differing = [np.flatnonzero(differ.get(group, ())).tolist() for group in range(len(self._groups))]
        self.plan = make_plan(self._groups, list(map(set, self._differing)), self._ranks.rank, self._pieced.groups)
        self._structure = _structure(captured)
        return True

    def _regroup(self, captured: CapturedState) -> None:
        self._structure = self._fingerprints = None
        gathered = self._ranks.all_gather(
            "describe tensors",
            lambda: [*self._describe(captured.leaves), *announce(captured.leaves), _FrozenShares(captured.frozen)],
        )
        self.frozen = frozen.totals(
            frozen.Share(*share) for message in gathered.distinct(_FrozenShares) for share in message.shares
        )
        self._pieced = PiecedTensors.agree(self._ranks, captured, gathered)
        self._groups = group_tensors(gathered.with_ranks(Description), but=self._pieced.names)
        leaves = {leaf.name: index for index, leaf in enumerate(captured.leaves)}
        self._compared = {
            index: _Compared(seat[1], [leaves[name] for name, _, _ in group.tensors])
            for index, group in enumerate(self._groups)
            if group.compared and (seat := group.seat(self._ranks.rank))
        }

    def _describe(self, leaves: Sequence[Leaf]) -> list[Description]:
        """One description for each entry and sharding, so that ranks that differ in one still share the others."""
        found: dict[tuple[str, int, bool], Description] = {}
        for _, name, dtype, shape, sharding, per_rank in leaves:
            if sharding is not None and (not isinstance(sharding, Sharding) or sharding.cell is None):
                continue
            key = name.partition("/")[0], id(sharding), per_rank
            if key not in found and sharding:
                cells = tuple(tuple(self._rank_of[r] for r in cell if r in self._rank_of) for cell in sharding.cells)
                found[key] = Description(sharding.grid, cells, per_rank, [])
            elif key not in found:
                found[key] = Description((), None, per_rank, [])
            found[key].tensors.append((name, dtype, shape))
        return list(found.values())

    def _fingerprints_of(self, captured: CapturedState) -> Fingerprints:
        """Taken once in a save, and for all groups together, since that waits for the device."""
        if self._fingerprints is None:
            leaves = [leaf for compared in self._compared.values() for leaf in compared.leaves]
            values = iter(
                fingerprints([captured.leaves[i].local for i in leaves], [captured.synchronised[i] for i in leaves])
            )
            self._fingerprints = {
                group: np.fromiter(islice(values, len(compared.leaves)), np.uint64)
                for group, compared in self._compared.items()
            }
        return self._fingerprints


def _structure(captured: CapturedState) -> object:
    return [leaf[1:] for leaf in captured.leaves], captured.frozen, captured.tied_pieces


def _plan_holds(reports: Gathered) -> bool:
    """Whether the tensors that agreed still do, and those that differed still do."""
    cells = [(message.group, message.cell) for message in reports.distinct(_ReplicaDigest)]
    differ = _differences(reports.distinct(_CellFingerprints), _SHORT)
    return len(set(cells)) == len(cells) and all(each.all() for each in differ.values())


def _differences(messages: Iterable[_CellFingerprints], dtype: str) -> dict[int, Any]:
    """For each group, an array that says of each tensor whether the holders of any one cell differ in it."""
    first: dict[tuple[int, int], Any] = {}
    differ: dict[int, Any] = {}
    for message in messages:
        values = np.frombuffer(bytes.fromhex(message.values), dtype)
        reference = first.setdefault((message.group, message.cell), values)
        differ[message.group] = differ.get(message.group, False) | (values != reference)
    return differ
