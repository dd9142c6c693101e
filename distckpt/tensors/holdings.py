"""What this rank holds of a tensor of any kind, as pieces. It recognises the kinds that describe their own parts."""

from itertools import product
from typing import Any

import torch

from distckpt.errors import InvalidArgumentError, UnsupportedValueError
from distckpt.format.geometry import Box, Shape
from distckpt.tensors import internals, sharding
from distckpt.tensors.pieces import Piece
from distckpt.tensors.sharding import is_dtensor

_PLAIN = (torch.Tensor, torch.nn.Parameter)
# With these, `torch_checkpointing` lets an ordinary tensor say which boxes of a whole are packed into it.
GLOBAL_SHAPE = "global_shape"
_OTHER_ATTRIBUTES = ("global_offsets", "local_offsets", "local_sizes")
# DCP's protocol. torchrec's tables have this method, and Megatron-FSDP sets it on the local tensor of a DTensor.
CHUNK_LIST = "__create_chunk_list__"


def is_sharded(value: object) -> bool:
    """Whether it stands for a tensor of which other ranks may hold the rest."""
    return is_dtensor(value) or lists_its_pieces(value)


def lists_its_pieces(value: object) -> bool:
    """Whether it is sharded, and not by placements on a mesh. Nothing can replace it, so a load fills it in place."""
    if type(value) in _PLAIN:
        return _has_attributes(value)
    if is_dtensor(value):
        return hasattr(internals.local_of(value), CHUNK_LIST)
    if not isinstance(value, torch.Tensor):
        return False
    return isinstance(value, Piece) or _is_sharded_tensor(value) or _has_chunk_list(value) or _has_attributes(value)


def whole_shape(tensor: Any) -> Shape:
    return tuple(tensor.global_shape if _has_attributes(tensor) else tensor.shape)


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """The memory that this rank holds of it. Of several pieces, that of the first."""
    if type(tensor) in _PLAIN:
        return tensor
    local = internals.local_of(tensor) if internals.is_dtensor_type(type(tensor)) else tensor
    if type(local) in _PLAIN or not lists_its_pieces(tensor):
        return local
    return (tensor if isinstance(tensor, Piece) else pieces_of(tensor)[0]).tensor


def is_on_meta(value: object) -> bool:
    """torch's `ShardedTensor` cannot tell unless it has just one piece."""
    return isinstance(value, torch.Tensor) and local_of(value).is_meta


def pieces_of(tensor: Any) -> list[Piece]:
    """Of a sharded tensor. There is always one, which is empty if this rank holds nothing."""
    if isinstance(tensor, Piece):
        return tensor.simple_pieces()
    shape = whole_shape(tensor)
    try:
        pieces = [Piece(local, shape, offsets=offsets) for local, offsets in _parts_of(tensor)]
    except InvalidArgumentError as error:
        raise UnsupportedValueError(f"a {type(tensor).__name__} describes its parts wrongly: {error}") from None
    return pieces or [Piece(torch.empty(0, dtype=tensor.dtype, device="cpu"), shape, start=0)]


def boxes_of(tensor: torch.Tensor) -> list[tuple[torch.Tensor, Box]]:
    """Views of all that this rank holds, each with the box of the whole that it is."""
    if lists_its_pieces(tensor) or (is_dtensor(tensor) and not sharding.grid_of(tensor)):
        return [each for piece in pieces_of(tensor) for each in piece.boxes()]
    return [sharding.box_of(tensor)]


def _has_attributes(value: object) -> bool:
    return hasattr(value, GLOBAL_SHAPE) and all(hasattr(value, name) for name in _OTHER_ATTRIBUTES)


def _has_chunk_list(value: object) -> bool:
    return hasattr(type(value), CHUNK_LIST) and hasattr(type(value), "__get_tensor_shard__")


def _is_sharded_tensor(value: object) -> bool:
    return internals.SHARDED_TENSOR in internals.lineage(type(value))


def _parts_of(tensor: Any) -> list[tuple[torch.Tensor, Shape]]:
    """Each with its offsets in the whole."""
    if is_dtensor(tensor):
        local = internals.local_of(tensor)
        if hasattr(local, CHUNK_LIST):
            sharding.refuse_partial(tensor.placements)
            return _chunks_of(local)
        return _placed_parts(tensor, local)
    if _is_sharded_tensor(tensor):
        return [(shard.tensor, shard.metadata.shard_offsets) for shard in tensor.local_shards()]
    if _has_chunk_list(tensor):
        return _chunks_of(tensor)
    packed, parts = tensor.detach(), []
    for offsets, *within in zip(*(getattr(tensor, name) for name in _OTHER_ATTRIBUTES), strict=True):
        box = Box(*map(tuple, within))
        if not box.lies_in(packed.shape):
            raise InvalidArgumentError(f"{box.sizes} at {box.offsets} lies outside its shape {tuple(packed.shape)}")
        parts.append((packed[box.slices()], offsets))
    return parts


def _chunks_of(tensor: Any) -> list[tuple[torch.Tensor, Shape]]:
    from torch.distributed.checkpoint.metadata import MetadataIndex

    shard_at = getattr(tensor, "__get_tensor_shard__", lambda _: tensor)
    return [
        (shard_at(MetadataIndex("", chunk.offsets, index)), chunk.offsets)
        for index, chunk in enumerate(tensor.__create_chunk_list__())
        if all(chunk.sizes)
    ]


def _placed_parts(dtensor: Any, local: torch.Tensor) -> list[tuple[torch.Tensor, Shape]]:
    """A strided placement leaves a rank several stretches of a dimension, which it keeps end to end."""
    sharding.refuse_partial(dtensor.placements)
    mesh, coordinate = dtensor.device_mesh, dtensor.device_mesh.get_coordinate()
    if coordinate is None:
        return []
    held = [[range(size)] for size in dtensor.shape]
    for axis, placement in enumerate(dtensor.placements):
        if (dim := internals.sharded_dim(placement)) is not None:
            factor = internals.split_factor(placement)
            firsts = (_chunk(held[dim], factor, index) for index in range(factor))
            held[dim] = [each for first in firsts for each in _chunk(first, mesh.size(axis), coordinate[axis])]
    sizes = tuple(sum(map(len, stretches)) for stretches in held)
    if sizes != local.shape and (0 not in sizes or local.numel()):
        raise sharding.wrong_local_shape(dtensor, sizes)
    parts: list[tuple[torch.Tensor, Shape]] = [(local.detach(), ())] if all(sizes) else []
    for dim, stretches in enumerate(held):
        lengths = list(map(len, stretches))
        parts = [
            (view, (*offsets, stretch.start))
            for (part, offsets), (index, stretch) in product(parts, enumerate(stretches))
            for view in [part.narrow(dim, sum(lengths[:index]), len(stretch))]
        ]
    return parts


def _chunk(stretches: list[range], parts: int, index: int) -> list[range]:
    """What `torch.chunk` leaves at `index` of the stretches laid end to end."""
    size = -(-sum(map(len, stretches)) // parts)
    start, kept = index * size, []
    for stretch in stretches:
        kept.append(stretch[max(start, 0) : max(start + size, 0)])
        start -= len(stretch)
    return list(filter(None, kept))
