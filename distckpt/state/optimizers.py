"""An optimizer's settings and state, by the names of its parameters."""

from collections.abc import Mapping
from typing import Any

import torch
from xxhash import xxh32_hexdigest

from distckpt.errors import UnsupportedValueError
from distckpt.state import internals
from distckpt.state.encode import Encoder, Node

# Which parameters a group holds is the program's choice, not a setting to restore.
MEMBERSHIP = ("params", "param_names")
Names = Mapping[int, tuple[str, str]]  # id of a parameter -> (its module's path in the state, its name there)


def is_plain_optimizer(obj: object) -> bool:
    """Whether all of its state is in `state` and `param_groups`. Any other is saved through its `state_dict`."""
    if not isinstance(obj, torch.optim.Optimizer):
        return False
    kind, base = type(obj), torch.optim.Optimizer
    inherits = kind.state_dict is base.state_dict and kind.load_state_dict is base.load_state_dict
    return internals.ZERO in internals.lineage(kind) or (inherits and not internals.has_state_dict_hooks(obj))


class OptimizerView:
    def __init__(self, optimizer: Any, names: Names) -> None:
        self.optimizer = self.inner = optimizer  # `inner` holds the state
        if internals.ZERO in internals.lineage(type(optimizer)):
            if internals.steps_inside_ddp(optimizer):
                raise UnsupportedValueError("ZeroRedundancyOptimizer with overlap_with_ddp=True is not supported")
            self.inner = optimizer.optim
        if not is_plain_optimizer(self.inner):
            raise UnsupportedValueError(f"{type(self.inner).__name__} has its own state_dict, so ZeRO cannot save it")
        listed = [(index, p) for index, group in enumerate(optimizer.param_groups) for p in group["params"]]
        if listed and internals.is_fsdp1_parameter(listed[0][1]):
            raise UnsupportedValueError(internals.FSDP1_REFUSAL)
        known = [names.get(id(parameter)) for _, parameter in listed]
        keys = [name[1] if name else f"#{position}" for position, name in enumerate(known)]
        if len(set(keys)) < len(keys):  # several modules with a name in common
            keys = [f"{name[0]}/{name[1]}" if name else key for name, key in zip(known, keys, strict=True)]
        self.parameters: dict[str, tuple[int, torch.Tensor]] = dict(zip(keys, listed, strict=True))  # with its group
        self._own = {id(parameter) for group in self.inner.param_groups for parameter in group["params"]}

    def owns(self, parameter: torch.Tensor) -> bool:
        """Whether this rank keeps the parameter's state. Under ZeRO only one does."""
        return id(parameter) in self._own

    def encode(self, encoder: Encoder, path: str) -> Node:
        states = {id(key): value for key, value in self.inner.state.items()}
        other = {key: value for key, value in self.inner.state.items() if not isinstance(key, torch.Tensor)}
        state = {key: states[id(p)] for key, (_, p) in self.parameters.items() if id(p) in states}
        if len(state) + len(other) < len(states) and self._has_stray_state():
            raise UnsupportedValueError(
                f"{path} has state for a tensor that is in none of its groups: delete that state"
            )
        groups = self.encode_groups(encoder, path)
        labels = list(groups)
        fields = {
            "class": type(self.inner).__name__,
            "groups": groups,
            "params": {
                key: ["tuple", position, labels[group], *shape_of(parameter)]
                for position, (key, (group, parameter)) in enumerate(self.parameters.items())
                if id(parameter) in self._own
            },
            "state": encoder.value(state, path),
            "other_state": encoder.value(other, path),
        }
        return ["optimizer", fields]

    def encode_groups(self, encoder: Encoder, path: str) -> dict[str, Node]:
        """Labelled by position and content, since the first groups of two pipeline stages need not be alike."""
        nodes = [
            encoder.value({key: group[key] for key in group if key not in MEMBERSHIP}, f"{path}/groups/{index}")
            for index, group in enumerate(self.optimizer.param_groups)
        ]
        return {f"{index}:{xxh32_hexdigest(ascii(node).encode())}": node for index, node in enumerate(nodes)}

    def _has_stray_state(self) -> bool:
        return any(isinstance(k, torch.Tensor) and not self.owns(k) and len(v) for k, v in self.inner.state.items())

    def install(self, settings: Mapping[int, Mapping[str, Any]], state: Mapping[Any, Any]) -> None:
        """Replace settings, by group, and all state, by parameter. Unlike `load_state_dict`, this casts nothing."""
        for index, saved in settings.items():
            for optimizer in (self.optimizer, self.inner):
                optimizer.param_groups[index].update({key: saved[key] for key in saved if key not in MEMBERSHIP})
        self.inner.state.clear()
        self.inner.state.update({k: v for k, v in state.items() if not isinstance(k, torch.Tensor) or self.owns(k)})


def shape_of(parameter: torch.Tensor) -> tuple[int, ...]:
    return () if torch.nn.parameter.is_lazy(parameter) else parameter.shape
