"""A model that was built on the meta device, and what `to_empty` leaves undone.

It gives non-persistent buffers, such as a rotary embedding's frequencies, memory but no values, and no checkpoint holds
those. It also unties tied weights. Both would go unnoticed, so a checkpoint keeps enough to notice them.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from distckpt.errors import StateMismatchError
from distckpt.format.trees import Node
from distckpt.state import internals
from distckpt.state.identity import place_of
from distckpt.state.modules import ModuleView
from distckpt.state.nodes import attributes_of, children_of, dense_name, items_of, tensors_in
from distckpt.state.targets import Targets
from distckpt.state.wording import abridged

_GIVE_MEMORY = "build the model with real memory, or call to_empty()"
_SAMPLES = 1024
_TOLERANCE = 0.02  # another device or dtype computes other last bits


@dataclass
class _Seen:
    """A non-persistent buffer as it was first seen. One that has changed since is scratch space, not a constant."""

    version: int
    magnitude: torch.Tensor | None = None


_seen: Any = WeakIdKeyDictionary()


def advice(view: ModuleView) -> str:
    """How to give this model memory."""
    undone = []
    if buffers := list(_non_persistent_buffers(view)):
        undone.append(f"initialise the non-persistent buffers, which no checkpoint holds ({abridged(buffers)})")
    first_names: dict[int, str] = {}
    ties = [(name, first_names.setdefault(id(parameter), name)) for name, parameter in view.parameters.items()]
    if tied := [f"{name} to {first}" for name, first in ties if name != first]:
        undone.append(f"tie the weights again ({abridged(tied)})")
    return f"{_GIVE_MEMORY} and then {' and '.join(undone)}" if undone else _GIVE_MEMORY


def problem_of(view: ModuleView, saved: dict[str, Node], path: str) -> str | None:
    """The mismatch, if saved tensors have no memory to go to."""
    names = [
        f"{path}/{name}"
        for name, value in view.state.items()
        if isinstance(value, torch.Tensor) and value.is_meta and dense_name(saved.get(name))
        if not view.sizes_itself(name)
    ]
    return _on_meta(names, advice(view)) if names else None


def load_into(obj: Any, current: Any, saved: Any, path: str) -> None:
    """Call `load_state_dict` of an object whose state is `current`, and raise if it copied values into meta tensors.

    That cannot be known before, since it may assign them instead.
    """
    empty = {name for name, tensor in tensors_in(current, path) if tensor.is_meta}
    given = {name for name, tensor in tensors_in(saved, path) if name in empty and not tensor.is_meta} if empty else ()
    obj.load_state_dict(saved)
    if not given:
        return
    if lost := [name for name, tensor in tensors_in(obj.state_dict(), path) if name in given and tensor.is_meta]:
        modules = [module for _, module in attributes_of(obj, torch.nn.Module)]
        raise StateMismatchError(_on_meta(lost, advice(ModuleView(modules[0])) if modules else _GIVE_MEMORY))


def _on_meta(names: list[str], remedy: str) -> str:
    return f"{abridged(names)} {'is' if len(names) == 1 else 'are'} on the meta device: {remedy}"


def watch_constants(view: ModuleView) -> dict[str, torch.Tensor]:
    """The non-persistent buffers that have not changed since they were first seen."""
    constants = {}
    for name, buffer in _non_persistent_buffers(view).items():
        if type(buffer) is torch.Tensor and buffer.layout is torch.strided and not buffer.is_meta and buffer.numel():
            version = internals.version_of(buffer)
            if _seen.setdefault(buffer, _Seen(version)).version == version:
                constants[name] = buffer
    return constants


def summarize_constants(view: ModuleView) -> dict[str, tuple[int, torch.Tensor]]:
    """For each constant, its size and the mean magnitude of a sample. Measured once, so a save waits for no device.

    The magnitude is a tensor, since a plain value that differs between ranks makes each save its whole tree.
    """
    summaries = {}
    for name, buffer in watch_constants(view).items():
        seen = _seen[buffer]
        if seen.magnitude is None:
            seen.magnitude = _magnitude(buffer)
        if math.isfinite(seen.magnitude):
            summaries[name] = buffer.numel(), seen.magnitude
    return summaries


def warnings_for(view: ModuleView, nodes: dict[str, Node], magnitudes: dict[str, torch.Tensor], path: str) -> list[str]:
    """For a module that has been loaded from `nodes`. `magnitudes` are the saved ones of its constants."""
    warnings = []
    if names := _changed_constants(view, magnitudes):
        warnings.append(
            f"{path}: the non-persistent buffers {abridged(names)} had other values when it was saved, and no "
            "checkpoint holds them. After to_empty() they are uninitialised: compute them again"
        )
    return warnings + _untied(view.parameters, nodes, path)


def warnings_for_wrapper(obj: object, pairs: list[tuple[torch.Tensor, Node]], path: str) -> list[str]:
    """For an object that holds modules. `pairs` are the tensors of its state, each with its saved node."""
    held = [item for _, module in attributes_of(obj, torch.nn.Module) for item in module.named_parameters()]
    saved = {place_of(live): node for live, node in pairs} if held else {}
    nodes = {name: saved.get(place_of(parameter)) for name, parameter in held}
    return _untied(dict(held), nodes, path)


def saved_magnitudes(view: ModuleView, summaries: Node, targets: Targets) -> dict[str, Node]:
    """Those that can be compared: the buffer is here with the same size, and the value is not another rank's."""
    found, saved = {}, items_of(summaries) or {}
    for name, buffer in watch_constants(view).items():
        summary = children_of(saved.get(name))
        stored = dense_name(summary.get(1))
        if stored and summary.get(0) == buffer.numel() and not targets.is_ambiguous(stored):
            found[name] = summary[1]
    return found


def _changed_constants(view: ModuleView, magnitudes: dict[str, torch.Tensor]) -> list[str]:
    return [
        name
        for name, buffer in watch_constants(view).items()
        if name in magnitudes and not math.isclose(magnitudes[name], _magnitude(buffer), rel_tol=_TOLERANCE)
    ]


def _untied(parameters: Mapping[str, torch.Tensor], nodes: dict[str, Node], path: str) -> list[str]:
    first_names: dict[str, str] = {}
    pairs = []
    for name, parameter in parameters.items():
        if stored := dense_name(nodes.get(name)):
            first = first_names.setdefault(stored, name)
            if first != name and place_of(parameters[first]) != place_of(parameter):
                pairs.append(f"{first} and {name}")
    if not pairs:
        return []
    return [
        f"{path}: {abridged(pairs)} were tied when it was saved, but are not here, so they will train apart. "
        "to_empty() unties weights: tie them again before the optimizer is made"
    ]


def _non_persistent_buffers(view: ModuleView) -> dict[str, torch.Tensor]:
    return {
        f"{path}{name}": buffer
        for path, module in view.modules.items()
        for name, buffer in internals.non_persistent_buffers(module)
    }


def _magnitude(buffer: torch.Tensor) -> torch.Tensor:
    flat = buffer.detach().reshape(-1)
    sample = flat[:: len(flat) // _SAMPLES | 1].cpu()
    return (sample.abs() if sample.is_complex() else sample).double().abs().mean()
