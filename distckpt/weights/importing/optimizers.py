"""Match an optimizer's `state_dict` from someone's file with a live optimizer, by name if it can, else by position."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from distckpt.errors import StateMismatchError
from distckpt.state.lazy import LazyTensor
from distckpt.state.nodes import tensors_in
from distckpt.state.optimizers import MEMBERSHIP, OptimizerView, shape_of
from distckpt.state.subclasses import is_wrapper
from distckpt.state.tensors import is_dtensor
from distckpt.weights import entries, names
from distckpt.weights.match import like
from distckpt.weights.source import materialized

# In torch's own optimizers these have their parameter's shape, so they show up a match by position that is wrong.
_ELEMENTWISE = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum")


def plan_optimizer(view: OptimizerView, saved: Any) -> Callable[[], None]:
    """The function that installs `saved`, or a StateMismatchError."""
    if entries.is_flat_optimizer(saved):
        saved = _unflattened(view, saved)
    groups = saved.get("param_groups") if isinstance(saved, Mapping) else None
    if not isinstance(groups, list) or not all(isinstance(group, Mapping) and "params" in group for group in groups):
        raise StateMismatchError("the file's value is not an optimizer's state_dict")
    sizes, live_sizes = ([len(group["params"]) for group in each] for each in (groups, view.optimizer.param_groups))
    if sizes != live_sizes:
        raise StateMismatchError(f"the file has groups of {sizes} parameters, the optimizer of {live_sizes}")
    # Flags come and go with torch's versions. A number that is absent means another algorithm.
    numbers = [key for key, value in view.inner.defaults.items() if type(value) in (int, float, tuple)]
    if absent := [key for key in numbers if key not in groups[0]]:
        raise StateMismatchError(f"the file's optimizer has no {absent[0]!r}, so it is no {type(view.inner).__name__}")

    keys = _keys(view, groups)
    by_text = {str(key): value for key, value in saved.get("state", {}).items()}  # DCP turns positions into text
    states = {name: by_text.pop(str(key)) for name, key in keys.items() if str(key) in by_text}
    if stray := [key for key, state in by_text.items() if isinstance(state, Mapping) and state.keys() & _ELEMENTWISE]:
        raise StateMismatchError(f"the file has state for {stray[0]}, which is in none of its parameter groups")
    for name, state in states.items() if type(view.inner).__module__.startswith("torch.") else ():
        shape = tuple(shape_of(view.parameters[name][1]))
        for key in _ELEMENTWISE:
            if shape and isinstance(state.get(key), LazyTensor) and state[key].shape != shape:
                raise StateMismatchError(f"{key} of {name} is {state[key].shape} in the file, but must be {shape}")
    for name, state in states.items():
        wrappers = [path for path, tensor in tensors_in(state, name) if is_wrapper(tensor)]
        if wrappers and is_dtensor(view.parameters[name][1]):
            raise StateMismatchError(
                f"{wrappers[0]} is a tensor subclass in the file, which cannot be cut for a sharded parameter. "
                "Take the file over on an unsharded model, and save that"
            )

    def install() -> None:
        view.install(dict(enumerate(materialized(groups))), materialized(by_text))
        for name, state in states.items():
            index, parameter = view.parameters[name]
            if view.owns(parameter):
                view.inner.state[parameter] = _beside(state, parameter, view.inner.param_groups[index])
        # Here optimizers bring the state of older versions up to date, such as a step that was a plain number.
        view.inner.__setstate__({"state": view.inner.state, "param_groups": view.inner.param_groups})

    return install


def _unflattened(view: OptimizerView, flat: Mapping[str, Any]) -> dict[str, Any]:
    """A `state_dict` with the live groups. The flat form has settings for each parameter, of any optimizer."""
    settings: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in flat.items():
        if key.startswith("param_groups."):
            name, _, setting = key.removeprefix("param_groups.").rpartition(".")
            if setting not in MEMBERSHIP:
                settings[name][setting] = materialized(value)
    origins = names.aligned(settings, view.parameters)
    groups: list[dict[str, Any]] = [{"params": []} for _ in view.optimizer.param_groups]
    for name, (index, _) in view.parameters.items():
        if name not in origins:
            raise StateMismatchError(f"the file's optimizer has no parameter {name}. Is its model in the state too?")
        members = groups[index]["params"]
        if members and settings[origins[name]] != settings[members[0]]:
            raise StateMismatchError(f"{members[0]} and {name} are in one group here, but have other settings there")
        members.append(origins[name])
    for group, live in zip(groups, view.optimizer.param_groups, strict=True):
        group |= settings[group["params"][0]] if group["params"] else live

    wanted = {origins[name] for name in view.parameters}
    state: dict[str, Any] = {}
    for key, value in flat.items():
        parts = key.split(".")
        owners = (
            [end for end in range(2, len(parts)) if ".".join(parts[1:end]) in wanted] if parts[0] == "state" else []
        )
        if owners:
            node = state.setdefault(".".join(parts[1 : owners[-1]]), {})
            for part in parts[owners[-1] : -1]:  # some optimizers nest their state
                node = node.setdefault(part, {})
            node[parts[-1]] = value
    return {"state": state, "param_groups": groups}


def _keys(view: OptimizerView, groups: list[Any]) -> dict[str, Any]:
    """For each live parameter, its key in the file's `state`."""
    listed = [(index, key) for index, group in enumerate(groups) for key in group["params"]]
    labels = [label for group in groups for label in group.get("param_names", group["params"])]
    if len(labels) == len(listed) and all(isinstance(label, str) for label in labels):
        places, origins = dict(zip(labels, listed, strict=True)), names.aligned(labels, view.parameters)
        if origins.keys() == view.parameters.keys():
            if moved := [name for name, (index, _) in view.parameters.items() if places[origins[name]][0] != index]:
                raise StateMismatchError(f"{moved[0]} is in another parameter group in the file")
            return {name: places[origins[name]][1] for name in view.parameters}
        # Names may be relative to a sub-module, or the parameters' module may be no entry at all.
        for label, name in zip(labels, view.parameters, strict=True):
            bare = label.removeprefix("module.")
            if not (name.startswith("#") or name.endswith(bare) or bare.endswith(name)):
                raise StateMismatchError(f"the file has state for {label} where the optimizer has {name}")
    return {name: key for name, (_, key) in zip(view.parameters, listed, strict=True)}


def _beside(value: Any, parameter: torch.Tensor, group: Mapping[str, Any], key: object = None) -> Any:
    """On the parameter's device and sharded as it is, with the dtype that was saved."""
    if isinstance(value, LazyTensor):
        if key == "step" and not (group.get("capturable") or group.get("fused")):
            return value.read().clone()
        fits = value.shape and value.shape == shape_of(parameter)
        return like(parameter, value) if fits else value.read().to(parameter.device, copy=True)
    if isinstance(value, dict):
        return {key: _beside(item, parameter, group, key) for key, item in value.items()}
    return type(value)(_beside(item, parameter, group) for item in value) if type(value) in (list, tuple) else value
