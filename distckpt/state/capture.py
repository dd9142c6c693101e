"""Walk the live state once: its plain values become text, and its tensors a list of references."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import chain, repeat
from operator import attrgetter
from typing import Any

import torch

from distckpt.errors import UnsupportedValueError
from distckpt.state import frozen, internals
from distckpt.state.adapters import ADAPTERS, classify
from distckpt.state.encode import CODECS, Encoder, Leaf, Node
from distckpt.state.generators import RNG
from distckpt.state.live import Live
from distckpt.state.mentions import MAX_DEPTH, too_deep
from distckpt.state.nodes import OBJECT_TAGS
from distckpt.state.subclasses import is_wrapper
from distckpt.state.tables import TableCache
from distckpt.state.tensors import is_dtensor

_SYNCHRONISED, _STEPPED = 1, 2


@dataclass(frozen=True)
class CapturedState:
    """One rank's state at a save: its plain values as copies, and its tensors as references to live memory."""

    trees: dict[str, Node]  # by entry; shares nothing with the live state
    leaves: list[Leaf]
    frozen: list[frozen.Share]
    synchronised: list[bool]  # for each leaf: DDP keeps it equal on all ranks, so a sample shows whether it is
    stepped: list[bool]  # for each leaf: a parameter or the state of one of `optimizers`
    optimizers: list[torch.optim.Optimizer]
    watched: list[torch.Tensor]  # the DTensors among those, which count their own changes


def capture(state: Mapping[str, object], world: int, tables: TableCache | None = None) -> CapturedState:
    """`tables` is kept from one save to the next. It saves time, and changes nothing else."""
    live = Live(state)
    for _, obj in live.of_kind("stateful"):  # in one order on all ranks, since a `state_dict` may be collective
        live.state_of(obj)
    walk = Walk(live, tables=tables)
    trees = {name: walk.item(obj, name, 0) for name, obj in live.entries.items()}

    roles, watched = _roles(live, walk.leaves, world)
    return CapturedState(
        trees={name: trees[name] for name in live.names},
        leaves=walk.leaves,
        frozen=walk.frozen,
        synchronised=[role & _SYNCHRONISED != 0 for role in roles],
        stepped=[role & _STEPPED != 0 for role in roles],
        optimizers=[view.optimizer for view in live.optimizers.values()],
        watched=watched,
    )


def check_savable(live: Live) -> tuple[dict[str, Node], list[Leaf]]:
    """At resume: raise what the first save would, and note the values that the run starts from.

    Returns the trees and tensors of a dry run.
    """
    walk = Walk(live, dry_run=True)
    with live.generators_kept():
        trees = {name: walk.item(live.entries[name], name, 0) for name in live.names if name != RNG}
    return trees, walk.leaves


def check_optimizer_savable(state: Mapping[str, object], optimizer: torch.optim.Optimizer) -> None:
    """After its first step, when it has state: raise what a save would, if `state` saves this optimizer."""
    live = Live(state)
    stateful = live.of_kind("stateful")
    holders = [(path, obj) for path, obj in (*live.of_kind("optimizer"), *stateful) if obj is optimizer]
    with live.generators_kept():
        # Only another object's `state_dict` shows whether it saves this optimizer. That may be slow or collective.
        if not holders and not _is_savable(list(optimizer.state.values())):
            holders = [(path, obj) for path, obj in stateful if live.state_if_any(obj) is not None]
        for path, obj in holders:
            Walk(live).item(obj, path, 0)


def _is_savable(value: object) -> bool:
    try:
        Encoder().value(value, "")
    except UnsupportedValueError:
        return False
    return True


def _roles(live: Live, leaves: list[Leaf], world: int) -> tuple[list[int], list[torch.Tensor]]:
    """The flags of each leaf, and the DTensors that optimizers step."""
    synchronised = _synchronised_parameters(live, world)
    owned = {id(p): p for view in live.optimizers.values() for _, p in view.parameters.values()}
    # A state tensor is known by its identity, and a parameter by its memory, since `state_dict` gives a view of it.
    roles: dict[object, int] = {
        _memory(parameter): (key in synchronised) * _SYNCHRONISED | (key in owned) * _STEPPED
        for key, parameter in (synchronised | owned).items()
    }
    states: dict[int, list[dict[Any, Any]]] = {_STEPPED: [], _STEPPED | _SYNCHRONISED: []}
    for view in live.optimizers.values():
        for key, state in zip(map(id, view.inner.state), view.inner.state.values(), strict=True):
            if type(state) is dict and key in owned:
                states[(key in synchronised) * _SYNCHRONISED | _STEPPED].append(state)
    watched = _dtensors_among(owned.values())
    for role, each in states.items():
        values = list(chain.from_iterable(map(dict.values, each)))
        sharded = _dtensors_among(values)
        watched += sharded
        roles.update(zip(map(id, chain(values, map(internals.local_of, sharded))), repeat(role)))
    held = list(map(attrgetter("local"), leaves))
    by_identity = zip(map(roles.get, map(id, held)), held, strict=True)
    return [role or roles.get(_memory(tensor), 0) for role, tensor in by_identity], watched


def _dtensors_among(values: Collection[Any]) -> list[torch.Tensor]:
    kinds = set(filter(internals.is_dtensor_type, set(map(type, values))))
    return [value for value in values if type(value) in kinds] if kinds else []


def _memory(tensor: torch.Tensor) -> tuple[int, int] | None:
    if type(tensor) is not torch.Tensor and type(tensor) is not torch.nn.Parameter:
        if not is_dtensor(tensor) or is_wrapper(tensor):
            return None
        tensor = internals.local_of(tensor)
    return (tensor.data_ptr(), tensor.nbytes) if tensor.layout is torch.strided else None


def _synchronised_parameters(live: Live, world: int) -> dict[int, torch.Tensor]:
    return {
        id(parameter): parameter
        for view in live.views
        for path, ddp in view.ddp.items()
        if ddp.process_group.size() >= world
        for name, parameter in view.parameters.items()
        if parameter.requires_grad and name.startswith(path) and name[len(path) :] not in ddp.parameters_to_ignore
    }


class Walk(Encoder):
    """Encodes each object of one state with its adapter.

    A dry run only looks for what a save would refuse. It passes over the many ordinary tensors of modules and
    optimizers, so its trees for those are not the ones that are saved.
    """

    def __init__(self, live: Live, *, dry_run: bool = False, tables: TableCache | None = None) -> None:
        super().__init__()
        self.live = live
        self.dry_run = dry_run
        self.frozen: list[frozen.Share] = []
        self._tables = tables
        if tables:
            tables.begin_walk()

    def table(self, values: Mapping[str, Any], path: str) -> Node:
        """The state of a module or an optimizer, which is mostly the same many tensors at each save."""
        return self._tables.encode(self, values, path) if self._tables else self.items(values, path, 0, self.value)

    def item(self, obj: Any, path: str, depth: int) -> Node:
        kind, obj = classify(obj)
        if depth and type(obj) in CODECS:
            return self.value(obj, path, depth)
        if not self.in_state_dict or kind not in OBJECT_TAGS:
            return ADAPTERS[kind].encode(self, obj, path, depth)
        if depth >= MAX_DEPTH:
            raise too_deep(path)
        return ["inner", ADAPTERS[kind].encode(self, obj, path, depth)]

    def state_dict(self, state: Any, path: str, depth: int) -> Node:
        """What a stateful object returned. Objects in it, as a warm-up holds the next scheduler, are marked "inner"."""
        before, self.in_state_dict = self.in_state_dict, True
        node = self.item(state, path, depth + 1)
        self.in_state_dict = before
        return node
