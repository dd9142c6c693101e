"""Find out who owns each tensor, and notice at each save whether that still holds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from distckpt import comm
from distckpt.save.plan import Group, Plan, group_tensors, make_plan
from distckpt.state import frozen
from distckpt.state.capture import Snapshot
from distckpt.state.encode import Leaf
from distckpt.state.fingerprints import fingerprints

Prints = dict[int, "np.ndarray[Any, np.dtype[np.uint64]]"]  # by group


class Ownership:
    """Keeps the plan for as long as the structure stays and the same tensors agree between ranks."""

    def __init__(self, ranks: comm.Group, global_ranks: Sequence[int] | None) -> None:
        self._ranks = ranks
        self._rank_of = {rank: index for index, rank in enumerate(global_ranks or [0])}
        self._structure: object = None
        self._groups: list[Group] = []
        self._seats: dict[int, tuple[int, list[int]]] = {}  # by compared group: this rank's cell and leaves
        self._differing: list[list[int]] = []
        self._prints: Prints | None = None
        self.plan = Plan((), (), [])
        self.frozen: dict[str, str] = {}

    def testify(self, snapshot: Snapshot) -> list[Any]:
        """This rank's parts of a save's one gather. Their size does not grow with the tensors that agree."""
        if self._structure != _structure(snapshot):
            self._prints = None
            return [["changed"]]
        self._prints = self._fingerprints(snapshot)
        parts: list[Any] = []
        for group, prints in self._prints.items():
            cell, split = self._seats[group][0], self._differing[group]
            parts.append(["agreed", group, cell, xxh3_64_hexdigest(np.delete(prints, split).tobytes())])
            # Short forms are enough to see that a tensor may have come to agree; a new plan then looks closer.
            parts += [["differing", group, cell, prints[split].astype("<u2").tobytes().hex()]] if split else []
        return parts

    def settle(self, snapshot: Snapshot, testimony: Sequence[Any]) -> bool:
        """Collective if the plan no longer holds. Says whether there is a new one."""
        if ["changed"] in testimony:
            self._regroup(snapshot)
        elif self._holds(testimony):
            return False
        self._structure = None
        prints = self._prints
        pooled = self._ranks.agree_on_parts(
            lambda: [
                [group, self._seats[group][0], values.astype("<u8").tobytes().hex()]
                for group, values in (self._fingerprints(snapshot) if prints is None else prints).items()
            ]
        )
        found = _disagreements([part for part, _ in pooled], "<u8")
        self._differing = [np.flatnonzero(found.get(group, ())).tolist() for group in range(len(self._groups))]
        self.plan = make_plan(self._groups, list(map(set, self._differing)), self._ranks.rank)
        self._structure = _structure(snapshot)
        return True

    def _holds(self, testimony: Sequence[Any]) -> bool:
        agreed = [(part[1], part[2]) for part in testimony if part[0] == "agreed"]
        still_differ = _disagreements([part[1:] for part in testimony if part[0] == "differing"], "<u2")
        return len(set(agreed)) == len(agreed) and all(columns.all() for columns in still_differ.values())

    def _regroup(self, snapshot: Snapshot) -> None:
        self._structure = self._prints = None
        pooled = self._ranks.agree_on_parts(lambda: [*self._describe(snapshot.leaves), {"frozen": snapshot.frozen}])
        self.frozen = frozen.totals(
            frozen.Share(*s) for part, _ in pooled if type(part) is dict for s in part["frozen"]
        )
        self._groups = group_tensors((part, ranks) for part, ranks in pooled if type(part) is list)
        leaves = {leaf.name: index for index, leaf in enumerate(snapshot.leaves)}
        self._seats = {
            index: (seat[1], [leaves[name] for name, _, _ in group.tensors])
            for index, group in enumerate(self._groups)
            if group.compared and (seat := group.seat(self._ranks.rank))
        }

    def _describe(self, leaves: Sequence[Leaf]) -> list[Any]:
        """One description for each entry and sharding, so that ranks that differ in one still share the others."""
        found: dict[tuple[str, int, bool], list[Any]] = {}
        for _, name, dtype, shape, sharding, per_rank in leaves:
            if sharding and sharding.cell is None:
                continue
            if (key := (name.partition("/")[0], id(sharding), per_rank)) not in found:
                cells = sharding and [[self._rank_of[r] for r in cell if r in self._rank_of] for cell in sharding.cells]
                found[key] = [sharding.grid if sharding else (), cells, per_rank, []]
            found[key][3].append((name, dtype, shape))
        return list(found.values())

    def _fingerprints(self, snapshot: Snapshot) -> Prints:
        return {
            group: np.array(
                fingerprints([snapshot.leaves[i].local for i in leaves], [snapshot.synchronised[i] for i in leaves]),
                dtype=np.uint64,
            )
            for group, (_, leaves) in self._seats.items()
        }


def _structure(snapshot: Snapshot) -> object:
    return [leaf[1:] for leaf in snapshot.leaves], snapshot.frozen


def _disagreements(parts: Sequence[Any], dtype: str) -> dict[int, Any]:
    """From distinct [group, cell, fingerprints]: for each group, whether each tensor differs within any cell."""
    first: dict[tuple[int, int], Any] = {}
    differ: dict[int, Any] = {}
    for group, cell, text in parts:
        prints = np.frombuffer(bytes.fromhex(text), dtype)
        differ[group] = differ.get(group, False) | (prints != first.setdefault((group, cell), prints))
    return differ
