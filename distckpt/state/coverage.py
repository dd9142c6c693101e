"""Find what trains but is in no entry, so that a resume would silently start it afresh."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from distckpt.state import internals
from distckpt.state.encode import Leaf
from distckpt.state.identity import storage_of
from distckpt.state.live import Live
from distckpt.state.nodes import attributes_of, tensors_in
from distckpt.state.optimizers import groups_of, shape_of
from distckpt.state.wording import abridged


def unsaved_state(live: Live, leaves: Sequence[Leaf]) -> list[str]:
    """A warning for each gap. `leaves` are the tensors that `check_savable` found."""
    optimizers = [
        (path, obj) for path, obj in (*live.of_kind("optimizer"), *live.of_kind("stateful")) if groups_of(obj)
    ]
    return [
        *_unsaved_parameters(live, optimizers, leaves),
        *_unsaved_inner_optimizers(live, optimizers),
        *_empty_modules(live),
    ]


def _unsaved_parameters(live: Live, optimizers: list[tuple[str, Any]], leaves: Sequence[Leaf]) -> Iterator[str]:
    held: set[object] | None = None
    for path, optimizer in optimizers:
        listed = enumerate(parameter for group in groups_of(optimizer) for parameter in group["params"])
        loose = {position: p for position, p in listed if p.requires_grad and not live.is_in_module(p)}
        if not loose:
            continue
        held = _held_storages(live, leaves) if held is None else held
        names = [f"#{at} of shape {tuple(shape_of(p))}" for at, p in loose.items() if storage_of(p) not in held]
        if names:
            yield (
                f"{path} trains parameters that no entry holds, so a resume starts them afresh: {abridged(names)}. "
                "Add their module, or the parameters themselves, to the state"
            )


def _held_storages(live: Live, leaves: Sequence[Leaf]) -> set[object]:
    held = [leaf.local for leaf in leaves]
    held += [tensor for view in live.views for _, tensor in tensors_in(view.state, "")]
    # A wrapper may return copies of its model's parameters.
    for _, obj in live.of_kind("stateful"):
        shapes = {shape_of(tensor) for _, tensor in tensors_in(live.state_if_any(obj), "")}
        for _, module in attributes_of(obj, nn.Module):
            held += [parameter for parameter in module.parameters() if shape_of(parameter) in shapes]
    return set(map(storage_of, held))


def _unsaved_inner_optimizers(live: Live, optimizers: list[tuple[str, Any]]) -> Iterator[str]:
    """An optimizer that wraps another, as SAM does, saves none of the other's state with torch's `state_dict`."""
    saved = {id(getattr(obj, "state", obj)) for _, obj in optimizers}
    for path, optimizer in optimizers:
        if getattr(type(optimizer), "state_dict", None) is not torch.optim.Optimizer.state_dict:
            continue
        for name, inner in attributes_of(optimizer, torch.optim.Optimizer):
            if id(inner.state) not in saved and not internals.has_state_dict_hooks(optimizer):
                yield (
                    f"{path}.{name} is an optimizer that no entry holds, so a resume starts it afresh. "
                    "Add it to the state as an entry of its own"
                )


def _empty_modules(live: Live) -> Iterator[str]:
    for path, module in live.of_kind("module"):
        view = live.view(module)
        # Torch's own layers keep nothing outside their state dict, so an empty one loses nothing.
        if view.state or all(type(each).__module__.startswith("torch.") for each in view.modules.values()):
            continue
        is_metric = any(name.startswith("torchmetrics.") for name in internals.lineage(type(view.module)))
        remedy = "Call persistent(True) on the metric" if is_metric else "Keep what it must remember in buffers"
        yield f"{path} saves nothing, so a resume starts it afresh: its state_dict() is empty. {remedy}"
