"""On which device a tensor that is built anew is to lie, and how it is to be sharded."""

from collections.abc import Mapping
from typing import Any

import torch

from distckpt.format.manifest import TensorRecord
from distckpt.format.nodes import Node, fields_of, nodes_in, options_of, tag_of
from distckpt.state.optim.optimizers import OptimizerView, groups_of
from distckpt.state.targets import Placed, Template
from distckpt.tensors import internals
from distckpt.tensors.holdings import is_sharded, local_of
from distckpt.tensors.pieces import Piece
from distckpt.tensors.sharding import is_dtensor
from distckpt.values.nodes import tensors_in


def unusual_placements(view: OptimizerView, state: Mapping[str, Any], path: str) -> dict[str, Node]:
    """For state that is not simply sharded as its parameter is: its placements and the parameter's, by tensor name."""
    found: dict[str, Node] = {}
    for key, values in state.items():
        parameter: Any = view.parameters[key][1]
        if not is_dtensor(parameter) or _is_sharded_alike(values, parameter):
            continue
        tensor: Any
        for name, tensor in tensors_in(values, f"{path}/{key}"):
            if not is_dtensor(tensor) or (tensor.shape, tensor.placements) == (parameter.shape, parameter.placements):
                continue
            if tensor.device_mesh == parameter.device_mesh:
                found[name] = ["tuple", _encode(tensor.placements), _encode(parameter.placements)]
    return found


def _is_sharded_alike(values: Any, parameter: torch.Tensor) -> bool:
    """The quick answer for the usual state of a parameter: a dict of plain tensors, and of DTensors like it."""
    if type(values) is not dict:
        return False
    kind, form = type(parameter), internals.form_of(parameter)
    for value in values.values():
        if type(value) is not torch.Tensor and (type(value) is not kind or internals.form_of(value) != form):
            return False
    return True


def beside(parameter: Any, state: Node, group: Node, placements: Node, moves_state: bool) -> Template | None:
    """An optimizer's state goes where its parameter is. Scalars stay on the CPU if the optimizer keeps them there.

    `placements` is from `unusual_placements`. Without `moves_state`, what was on the CPU stays there, since the
    optimizer's own `load_state_dict` will move it or means to keep it there.
    """
    if not is_sharded(parameter) and parameter.is_cpu:
        return None
    step = state.get("step") if type(state) is dict else None
    on_device = type(group) is dict and bool(group.get("fused") or group.get("capturable"))
    was_sharded = is_dtensor(parameter) and any("dtensor" in options_of(node) for node in nodes_in(state))

    def template(node: Node, record: TensorRecord) -> torch.Tensor | Placed | None:
        options = options_of(node)
        if isinstance(parameter, Piece) and record.shape == parameter.shape and node is not step:
            return parameter
        if is_dtensor(parameter):
            if "dtensor" in options:
                return _as_saved(parameter, record, placements.get(record.name) if type(placements) is dict else None)
            if not was_sharded and node is not step and _follows(record, parameter):
                return parameter  # type: ignore[no-any-return]
        is_counter = not record.shape and (node is step or parameter.ndim > 0)
        moved = moves_state and (on_device or not is_counter or "dtensor" in options)
        return torch.empty(0, device=local_of(parameter).device) if moved or "device" in options else None

    return template


def _follows(record: TensorRecord, parameter: torch.Tensor) -> bool:
    """Factored statistics of a matrix and a flat copy follow it, but a counter of one element does not."""
    flat = record.shape == (parameter.numel(),)
    return record.shape == parameter.shape or (parameter.ndim > 1 and (flat or len(record.shape) == parameter.ndim))


def _as_saved(parameter: Any, record: TensorRecord, saved: Node) -> torch.Tensor | Placed:
    """The saved placements hold for as long as the parameter has the ones that it had."""
    both = fields_of(saved)  # the tensor's placements, and the parameter's
    if tag_of(saved) == "tuple" and both[1:] == [_encode(parameter.placements)]:
        placements = _decode(both[0], len(record.shape))
        if placements and len(placements) == len(parameter.placements):
            return Placed(parameter, placements)
    return parameter  # type: ignore[no-any-return]


def _encode(placements: tuple[Any, ...]) -> Node:
    """For each dimension of the mesh, None or the tensor's dimension that it cuts, and then the split factor."""
    return [
        "tuple",
        *(part for each in placements for part in (internals.sharded_dim(each), internals.split_factor(each))),
    ]


def _decode(node: Node, ndim: int) -> tuple[Any, ...] | None:
    numbers: list[Any] = fields_of(node) if tag_of(node) == "tuple" else []  # the grammar does not check these
    pairs = list(zip(numbers[::2], numbers[1::2], strict=False))
    if not all(dim in (None, *range(ndim)) and type(factor) is int and factor > 0 for dim, factor in pairs):
        return None
    return tuple(internals.placement(dim, factor) for dim, factor in pairs)


def like_present(current: Any, path: str, owner: object, sharded: Mapping[str, torch.Tensor]) -> Template:
    """Saved tensors are sharded like what now stands in their place, or else like the parameter that they resemble.

    `current` is the value that they will replace, `owner` the object whose state it is, and `sharded` has the sharded
    parameters of the state's modules.
    """
    present = {name: tensor for name, tensor in tensors_in(current, path) if is_dtensor(tensor)}
    listed = enumerate(parameter for group in groups_of(owner) for parameter in group["params"])
    by_position = {f"{path}/state/{index}": parameter for index, parameter in listed if is_dtensor(parameter)}

    def template(node: Node, record: TensorRecord) -> torch.Tensor | None:
        parameter = by_position.get(record.name.rpartition("/")[0])
        if parameter is not None and record.shape and len(record.shape) == parameter.ndim:
            return parameter  # type: ignore[no-any-return]
        if record.name in present or "dtensor" not in options_of(node):
            return present.get(record.name)
        on_meshes = ((name, parameter) for name, parameter in sharded.items() if is_dtensor(parameter))
        alike = [(name in record.name, len(name), name) for name, p in on_meshes if p.shape == record.shape]
        return sharded[max(alike)[2]] if alike else None

    return template
