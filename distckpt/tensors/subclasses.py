"""Tensor subclasses that wrap other tensors and say so with `__tensor_flatten__`, such as torchao's quantized ones.

One is saved as its *inner* tensors and the *context* that `__tensor_unflatten__` takes. When a DTensor is made of one,
each rank's inner tensors are stored as parts of those that the whole tensor would have, if it is known how they are
cut. Then it can be resharded. Otherwise every rank stores its own, and only the same layout can load them.
"""

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch

from distckpt.classes import find_class
from distckpt.errors import StateMismatchError
from distckpt.format.geometry import Box, Shape, cell_box
from distckpt.format.nodes import Node, SubclassNode
from distckpt.tensors import internals
from distckpt.tensors.holdings import boxes_of
from distckpt.tensors.sharding import Sharding, box_of, is_dtensor, sharding_of


class Cut(enum.Enum):
    """How an inner tensor is divided when the outer one is."""

    ALIGNED = enum.auto()  # its dimensions are the outer one's first, or 1 where it has one value for all
    FLAT = enum.auto()  # one value for each block of consecutive elements
    NONE = enum.auto()  # every part has all of it


_TORCHAO = {
    "OptimState8bit": {"codes": Cut.ALIGNED, "scale": Cut.FLAT, "qmap": Cut.NONE},
    "OptimState4bit": {"codes": Cut.FLAT, "scale": Cut.FLAT, "qmap": Cut.NONE},
    "OptimStateFp8": {"codes": Cut.ALIGNED, "scale": Cut.FLAT},
    "Int8QuantizedTrainingLinearWeight": {"int_data": Cut.ALIGNED, "scale": Cut.ALIGNED},
    "WeightWithDynamicFloat8CastTensor": {"_tensor": Cut.ALIGNED, "_precomputed_scale": Cut.NONE},
}
_TORCHAO_QUANTIZES_FROM = 4096  # elements of a rank's part
ITSELF = "local"  # names the inner tensor of a part that is an ordinary tensor
# These only add behaviour to one inner tensor, which can therefore take their place.
_ONLY_BEHAVIOUR = {"WeightWithDynamicFloat8CastTensor": "_tensor"}
# These have the method too, but their inner tensors are not simply their values.
_NOT_WRAPPERS = (".DTensor", ".AsyncCollectiveTensor", ".NestedTensor")


class Inner(NamedTuple):
    """An inner tensor as one rank holds it."""

    local: torch.Tensor
    shape: Shape  # of the whole
    sharding: Sharding | None


@dataclass(frozen=True)
class OwnPart:
    """Marks a DTensor of which each rank is to store its part as it holds it."""

    dtensor: torch.Tensor


class Flattened(NamedTuple):
    cls: type
    inner: dict[str, Inner]
    context: Any
    own_box: Box | None  # set if the inner tensors are only this rank's, which holds this part of the outer one


def is_wrapper_class(cls: type) -> bool:
    if not (issubclass(cls, torch.Tensor) and hasattr(cls, "__tensor_unflatten__")):
        return False
    return not any(name.startswith("torch.") and name.endswith(_NOT_WRAPPERS) for name in internals.lineage(cls))


def is_wrapper(value: object) -> bool:
    """Whether the value is such a tensor, or a DTensor of one."""
    if type(value) is torch.Tensor or type(value) is torch.nn.Parameter:  # the quick answer for nearly all
        return False
    return is_wrapper_class(type(internals.local_of(value) if is_dtensor(value) else value))


def wrapper_class(name: str, *, moved: bool = True) -> Any:
    """The loaded class that a file names."""
    cls = find_class(name, moved=moved)
    if cls is not torch.Tensor and not is_wrapper_class(cls):
        raise StateMismatchError(f"the checkpoint names {name.replace(':', '.')}, which is not a tensor subclass")
    return cls


def plain_equivalent(node: Node) -> Node:
    """The node of the ordinary tensor that a saved subclass amounts to, if there is one; else the node itself."""
    if (saved := SubclassNode.of(node)) and saved.class_name.startswith("torchao."):
        return saved.inner.get(_ONLY_BEHAVIOUR.get(saved.class_name.rpartition(":")[2], ""), node)
    return node


def plain_parts(tensor: torch.Tensor, name: str = "") -> Iterator[tuple[str, torch.Tensor, Shape]]:
    """What this rank adds to a wrapper's values: named ordinary tensors, and where each begins in its whole.

    Where the wrapper can be resharded, every element is some rank's exactly once, replicas apart.
    """
    if not is_wrapper(tensor):
        yield from ((name, view, box.offsets) for view, box in boxes_of(tensor))
        return
    _, parts, _, own_box = flatten(tensor)
    for key, (local, shape, sharding) in parts.items():
        if own_box:
            yield from plain_parts(local, f"{name}/{key} at {own_box.offsets}")
        elif sharding and sharding.cell is not None:
            yield f"{name}/{key}", local, cell_box(shape, sharding.grid, sharding.cell).offsets
        elif not any(outer_box(tensor).offsets):
            yield from plain_parts(local, f"{name}/{key}")


