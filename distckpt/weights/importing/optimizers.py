"""An optimizer's `state_dict` from someone's file, as a tree under the names that the live optimizer has."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import torch

from distckpt.errors import StateMismatchError
from distckpt.format.nodes import Node, OptimizerFields, optimizer_node
from distckpt.state.optim.optimizers import MEMBERSHIP, OptimizerView, settings_of, shape_of
from distckpt.tensors.holdings import is_sharded
from distckpt.tensors.lazy import LazyTensor
from distckpt.weights import entries, names
from distckpt.weights.importing.encoder import Encoded, FileEncoder
from distckpt.weights.source import materialized

# In torch's own optimizers these have their parameter's shape, so they show up a match by position that is wrong.
_ELEMENTWISE = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum")
# Arguments that come and go with torch's versions.
_FLAGS = {"foreach", "fused", "maximize", "capturable", "differentiable", "decoupled_weight_decay"}


def is_optimizer_state(saved: Any) -> bool:
    """Whether it has the shape that torch gives it, or that of DCP's flat form."""
    groups = saved.get("param_groups") if isinstance(saved, Mapping) else None
    is_listed = isinstance(groups, list) and all(isinstance(group, Mapping) and "params" in group for group in groups)
    return (is_listed and bool(groups)) or entries.is_flat_optimizer(saved)


class FileOptimizer:
    """A file's optimizer beside a live one. Parameters are paired by name if the file has names, else by position."""

    def __init__(self, view: OptimizerView, saved: Any, *, omits_frozen: bool) -> None:
        """With `omits_frozen`, a frozen parameter may be in only one of the two, as DeepSpeed drops those."""
        if not is_optimizer_state(saved):
            raise StateMismatchError("the file's value is not an optimizer's state_dict")
        self._view, self._omits_frozen = view, omits_frozen
        self._saved = _unflattened(view, saved) if entries.is_flat_optimizer(saved) else saved
        self.groups: list[Mapping[str, Any]] = self._saved["param_groups"]
        self._is_torchs = type(view.inner).__module__.startswith("torch.")

    def tree(self, encoder: FileEncoder, path: str) -> Node:
        view, all_states = self._view, entries.children(self._saved.get("state"))
        places = _places_of_trained(view, self.groups, all_states) if self._omits_frozen else _places(view, self.groups)
        keys = {str(key): key for key in all_states}  # DCP turns positions into text
        states = {name: all_states[keys.pop(str(key))] for name, (_, key) in places.items() if str(key) in keys}
        others = {key: all_states[key] for key in keys.values()}
        if stray := [key for key, state in others.items() if entries.children(state).keys() & _ELEMENTWISE]:
            raise StateMismatchError(f"the file has state for {stray[0]}, which is in none of its parameter groups")
        states = self._up_to_date(states)

        fields: OptimizerFields = {
            "class": self._class_name(),
            "groups": {
                f"{index}:": encoder.value(settings_of(group), f"{path}/groups/{index}")
                for index, group in enumerate(self.groups)
            },
            "params": {
                name: ["tuple", position, f"{index}:", *self._shape(name, states.get(name))]
                for position, (name, (index, _)) in enumerate(places.items())
            },
            "state": {name: self._state(encoder, name, state, f"{path}/{name}") for name, state in states.items()},
            "other_state": encoder.value(others, path),
        }
        if not view.is_plain:
            extra = {key: value for key, value in self._saved.items() if key not in ("state", "param_groups")}
            fields["extra"] = encoder.value(extra, f"{path}/extra")
        return optimizer_node(fields)

    def _class_name(self) -> str:
        """A file names no class. It counts as of the live one, unless its settings show that it is of another."""
        inner, group = self._view.inner, self.groups[0]
        ours = type(inner).__name__
        if self._is_torchs and "foreach" in group:  # so torch wrote it, and no optimizer of another library
            signatures = _torch_arguments()
            arguments = group.keys() & set().union(*signatures.values())
            alike = [name for name, signature in signatures.items() if signature == arguments]
            if alike and ours not in alike:
                return alike[0]
        if ours in ("Adam", "AdamW"):
            is_decoupled = ours == "AdamW" or bool(self._view.defaults.get("decoupled_weight_decay"))
            if group.get("decoupled_weight_decay", is_decoupled) != is_decoupled:
                return "Adam" if is_decoupled else "AdamW"
        numbers = [key for key, value in self._view.defaults.items() if type(value) in (int, float, tuple)]
        absent = [key for key in numbers if key not in group and self._view.is_plain]
        return f"different optimizer, with no {absent[0]!r}," if absent else ours

    def _shape(self, name: str, state: Any) -> tuple[int, ...]:
        """That of the parameter in the old run, as far as its state shows it."""
        shape = tuple(shape_of(self._view.parameters[name][1]))
        known = [entries.children(state).get(key) for key in _ELEMENTWISE if self._is_torchs and shape]
        return next((each.shape for each in known if isinstance(each, LazyTensor) and each.shape != shape), shape)

    def _state(self, encoder: FileEncoder, name: str, state: Any, path: str) -> Node:
        """A file says nothing of devices. Fused kernels also need the strides of the parameter as it is now."""
        parameter = self._view.parameters[name][1]
        if type(state) is not dict:
            return encoder.value(state, path)
        placed = dict(state)
        for key, value in state.items():
            if isinstance(value, LazyTensor) and key != "step":
                options: dict[str, Node] = {}
                if self._view.is_plain and not parameter.is_cpu:
                    options["device"] = parameter.device.type
                if value.shape and value.shape == shape_of(parameter) and not is_sharded(parameter):
                    options["strides"] = ["tuple", *parameter.stride()]
                placed[key] = Encoded(encoder.lazy(value, f"{path}/{key}", options))
        return encoder.value(placed, path)

    def _up_to_date(self, states: dict[str, Any]) -> dict[str, Any]:
        """Old torch kept the step as a number. `__setstate__` converts that, so it runs on a stand-in."""
        inner, parameters = self._view.inner, self._view.parameters
        old = [name for name, state in states.items() if type(entries.children(state).get("step")) in (int, float)]
        if not old or not self._view.is_plain or not inner.__setstate__.__module__.startswith("torch."):
            return states
        updated = {parameters[name][1]: dict(states[name]) for name in old}
        stand_in = object.__new__(type(inner))
        stand_in.__setstate__(
            {"defaults": dict(inner.defaults), "state": updated, "param_groups": list(map(dict, inner.param_groups))}
        )
        return states | {name: updated[parameters[name][1]] for name in old}


