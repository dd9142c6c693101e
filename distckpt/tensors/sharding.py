"""Where a tensor's elements are: on which ranks, and in which memory."""

import ctypes
from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch

from distckpt.errors import CheckpointError, UnsupportedValueError
from distckpt.format.geometry import Box, Grid, Shape, boxes_of_range, cell_box
from distckpt.format.manifest import ITEM_SIZES
from distckpt.tensors import internals

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in ITEM_SIZES if hasattr(torch, name)}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# Only for `memory_at`. It begins at address 1, since a buffer cannot begin at the null pointer.
_ADDRESS_SPACE = memoryview((ctypes.c_char * 2**62).from_address(1)).cast("B")


class Sharding(NamedTuple):
    grid: Grid
    cells: tuple[tuple[int, ...], ...]  # the global ranks that hold each cell
    cell: int | None  # this rank's; None if it is outside the mesh


def is_host_memory(tensor: torch.Tensor) -> bool:
    """Whether the tensor's bytes can be reached by address. All others take a path of torch operations alone."""
    return tensor.is_cpu and tensor.is_contiguous()


def memory_at(address: int, nbytes: int) -> memoryview:
    """A writable view of host memory, at a tenth of the cost of any other way to a tensor's bytes.

    It keeps nothing alive: the caller holds the tensor, and has checked that the bytes lie inside it.
    """
    if nbytes and not address:
        raise CheckpointError("the memory of a tensor has been freed, so it has no values")
    return _ADDRESS_SPACE[address - 1 : address - 1 + nbytes]


def is_dtensor(value: object) -> bool:
    return internals.is_dtensor_type(type(value))


def local_part(tensor: torch.Tensor) -> tuple[torch.Tensor, Shape]:
    """Of an ordinary tensor, or a DTensor on a grid: the elements that this rank holds, and where they begin."""
    if not is_dtensor(tensor):
        return tensor, (0,) * tensor.ndim
    local, sharding = internals.local_of(tensor), sharding_of(tensor)
    if sharding.cell is None:
        return local.new_empty((0,) * max(tensor.ndim, 1)), (0,) * max(tensor.ndim, 1)
    return local, cell_box(tuple(tensor.shape), sharding.grid, sharding.cell).offsets


def grid_of(dtensor: Any) -> Sharding | None:
    """None if a strided placement leaves each rank several boxes."""
    return _sharding(dtensor.device_mesh, tuple(dtensor.placements), dtensor.ndim)


def has_usual_size(dtensor: Any, sharding: Sharding) -> bool:
    """Whether this rank's part is as large as `torch.chunk` makes it."""
    if sharding.cell is None:
        return True
    expected = cell_box(tuple(dtensor.shape), sharding.grid, sharding.cell).sizes
    found = tuple(internals.local_of(dtensor).shape)
    return found == expected or (0 in found and 0 in expected)


def sharding_of(dtensor: Any) -> Sharding:
    """For what can only be cut as `torch.chunk` cuts, such as a quantized tensor."""
    if not (sharding := grid_of(dtensor)):
        raise _no_block(dtensor.placements)
    if not has_usual_size(dtensor, sharding):
        raise wrong_local_shape(dtensor, cell_box(tuple(dtensor.shape), sharding.grid, sharding.cell or 0).sizes)
    return sharding


def wrong_local_shape(dtensor: Any, expected: Shape) -> UnsupportedValueError:
    return UnsupportedValueError(
        f"a DTensor of shape {tuple(dtensor.shape)} placed as {dtensor.placements} should have a local "
        f"shape of {expected}, but has {tuple(internals.local_of(dtensor).shape)}"
    )


def refuse_partial(placements: tuple[Any, ...]) -> None:
    if any(internals.sharded_dim(each) is None and not each.is_replicate() for each in placements):
        raise _no_block(placements)


def _no_block(placements: tuple[Any, ...]) -> UnsupportedValueError:
    return UnsupportedValueError(
        f"a DTensor placed as {placements} holds no plain block of its tensor on each rank: "
        "redistribute it to Shard and Replicate placements"
    )


@lru_cache(maxsize=256)
def _sharding(mesh: Any, placements: tuple[Any, ...], ndim: int) -> Sharding | None:
    refuse_partial(placements)
    cuts: list[tuple[int, int]] = []  # (mesh dimension, tensor dimension), in the order in which they apply
    for axis, placement in reversed(list(enumerate(placements))):
        dim = internals.sharded_dim(placement)
        if dim is None:
            continue
        # A strided shard, as FSDP2 puts over tensor parallelism, is a plain one that applies after the later cuts.
        position, factor = 0, 1
        while factor < internals.split_factor(placement) and position < len(cuts):
            factor *= mesh.size(cuts[position][0]) if cuts[position][1] == dim % ndim else 1
            position += 1
        if factor != internals.split_factor(placement):
            return None
        cuts.insert(position, (axis, dim % ndim))
    axes = [axis for axis, _ in cuts]
    grid = tuple((dim, mesh.size(axis)) for axis, dim in cuts)
    ranks = mesh.mesh.permute(*axes, *(axis for axis in range(mesh.ndim) if axis not in axes))
    cells = tuple(tuple(sorted(row)) for row in ranks.reshape(prod(parts for _, parts in grid), -1).tolist())
    me = torch.distributed.get_rank()
    return Sharding(grid, cells, next((cell for cell, holders in enumerate(cells) if me in holders), None))


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory in a dtype that every device can copy bit for bit."""
    return tensor.detach().view(_INTEGERS.get(tensor.itemsize, tensor.dtype))


def ranges_of(tensor: torch.Tensor, start: int, stop: int) -> Iterator[torch.Tensor]:
    """Views that hold the row-major elements from `start` to `stop`, in order, whatever the strides."""
    if tensor.is_contiguous():
        yield tensor.view(-1)[start:stop]
    else:
        yield from (tensor[box.slices()] for box in boxes_of_range(tuple(tensor.shape), start, stop))


def box_of(tensor: torch.Tensor) -> tuple[torch.Tensor, Box]:
    local, offsets = local_part(tensor)
    return local, Box(offsets, tuple(local.shape))


def sharded_like(
    template: Any, shape: Shape, dtype: torch.dtype, placements: tuple[Any, ...] | None = None
) -> torch.Tensor:
    """An empty DTensor on the mesh of `template`. By default it is cut as that is, where their dimensions agree."""
    from torch.distributed.tensor import DTensor, Replicate

    is_plain = type(internals.local_of(template)) in (torch.Tensor, torch.nn.Parameter)
    if placements is None and shape == tuple(template.shape) and is_plain:
        return torch.empty_like(template.detach(), dtype=dtype)

    def agrees(dim: int | None) -> bool:
        return dim is not None and len(shape) == template.ndim and shape[dim] == template.shape[dim]

    if placements is None:
        placements = tuple(each if agrees(internals.sharded_dim(each)) else Replicate() for each in template.placements)
    if not (sharding := _sharding(template.device_mesh, placements, len(shape))):
        raise _no_block(placements)
    grid, _, cell = sharding
    sizes = (0,) if cell is None else cell_box(shape, grid, cell).sizes
    local = torch.empty(sizes, dtype=dtype, device=internals.local_of(template).device)
    strides = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, template.device_mesh, placements, shape=torch.Size(shape), stride=strides)
