"""The parameters of a state, found without asking any object for its `state_dict`."""

from collections.abc import Iterator, Mapping

import torch
from torch import nn

from distckpt.state.live import Found, objects_in
from distckpt.state.models.flat import FlatModuleView, as_flat
from distckpt.state.optim.optimizers import groups_of, optimizer_in
from distckpt.state.wrappers import Trainable, unwrap
from distckpt.tensors.holdings import local_of


def all_objects(state: Mapping[str, object]) -> list[Found]:
    return [each for found in objects_in(state).values() for each in found]


def parameters_in(state: Mapping[str, object]) -> dict[str, torch.Tensor]:
    """Those of its modules and optimizers, each once, under names that stay the same from call to call."""
    named: dict[int, tuple[str, torch.Tensor]] = {}
    named |= {id(obj): (name, obj) for name, obj in state.items() if isinstance(obj, nn.Parameter)}
    named |= {id(parameter): (name, parameter) for name, parameter in _in_optimizers(state)}
    for path, kind, obj in all_objects(state):
        if kind == "module" and (flat := as_flat(obj)):
            view = FlatModuleView(flat)
            for each in view.slices.values():
                named.pop(id(each.flat), None)
            named |= {id(values): (f"{path}/{name}", values) for name, values in view.values_of_parameters().items()}
        elif kind == "module":
            module = unwrap(obj.module if isinstance(obj, Trainable) else obj, modules=False)
            named |= {id(parameter): (f"{path}/{name}", parameter) for name, parameter in module.named_parameters()}
    return dict(named.values())


def optimized_in(state: Mapping[str, object]) -> set[int]:
    """The ids of the parameters that its optimizers hold."""
    return {id(parameter) for _, parameter in _in_optimizers(state)}


def values_of(parameter: torch.Tensor) -> torch.Tensor | None:
    """The elements that this rank holds. None if there are none to read, or they are not an ordinary tensor."""
    local = local_of(parameter)
    if type(local) not in (torch.Tensor, nn.Parameter) or local.layout is not torch.strided or local.is_nested:
        return None
    if local.is_meta or local.is_quantized or not local.numel():
        return None
    # FSDP2 frees the memory of a gathered parameter, and keeps its shape.
    return local.detach() if local.untyped_storage().nbytes() else None


def _in_optimizers(state: Mapping[str, object]) -> Iterator[tuple[str, torch.Tensor]]:
    for path, kind, obj in all_objects(state):
        groups = groups_of(optimizer_in(obj)) if kind != "module" else []
        for position, parameter in enumerate(each for group in groups for each in group["params"]):
            if isinstance(parameter, torch.Tensor):
                yield f"{path}/#{position}", parameter