@cache
def _torch_arguments() -> dict[str, set[str]]:
    """The settings of each of torch's optimizers."""
    classes = {name: cls for name, cls in vars(torch.optim).items() if isinstance(cls, type)}
    return {name: set(inspect.signature(cls).parameters) - _FLAGS - {"params"} for name, cls in classes.items()}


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


def _places(view: OptimizerView, groups: list[Mapping[str, Any]]) -> dict[str, tuple[int, Any]]:
    """For each live parameter, its group in the file, and its key in the file's `state`."""
    listed = [(index, key) for index, group in enumerate(groups) for key in group["params"]]
    labels = [label for group in groups for label in group.get("param_names", group["params"])]
    has_names = len(labels) == len(listed) and all(isinstance(label, str) for label in labels)
    if has_names and (origins := names.aligned(labels, view.parameters)).keys() == view.parameters.keys():
        places = dict(zip(labels, listed, strict=True))
        return {name: places[origins[name]] for name in view.parameters}

    members = Counter(index for index, _ in view.parameters.values())  # a live group may list flat buffers
    sizes, live_sizes = [len(group["params"]) for group in groups], [members[i] for i in range(len(view.groups))]
    if sizes != live_sizes:
        raise StateMismatchError(f"the file has groups of {sizes} parameters, the optimizer of {live_sizes}")
    # Names may be relative to a sub-module, or the parameters' module may be no entry at all.
    for label, name in zip(labels, view.parameters, strict=True) if has_names else ():
        bare = label.removeprefix("module.")
        if not (name.startswith("#") or name.endswith(bare) or bare.endswith(name)):
            raise StateMismatchError(f"the file has state for {label} where the optimizer has {name}")
    return dict(zip(view.parameters, listed, strict=True))


def _places_of_trained(
    view: OptimizerView, groups: list[Mapping[str, Any]], with_state: Collection[Any]
) -> dict[str, tuple[int, Any]]:
    """Like `_places`. A frozen parameter that the file lacks has no key, and goes with the rest of its live group."""
    trained = [name for name, (_, each) in view.parameters.items() if each.requires_grad and all(shape_of(each))]
    listed = [(index, key) for index, group in enumerate(groups) for key in group["params"]]
    if all(isinstance(key, str) for _, key in listed):
        # ZeRO reorders a group's parameters, so their positions must never stand in for their names.
        by_key = {key: (index, key) for index, key in listed}
        places = {name: by_key[key] for name, key in names.aligned(by_key, view.parameters).items()}
        if absent := [name for name in trained if name not in places]:
            advice = " Is its model in the state too?" if absent[0].startswith("#") else ""
            raise StateMismatchError(f"the file's optimizer has no parameter {absent[0]}.{advice}")
        if spare := [name for name in places if name not in view.parameters]:
            raise StateMismatchError(f"the file's optimizer has {spare[0]}, which this one does not have")
    else:
        fitting = listed if len(listed) == len(trained) else [place for place in listed if place[1] in with_state]
        is_alike = [index for index, _ in fitting] == [view.parameters[name][0] for name in trained]
        if len(listed) == len(view.parameters) or not is_alike:
            return _places(view, groups)
        places = dict(zip(trained, fitting, strict=True))
    saved_group = {view.parameters[name][0]: index for name, (index, _) in places.items()}
    return {
        name: places.get(name) or (saved_group.get(index, min(index, len(groups) - 1)), None)
        for name, (index, _) in view.parameters.items()
    }