def with_own_parts(optimizer: Any, state: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's state by parameter, with an `OwnPart` for each DTensor that only some ranks may have quantized.

    torchao decides that from the size of each rank's part, so the parts of one tensor can be of different types.
    """
    if not any(name.startswith("torchao.optim.") for name in internals.lineage(type(optimizer))):
        return state
    block = getattr(optimizer, "block_size", 1)

    def marked(value: Any) -> Any:
        if not is_dtensor(value):
            return value
        shape, sharding = tuple(value.shape), sharding_of(value)
        sizes = (prod(cell_box(shape, sharding.grid, cell).sizes) for cell in range(len(sharding.cells)))
        quantized = {size >= _TORCHAO_QUANTIZES_FROM and size % block == 0 for size in sizes}
        return OwnPart(value) if len(quantized) > 1 else value

    return {name: {key: marked(value) for key, value in values.items()} for name, values in state.items()}


def flatten(tensor: Any, *, own_part: bool = False) -> Flattened:
    """Of a wrapper, or of a DTensor of one. The context is that of the whole tensor, unless `own_box` is set.

    With `own_part` it always is. Then the DTensor may also be of an ordinary tensor, which is its one inner tensor.
    """
    local: Any = internals.local_of(tensor) if is_dtensor(tensor) else tensor
    if not is_wrapper(local):
        return Flattened(torch.Tensor, {ITSELF: Inner(local, tuple(local.shape), None)}, None, outer_box(tensor))
    names, context = local.__tensor_flatten__()
    held = {name: getattr(local, name) for name in names}
    as_held = {name: Inner(inner, tuple(inner.shape), None) for name, inner in held.items()}
    if not is_dtensor(tensor):
        return Flattened(type(local), as_held, context, None)
    shape, sharding = tuple(tensor.shape), sharding_of(tensor)
    cuts = cuts_of(type(local), {name: inner.shape for name, inner in as_held.items()}, tuple(local.shape))
    parts = {name: _as_part(inner, cuts.get(name), local.numel(), shape, sharding) for name, inner in held.items()}
    known = {name: part for name, part in parts.items() if part}
    if own_part or len(known) < len(parts):
        return Flattened(type(local), as_held, context, outer_box(tensor))
    return Flattened(type(local), known, context_for(type(local), context, tuple(local.shape), shape), None)


def outer_box(tensor: torch.Tensor) -> Box:
    """The part of the whole tensor that this rank holds."""
    return box_of(tensor)[1] if is_dtensor(tensor) else Box.whole(tuple(tensor.shape))


def cuts_of(cls: type, shapes: Mapping[str, Shape], outer: Shape) -> dict[str, Cut]:
    """For the inner tensors of which it is known. One that has the outer tensor's shape goes element by element."""
    return _known_cuts(cls) or {name: Cut.ALIGNED for name, shape in shapes.items() if shape == outer}


def context_for(cls: type, context: Any, shape: Shape, new_shape: Shape) -> Any:
    """The context of a tensor of another shape. Among the classes that can be cut, only a `torch.Size` tells of it."""
    if not _known_cuts(cls) or type(context) is not list:
        return context
    return [torch.Size(new_shape) if type(item) is torch.Size and item == shape else item for item in context]


def inner_box(cut: Cut | None, inner: Shape, outer: Shape, box: Box) -> Box | None:
    """The part of an inner tensor that goes with a part of the outer one; None if there is no such part."""
    if cut is Cut.NONE or box.sizes == outer:
        return Box.whole(inner)
    if cut is Cut.ALIGNED and len(inner) <= len(outer):
        if not all(size in (1, whole) for size, whole in zip(inner, outer, strict=False)):
            return None
        spans = [
            (box.offsets[dim], box.sizes[dim]) if size == outer[dim] else (0, size) for dim, size in enumerate(inner)
        ]
        return Box(tuple(offset for offset, _ in spans), tuple(size for _, size in spans))
    if cut is not Cut.FLAT or box.sizes[1:] != outer[1:] or not prod(inner) or not prod(box.sizes):
        return None
    if len(inner) == 2 and inner[0] == outer[0]:
        return Box((box.offsets[0], 0), (box.sizes[0], inner[1]))
    if len(inner) == 1:
        block, row = prod(outer) // inner[0], prod(outer[1:])
        start, count = box.offsets[0] * row, box.sizes[0] * row
        if block and start % block == count % block == 0:
            return Box((start // block,), (count // block,))
    return None


def is_flat_in(cls: type, key: str) -> bool:
    """Whether the class keeps this inner tensor in one dimension, however it was stored."""
    return _known_cuts(cls).get(key) is Cut.FLAT


def _known_cuts(cls: type) -> dict[str, Cut]:
    return _TORCHAO.get(cls.__name__, {}) if cls.__module__.startswith("torchao.") else {}


def _as_part(inner: torch.Tensor, cut: Cut | None, held: int, outer: Shape, sharding: Sharding) -> Inner | None:
    """`held` counts this rank's elements of the outer tensor. Every rank must come to the same answer."""
    if type(inner) not in (torch.Tensor, torch.nn.Parameter) or inner.layout is not torch.strided or inner.is_meta:
        return None
    if cut is Cut.NONE or not sharding.grid:
        return Inner(inner, tuple(inner.shape), None)
    if cut is Cut.ALIGNED and all(dim < inner.ndim for dim, _ in sharding.grid):
        return Inner(inner, outer[: inner.ndim], sharding)
    if cut is not Cut.FLAT or any(dim != 0 for dim, _ in sharding.grid) or not inner.numel():
        return None
    block, row = held // inner.numel(), prod(outer[1:])
    if outer[0] % prod(count for _, count in sharding.grid) == 0:
        return Inner(inner, (prod(outer) // block,), sharding)
    if row % block == 0:  # uneven parts are cut as the outer tensor's rows are, so it is stored with as many rows
        return Inner(inner.view(-1, row // block), (outer[0], row // block), sharding)
    return None
