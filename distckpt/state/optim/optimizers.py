"""An optimizer's settings and state, by the names of its parameters."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from xxhash import xxh32_hexdigest

from distckpt.errors import UnsupportedValueError
from distckpt.format.nodes import Node
from distckpt.libraries import deepspeed
from distckpt.tensors import fsdp1_internals, internals
from distckpt.values.encode import Encoder

# Which parameters a group holds is the program's choice, not a setting to restore.
MEMBERSHIP = ("params", "param_names")
NameOf = Callable[[torch.Tensor], tuple[str, str] | None]  # gives its module's path in the state, and its name there


def is_plain_optimizer(obj: object) -> bool:
    """Whether all of its state is in `state` and `param_groups`. Any other is saved through its `state_dict`."""
    if not isinstance(obj, torch.optim.Optimizer):
        return False
    kind, base = type(obj), torch.optim.Optimizer
    loads_plainly = kind.load_state_dict is base.load_state_dict or deepspeed.loads_without_casting(kind)
    inherits = kind.state_dict is base.state_dict and loads_plainly
    return internals.ZERO in internals.lineage(kind) or (inherits and not internals.has_state_dict_hooks(obj))


def groups_of(obj: object) -> list[dict[str, Any]]:
    """The parameter groups of an optimizer or of a wrapper that acts as one. Empty for anything else."""
    groups = getattr(obj, "param_groups", None)
    if type(groups) is list and all(isinstance(group, dict) and "params" in group for group in groups):
        return groups
    return []


def optimizer_in(obj: object) -> Any:
    """`obj` if it acts as an optimizer, or else the only optimizer among its attributes, or None."""
    if groups_of(obj):
        return obj
    found = [value for value in getattr(obj, "__dict__", {}).values() if isinstance(value, torch.optim.Optimizer)]
    return found[0] if len(found) == 1 else None


def has_torch_shape(optimizer: object, state: Any) -> bool:
    """Whether `state` lists the optimizer's parameters by position, as `Optimizer.state_dict` does."""
    if type(state) is not dict or not isinstance(state.get("state"), dict):
        return False
    groups = state.get("param_groups")
    if type(groups) is not list or not all(type(each) is dict and type(each.get("params")) is list for each in groups):
        return False
    positions = [position for group in groups for position in group["params"]]
    sizes, live_sizes = ([len(group["params"]) for group in each] for each in (groups, groups_of(optimizer)))
    return sizes == live_sizes and all(type(position) is int for position in positions)


