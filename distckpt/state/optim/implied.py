"""State that trains although no entry's `state_dict` has it. It is saved with its optimizer, or the save is refused."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from distckpt.errors import UnsupportedValueError
from distckpt.format.nodes import is_flat
from distckpt.state.live import Live
from distckpt.state.optim.optimizers import OptimizerView, groups_of, shape_of
from distckpt.tensors import internals
from distckpt.tensors.holdings import lists_its_pieces, pieces_of
from distckpt.tensors.identity import storage_of
from distckpt.values.nodes import attributes_of, live_children, tensors_in
from distckpt.values.objects import held_by

_FEW = 16  # floats in a list, such as `betas`, that are not taken for moments


def is_nameless(key: str) -> bool:
    """Of a key in `OptimizerView.parameters`: no module of the state has that parameter."""
    return key.startswith("#")


def loose_parameters(live: Live, view: OptimizerView) -> dict[str, torch.Tensor]:
    """Those that train and that only the optimizer holds, such as a temperature."""
    loose = {
        key: parameter
        for key, (_, parameter) in view.parameters.items()
        if is_nameless(key) and (parameter.requires_grad or view.state_of(parameter))
        if not nn.parameter.is_lazy(parameter)
    }
    return _in_no_entry(live, loose)


def loose_in_wrapper(live: Live, optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
    """The same for an optimizer inside a stateful object. What such an object saves of its models is its own choice."""
    modules = [module for _, obj in live.of_kind("stateful") for _, module in attributes_of(obj, nn.Module)]
    in_models = {id(parameter) for module in modules for parameter in module.parameters()}
    loose = {
        f"#{position}": parameter
        for position, parameter in enumerate(each for group in optimizer.param_groups for each in group["params"])
        if id(parameter) not in in_models and not nn.parameter.is_lazy(parameter) and not live.name_of(parameter)
        if parameter.requires_grad or optimizer.state.get(parameter)
    }
    return _in_no_entry(live, loose)


def _in_no_entry(live: Live, parameters: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    held = set(map(storage_of, _tensors_of_entries(live))) if parameters else ()
    return {key: parameter for key, parameter in parameters.items() if storage_of(parameter) not in held}


def _tensors_of_entries(live: Live) -> Iterator[torch.Tensor]:
    for obj in live.entries.values():
        yield from (tensor for _, tensor in tensors_in(held_by(obj) or obj, ""))
    for view in live.views:
        yield from (tensor for _, tensor in tensors_in(view.state, ""))
    for _, obj in live.of_kind("stateful"):
        returned = [tensor for _, tensor in tensors_in(live.state_if_any(obj), "")]
        yield from (piece for tensor in filter(lists_its_pieces, returned) for piece in pieces_of(tensor))
        # A wrapper may return copies of its model's parameters.
        if modules := [module for _, module in attributes_of(obj, nn.Module)]:
            shapes = set(map(shape_of, returned))
            yield from (each for module in modules for each in module.parameters() if shape_of(each) in shapes)


def inner_optimizers(live: Live, optimizer: Any) -> dict[str, torch.optim.Optimizer]:
    """Those that an optimizer steps, as SAM does, and that neither torch's `state_dict` nor an entry saves."""
    inherits = getattr(type(optimizer), "state_dict", None) is torch.optim.Optimizer.state_dict
    if not inherits or internals.has_state_dict_hooks(optimizer):
        return {}
    found, saved = {}, {id(optimizer.state)}
    for name, inner in attributes_of(optimizer, torch.optim.Optimizer):
        if id(inner.state) not in saved and not _is_entry(live, inner):
            found[name] = inner
            saved.add(id(inner.state))
    return found


def check_moments(live: Live, obj: Any, state: Any, path: str) -> None:
    """Refuse an optimizer whose own `state_dict` has nothing of its moments, or of those of an optimizer inside it.

    It may return them in any form. So they count as left out only if it returns no data but other optimizers' moments.
    """
    if not groups_of(obj) or not state:
        return
    implied = inner_optimizers(live, obj).values()
    moments: dict[str, set[object]] = {}
    for _, where, optimizer in live.reach_from(path, obj).optimizers:
        is_saved_apart = optimizer is not obj and (optimizer in implied or _is_entry(live, optimizer))
        if isinstance(optimizer, torch.optim.Optimizer) and not is_saved_apart:
            tensors = tensors_in(list(getattr(optimizer, "state", {}).values()), "")
            moments[where] = {storage_of(tensor) for _, tensor in tensors if tensor.numel() > 1}
    lacking = {where: places for where, places in moments.items() if places}
    for data in _data_in(state) if lacking else ():
        place = storage_of(data) if isinstance(data, torch.Tensor) else None
        if not any(place in places for places in moments.values()):
            return
        if not (lacking := {where: places for where, places in lacking.items() if place not in places}):
            return
    for where in lacking:
        remedy = (
            "Make state_dict() return them" if where == path else f"Add {where} to the state as an entry of its own"
        )
        raise UnsupportedValueError(
            f"{path}.state_dict() leaves out the moments of {where}, so a resume would start them afresh. {remedy}"
        )


def _data_in(value: Any) -> Iterator[Any]:
    """All that is more than a setting or a counter."""
    if isinstance(value, torch.Tensor):
        yield from [value] if value.numel() > 1 else ()
    elif isinstance(value, dict | list | tuple):
        if not isinstance(value, dict) and len(value) > _FEW and type(value[0]) is float:
            yield value
        for item in live_children(value).values():
            yield from _data_in(item)
    elif not is_flat([value]) and not isinstance(value, torch.dtype | torch.device):
        yield value


def _is_entry(live: Live, optimizer: object) -> bool:
    return any(obj is optimizer for found in live.objects.values() for _, _, obj in found)
