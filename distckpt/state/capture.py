"""Walk the live state once: its plain values become text, and its tensors a list of references."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.swa_utils import SWALR
from torch.utils.data import DataLoader

from distckpt.errors import UnsupportedValueError
from distckpt.state import frozen, internals
from distckpt.state.encode import CODECS, Encoder, Leaf, Node
from distckpt.state.generators import RNG
from distckpt.state.live import Live, classify
from distckpt.state.tensors import is_dtensor
from distckpt.state.wrappers import Trainable

_SYNCHRONISED, _STEPPED = 1, 2


@dataclass(frozen=True)
class Snapshot:
    trees: dict[str, Node]  # by entry; shares nothing with the live state
    leaves: list[Leaf]
    frozen: list[frozen.Share]
    synchronised: list[bool]  # for each leaf: DDP keeps it equal on all ranks, so a sample shows whether it is
    stepped: list[bool]  # for each leaf: a parameter or the state of one of `optimizers`
    optimizers: list[torch.optim.Optimizer]
    watched: list[torch.Tensor]  # the DTensors among those, which count their own changes


def capture(state: Mapping[str, object], world: int) -> Snapshot:
    live = Live(state)
    walk = _Walk(live)
    trees = {name: walk.item(obj, name, 0) for name, obj in live.entries.items()}

    synchronised = _synchronised_parameters(live, world)
    owned = {id(p): p for view in live.optimizers.values() for _, p in view.parameters.values()}
    # A state tensor is known by its identity, and a parameter by its memory, since `state_dict` gives a view of it.
    roles: dict[object, int] = {
        _memory(parameter): (key in synchronised) * _SYNCHRONISED | (key in owned) * _STEPPED
        for key, parameter in (synchronised | owned).items()
    }
    watched = [parameter for parameter in owned.values() if is_dtensor(parameter)]
    for view in live.optimizers.values():
        for parameter, values in view.inner.state.items():
            role = (id(parameter) in synchronised) * _SYNCHRONISED | _STEPPED
            for value in values.values() if type(values) is dict and id(parameter) in owned else ():
                if type(value) is not torch.Tensor and is_dtensor(value):
                    watched.append(value)
                    value = internals.local_of(value)
                roles[id(value)] = role
    found = [roles.get(id(leaf.local)) or roles.get(_memory(leaf.local), 0) for leaf in walk.leaves]
    return Snapshot(
        trees={name: trees[name] for name in live.names},
        leaves=walk.leaves,
        frozen=walk.frozen,
        synchronised=[bool(role & _SYNCHRONISED) for role in found],
        stepped=[bool(role & _STEPPED) for role in found],
        optimizers=[view.optimizer for view in live.optimizers.values()],
        watched=watched,
    )


def rehearse(live: Live) -> None:
    """At resume: raise what the first save would, and note the values that a `Trainable` starts from."""
    walk, generators = _Rehearsal(live), [(each, each.get()) for each in live.entries[RNG].values()]
    try:
        for name in live.names[:-1]:
            walk.item(live.entries[name], name, 0)
    finally:
        for generator, state in generators:
            generator.set(state)


def _memory(tensor: torch.Tensor) -> tuple[int, int] | None:
    if type(tensor) is not torch.Tensor and type(tensor) is not torch.nn.Parameter:
        if not is_dtensor(tensor):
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


class _Walk(Encoder):
    def __init__(self, live: Live) -> None:
        super().__init__()
        self.live = live
        self.frozen: list[frozen.Share] = []

    def item(self, obj: Any, path: str, depth: int) -> Node:
        kind, obj = classify(obj)
        if depth and type(obj) in CODECS:
            return self.value(obj, path, depth)
        if kind == "per_rank":
            before, self.per_rank = self.per_rank, True
            node = ["per_rank", self.item(obj.obj, path, depth)]
            self.per_rank = before
            return node
        if kind == "module":
            return self._module(obj, path)
        if kind == "optimizer":
            return self._optimizer(obj, path)
        if kind == "stateful":
            return ["stateful", self.value(self._state_of(obj), path, depth)]
        if kind == "generator":
            return obj.encode(self, path)
        if kind in ("dict", "list"):
            try:
                if (node := self.container(obj, path, depth, self.item)) is not None:
                    return node
            except UnsupportedValueError:
                if depth or not hasattr(obj, "default_factory"):
                    raise
            if not depth:  # restored in place, so its own type need not be saved
                return self.item(dict(obj) if kind == "dict" else list(obj), path, depth)
        return self.value(obj, path, depth)

    def _optimizer(self, optimizer: Any, path: str) -> Node:
        return self.live.optimizers[id(optimizer)].encode(self, path)

    def _state_of(self, obj: Any) -> Any:
        state = obj.state_dict()
        if isinstance(obj, SWALR):  # older torch includes a function, which the constructor chooses anyway
            return {key: value for key, value in state.items() if key != "anneal_func"}
        return state

    def _details(self, details: Any, path: str, depth: int) -> Node:
        """Of one submodule. Nearly always just its version, and a large model has thousands."""
        if len(details) == 1 and type(version := details.get("version")) is int and 0 <= version < 2**63:
            return {"version": version}
        return self.value(dict(details), path, depth)

    def _module(self, module: Any, path: str) -> Node:
        view = self.live.view(module)
        state = view.state
        if isinstance(module, Trainable):
            left_out = frozen.left_out(module, view)
            self.frozen += frozen.measured_shares(module.frozen, left_out, path)
            state = {name: value for name, value in state.items() if name not in left_out}
        fields = {
            "state": self.items(state, path, 0, self.value),
            "metadata": self.items(view.metadata, path, 0, self._details),
            "ddp": {path: ["list", *sorted(ddp.parameters_to_ignore)] for path, ddp in view.ddp.items()},
        }
        return ["module", fields]


class _Rehearsal(_Walk):
    """Passes over the many ordinary tensors of modules and optimizers."""

    def _optimizer(self, optimizer: Any, path: str) -> Node:
        return self.live.optimizers[id(optimizer)].encode_groups(self, path)

    def _state_of(self, obj: Any) -> Any:
        with suppress(Exception):  # some objects have no state before their first use
            return None if isinstance(obj, DataLoader) else super()._state_of(obj)  # a loader would start its workers

    def _module(self, module: Any, path: str) -> Node:
        view = self.live.view(module)
        if isinstance(module, Trainable):
            frozen.left_out(module, view, rebase=True)
        unusual = {name: v for name, v in view.state.items() if type(v) is not torch.Tensor and not is_dtensor(v)}
        return self.items(unusual, path, 0, self.value)