class OptimizerView:
    """One look at an optimizer whose state is all in `state` and `param_groups`."""

    is_plain = True

    def __init__(self, optimizer: Any, name_of: NameOf) -> None:
        self.optimizer = self.inner = optimizer  # `inner` holds the state
        if self.is_plain and internals.ZERO in internals.lineage(type(optimizer)):
            if internals.steps_inside_ddp(optimizer):
                raise UnsupportedValueError("ZeroRedundancyOptimizer with overlap_with_ddp=True is not supported")
            self.inner = optimizer.optim
            if not is_plain_optimizer(self.inner):
                raise UnsupportedValueError(
                    f"{type(self.inner).__name__} has its own state_dict, so ZeRO cannot save it"
                )
        self.groups: list[dict[str, Any]] = optimizer.param_groups
        self.defaults: dict[str, Any] = getattr(self.inner, "defaults", {})
        self.extra: dict[str, Any] = {}  # what `state_dict` has beside "state" and "param_groups"

        listed = self._listed()
        known = [name_of(parameter) for _, parameter in listed]
        if any(fsdp1_internals.is_flattened(each) for (_, each), name in zip(listed, known, strict=True) if not name):
            raise UnsupportedValueError(fsdp1_internals.WITHOUT_WRAPPER)
        keys = [name[1] if name else f"#{position}" for position, name in enumerate(known)]
        if len(set(keys)) < len(keys):  # several modules with a name in common
            keys = [f"{name[0]}/{name[1]}" if name else key for name, key in zip(known, keys, strict=True)]
        self.parameters: dict[str, tuple[int, torch.Tensor]] = dict(zip(keys, listed, strict=True))  # with its group
        self._own = {id(parameter) for group in self.inner.param_groups for parameter in group["params"]}

    def owns(self, parameter: torch.Tensor) -> bool:
        """Whether this rank keeps the parameter's state. Under ZeRO only one does."""
        return id(parameter) in self._own

    def state_of(self, parameter: torch.Tensor) -> Any:
        return self.inner.state.get(parameter)

    def split_state(self, path: str) -> tuple[dict[str, Any], dict[Any, Any]]:
        """The state of the parameters, by name, and the state under keys that are not parameters."""
        states = {id(key): value for key, value in self.inner.state.items()}
        other = {key: value for key, value in self.inner.state.items() if not isinstance(key, torch.Tensor)}
        state = {key: states[id(p)] for key, (_, p) in self.parameters.items() if id(p) in states}
        if len(state) + len(other) < len(states) and self._has_stray_state():
            raise UnsupportedValueError(
                f"{path} has state for a tensor that is in none of its groups: delete that state"
            )
        return state, other

    def encode_groups(self, encoder: Encoder, path: str) -> dict[str, Node]:
        """Labelled by position and content, since the first groups of two pipeline stages need not be alike."""
        nodes = [encoder.value(settings_of(group), f"{path}/groups/{index}") for index, group in enumerate(self.groups)]
        return {f"{index}:{xxh32_hexdigest(ascii(node).encode())}": node for index, node in enumerate(nodes)}

    def install(
        self, settings: Mapping[int, Mapping[str, Any]], state: Mapping[Any, Any], extra: Mapping[str, Any] = {}
    ) -> None:
        """Replace settings, by group, and all state, by parameter. Unlike `load_state_dict`, this casts nothing."""
        for index, saved in settings.items():
            for optimizer in (self.optimizer, self.inner):
                optimizer.param_groups[index].update(settings_of(saved))
        self.inner.state.clear()
        self.inner.state.update({k: v for k, v in state.items() if not isinstance(k, torch.Tensor) or self.owns(k)})

    def gradient_holders(self) -> dict[str, torch.Tensor]:
        """The parameters whose `.grad` is what an accumulation has summed."""
        return {name: parameter for name, (_, parameter) in self.parameters.items()}

    def _listed(self) -> list[tuple[int, torch.Tensor]]:
        return [(index, p) for index, group in enumerate(self.optimizer.param_groups) for p in group["params"]]

    def _has_stray_state(self) -> bool:
        return any(isinstance(k, torch.Tensor) and not self.owns(k) and len(v) for k, v in self.inner.state.items())


class StateDictView(OptimizerView):
    """One look at an optimizer with its own `state_dict`, in torch's shape. Goes only through its own two methods."""

    is_plain = False

    def __init__(self, owner: Any, name_of: NameOf, state_dict: dict[str, Any] | None) -> None:
        """`owner` has the two methods, and is the optimizer or holds it. `state_dict` is None if it has none yet."""
        optimizer = optimizer_in(owner)
        super().__init__(optimizer, name_of)
        self._owner = owner
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        positions = list(range(len(parameters)))
        self._state: dict[Any, Any] = {}
        if state_dict is not None:
            self.groups, self._state = state_dict["param_groups"], state_dict["state"]
            self.extra = {key: value for key, value in state_dict.items() if key not in ("state", "param_groups")}
            positions = [position for group in self.groups for position in group["params"]]
        self._positions = dict(zip(map(id, parameters), positions, strict=True))

    def state_of(self, parameter: torch.Tensor) -> Any:
        return self._state.get(self._positions[id(parameter)])

    def split_state(self, path: str) -> tuple[dict[str, Any], dict[Any, Any]]:
        names = {self._positions[id(parameter)]: name for name, (_, parameter) in self.parameters.items()}
        state = {name: self._state[position] for position, name in names.items() if position in self._state}
        return state, {key: value for key, value in self._state.items() if key not in names}

    def install(
        self, settings: Mapping[int, Mapping[str, Any]], state: Mapping[Any, Any], extra: Mapping[str, Any] = {}
    ) -> None:
        groups = [
            {**group, **settings.get(index, {}), "params": [self._positions[id(p)] for p in live["params"]]}
            for index, (group, live) in enumerate(zip(self.groups, self.optimizer.param_groups, strict=True))
        ]
        by_position = {self._positions.get(id(key), key): value for key, value in state.items()}
        self._owner.load_state_dict({"state": by_position, "param_groups": groups, **extra})


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in MEMBERSHIP}


def shape_of(parameter: torch.Tensor) -> tuple[int, ...]:
    return () if torch.nn.parameter.is_lazy(parameter) else parameter.shape
