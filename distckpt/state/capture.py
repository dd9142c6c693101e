"""Walk the live state once: its plain values become text, and its tensors a list of references."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, repeat
from operator import attrgetter
from typing import Any

import torch

from distckpt.errors import UnsupportedValueError
from distckpt.format.geometry import Region
from distckpt.format.nodes import Node
from distckpt.format.script import ScriptRecord
from distckpt.state.live import Live
from distckpt.state.models import doubts, frozen
from distckpt.state.models.flat import FlatModuleView
from distckpt.state.optim.flat import FlatOptimizerView
from distckpt.state.outlines import Outlines
from distckpt.state.settings.script import script_records
from distckpt.state.walk import Walk
from distckpt.state.wrappers import Trainable
from distckpt.tensors import internals
from distckpt.tensors.holdings import local_of
from distckpt.tensors.identity import MemoryMap
from distckpt.values.encode import Encoder, Leaf
from distckpt.values.generators import RNG
from distckpt.values.nodes import attributes_of
from distckpt.values.tables import TableCache

_SYNCHRONISED, _STEPPED = 1, 2


@dataclass(frozen=True)
class CapturedState:
    """One rank's state at a save: its plain values as copies, and its tensors as references to live memory."""

    trees: dict[str, Node]  # by entry; shares nothing with the live state
    script: list[ScriptRecord]
    leaves: list[Leaf]
    tied_pieces: dict[str, str]  # see `TensorEncoder`
    frozen: list[frozen.Share]
    trainables: dict[str, Trainable]  # by path
    synchronised: list[bool]  # for each leaf: DDP keeps it equal on all ranks, so a sample shows whether it is
    stepped: list[bool]  # for each leaf: a parameter or the state of one of `optimizers`
    optimizers: list[torch.optim.Optimizer]
    watched: list[torch.Tensor]  # the DTensors among those, which count their own changes
    lacks_gradients: bool = False  # that an engine has summed for its next step


@dataclass(frozen=True)
class CaptureCache:
    """What one capture leaves for the next. It only saves time, and keeps nothing of the state alive."""

    outlines: Outlines = field(default_factory=Outlines)
    tables: TableCache = field(default_factory=TableCache)


def capture(
    state: Mapping[str, object],
    world: int,
    cache: CaptureCache | None = None,
    *,
    quick: bool = False,
    overlap: bool = True,
) -> CapturedState:
    """`quick` is for snapshots. Without `overlap`, nobody asks which leaves are `stepped`."""
    if cache:
        cache.outlines.begin_walk()
    live = Live(state, cache.outlines.view) if cache else Live(state)
    for _, obj in live.of_kind("stateful"):  # in one order on all ranks, since a `state_dict` may be collective
        live.state_of(obj)
    doubts.settle(_models_in(live))
    walk = Walk(live, tables=cache.tables if cache else None, quick=quick)
    trees = {name: walk.item(obj, name, 0) for name, obj in live.entries.items()}

    synchronised = _synchronised_parameters(live, world)
    roles, watched = (
        _roles(live, walk.leaves, synchronised) if overlap or synchronised else ([0] * len(walk.leaves), [])
    )
    return CapturedState(
        trees={name: trees[name] for name in live.names},
        script=script_records(live, trees),
        leaves=walk.leaves,
        tied_pieces=walk.tied_pieces,
        frozen=walk.frozen,
        trainables=walk.trainables,
        synchronised=[role & _SYNCHRONISED != 0 for role in roles],
        stepped=[role & _STEPPED != 0 for role in roles],
        optimizers=[view.optimizer for view in live.optimizers.values()],
        watched=watched,
        lacks_gradients=any(view.model.is_accumulating() for view in live.views if isinstance(view, FlatModuleView)),
    )


def check_savable(live: Live) -> None:
    """At resume: raise what the first save would, and note the values that the run starts from."""
    walk = Walk(live, dry_run=True)
    with live.generators_kept():
        for name in (name for name in live.names if name != RNG):
            walk.item(live.entries[name], name, 0)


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


def _models_in(live: Live) -> Iterator[torch.nn.Module]:
    yield from (view.module for view in live.views)
    for _, obj in live.of_kind("stateful"):
        yield from (module for _, module in attributes_of(obj, torch.nn.Module))


def _is_savable(value: object) -> bool:
    try:
        Encoder().value(value, "")
    except UnsupportedValueError:
        return False
    return True


def _roles(
    live: Live, leaves: list[Leaf], synchronised: dict[int, torch.Tensor]
) -> tuple[list[int], list[torch.Tensor]]:
    """The flags of each leaf, and the DTensors that optimizers step."""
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
    found = [role or roles.get(_memory(tensor), 0) for role, tensor in by_identity]
    if unknown := [i for i, role in enumerate(found) if not role and isinstance(leaves[i].sharding, Region)]:
        moments = (value for each in states.values() for state in each for value in state.values())
        views = (view for view in live.optimizers.values() if isinstance(view, FlatOptimizerView))
        written = chain(owned.values(), moments, *(view.flat_moments() for view in views))
        tensors = (local_of(each) for each in written if isinstance(each, torch.Tensor))
        flat = MemoryMap((tensor, _STEPPED) for tensor in tensors if _memory(tensor))
        for index in unknown:
            found[index] = flat.label_around(held[index]) or 0
    return found, watched


def _dtensors_among(values: Collection[Any]) -> list[torch.Tensor]:
    kinds = set(filter(internals.is_dtensor_type, set(map(type, values))))
    return [value for value in values if type(value) in kinds] if kinds else []


def _memory(tensor: torch.Tensor) -> tuple[int, int] | None:
    tensor = local_of(tensor)
    if type(tensor) is not torch.Tensor and type(tensor) is not torch.nn.Parameter:
        return None
    return (tensor.data_ptr(), tensor.nbytes) if tensor.layout is torch.strided else None


def _synchronised_parameters(live: Live, world: int) -> dict[int, torch.Tensor]:
    """Those that change only by gradients that DDP has averaged over all ranks."""
    found: dict[int, torch.Tensor] = {
        id(parameter): parameter
        for view in live.views
        for path, ddp in view.ddp.items()
        if ddp.process_group.size() >= world
        for name, parameter in view.parameters.items()
        if parameter.requires_grad and name.startswith(path) and name[len(path) :] not in ddp.parameters_to_ignore
    }
    for module in (module for view in live.views if view.ddp for module in view.modules.values()):
        # Its forward pass rescales the rows that this rank looks up.
        if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.max_norm is not None:
            for parameter in module.parameters():
                found.pop(id(parameter), None)
    return found
