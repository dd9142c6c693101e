"""Tensors of every kind to nodes of a tree, and to the list of dense tensors that are to be stored."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch

from distckpt.classes import name_of
from distckpt.errors import UnsupportedValueError
from distckpt.format.geometry import Region
from distckpt.format.nodes import Node
from distckpt.tensors import fsdp1_internals, holdings, internals, subclasses
from distckpt.tensors.holdings import GLOBAL_SHAPE
from distckpt.tensors.sharding import DTYPE_NAMES, Sharding, grid_of, has_usual_size, is_dtensor
from distckpt.tensors.uneven import Uneven
from distckpt.values.objects.registry import refusal


class Leaf(NamedTuple):
    """A tensor to be stored, or one piece of it. All but `local` is its structure, which decides the plan."""

    local: torch.Tensor  # by reference: the elements that this rank holds
    name: str
    dtype: str
    shape: tuple[int, ...]
    sharding: Sharding | Uneven | Region | None  # which elements those are; None for all
    per_rank: bool


class TensorEncoder(ABC):
    """Collects the tensors of one walk over a state, on the caller's thread. Tied tensors are listed once."""

    def __init__(self) -> None:
        self.leaves: list[Leaf] = []
        self.per_rank = False  # whether the walk is inside a `PerRank`
        self._names: set[str] = {"__metadata__"}
        self._tied: dict[object, Leaf] = {}
        self.tied_pieces: dict[str, str] = {}  # the name of the leaf for each path that has none of its own

    @abstractmethod
    def value(self, value: Any, path: str, depth: int = 0) -> Node:
        """The node of any value, such as the scale of a quantized tensor."""

    def tensor(self, tensor: torch.Tensor, path: str) -> Node:
        kind = type(tensor)
        if kind is not torch.Tensor or tensor.requires_grad or hasattr(tensor, GLOBAL_SHAPE):
            return self._special(tensor, path)
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.dtype not in DTYPE_NAMES:
            return self._in_parts(tensor, path)
        if len(shape := tensor.shape) < 4 and tensor.is_cpu and tensor.is_contiguous():
            return ["tensor", self._leaf(tensor, shape, None, path)]
        if tensor.is_meta:
            return ["meta", DTYPE_NAMES[tensor.dtype], ["Size", *tensor.shape]]
        return ["tensor", self._leaf(tensor, tensor.shape, None, path), _options(tensor)]

    def raw(self, data: bytes, path: str) -> Node:
        return self.tensor(torch.from_numpy(np.frombuffer(bytearray(data), np.uint8)), path)

    def has_met(self, places: set[object], names: set[str]) -> bool:
        """Whether a leaf so far lies at one of these places, or has one of these names."""
        return not (self._tied.keys().isdisjoint(places) and self._names.isdisjoint(names))

    def ties(self) -> list[object]:
        """For each leaf, the key by which a tensor that is tied to it finds it."""
        return list(self._tied)

    def add_leaves(self, leaves: list[Leaf], ties: list[object], names: set[str]) -> None:
        """As if their tensors had been encoded."""
        self.leaves += leaves
        self._tied.update(zip(ties, leaves, strict=True))
        self._names |= names

    def _leaf(self, local: torch.Tensor, shape: torch.Size, sharding: Sharding | Uneven | None, path: str) -> str:
        if local.is_conj() or local.is_neg():
            local = local.resolve_conj().resolve_neg()
        if not (address := local.data_ptr()):
            _refuse_freed(local, path)
        where: Any = address or empty_place(local)
        if where in self._tied:  # rare, and only then is the rest worth looking at
            where = (where, _view_of(local, shape))
            first = self._tied[where[0]]
            if tied := first if _view_of(first.local, first.shape) == where[1] else self._tied.get(where):
                return tied.name
        name = self._new_name(path)
        self._tied[where] = leaf = Leaf(local, name, DTYPE_NAMES[local.dtype], shape, sharding, self.per_rank)
        self.leaves.append(leaf)
        return name

    def _new_name(self, path: str) -> str:
        name = path
        while name in self._names:
            name += "'"
        self._names.add(name)
        return name

    def _special(self, tensor: torch.Tensor, path: str) -> Node:
        if torch.nn.parameter.is_lazy(tensor):
            return ["lazy"]
        if fsdp1_internals.is_flattened(tensor):
            raise UnsupportedValueError(f"{path}: {fsdp1_internals.WITHOUT_WRAPPER}")
        parameter = isinstance(tensor, torch.nn.Parameter)
        if holdings.lists_its_pieces(tensor):
            node = self._in_pieces(tensor, path)
        elif subclasses.is_wrapper(tensor):
            node = self.wrapper(tensor, path)
        elif is_dtensor(tensor):
            node = self._sharded(tensor, path)
        elif type(plain := tensor.detach()) is torch.Tensor:
            node = self.tensor(plain, path)
        else:
            raise refusal(tensor, path)
        if parameter or tensor.requires_grad:
            return ["parameter" if parameter else "variable", node, tensor.requires_grad]
        return node

    def _sharded(self, dtensor: Any, path: str) -> Node:
        try:
            sharding = grid_of(dtensor)
        except UnsupportedValueError as error:
            raise UnsupportedValueError(f"{path}: {error}") from None
        local = internals.local_of(dtensor)
        if type(local) not in (torch.Tensor, torch.nn.Parameter) or local.is_meta or local.layout is not torch.strided:
            raise UnsupportedValueError(
                f"{path} is a DTensor of a {type(local).__name__} on {local.device}, {local.layout}"
            )
        if not sharding:
            return self._in_pieces(dtensor, path)
        held = sharding if has_usual_size(dtensor, sharding) else Uneven(sharding, tuple(local.shape))
        return self._part(local, dtensor.shape, held, path)

    def _part(self, local: torch.Tensor, shape: torch.Size, sharding: Sharding | Uneven, path: str) -> Node:
        return ["tensor", self._leaf(local, shape, sharding, path), _sharded_options(local)]

    def _in_pieces(self, tensor: torch.Tensor, path: str) -> Node:
        """A leaf for each piece, all under one name."""
        try:
            pieces = holdings.pieces_of(tensor)
        except UnsupportedValueError as error:
            raise UnsupportedValueError(f"{path}: {error}") from None
        shape, first = pieces[0].shape, pieces[0].tensor
        if first.dtype not in DTYPE_NAMES or any(each.tensor.dtype != first.dtype for each in pieces):
            raise UnsupportedValueError(f"the pieces of {path} differ in dtype, or have one that is not known")
        held = [(each.tensor.resolve_conj().resolve_neg(), each.region) for each in pieces if each.tensor.numel()]
        for local, _ in held:
            if local.is_meta:
                raise UnsupportedValueError(f"{path} is on the meta device, so it has no values to save")
            if not local.data_ptr():
                _refuse_freed(local, path)
        place = tuple((local.data_ptr(), _view_of(local, shape), region) for local, region in held)
        if held and (tied := self._tied.get((place, 0))):
            self.tied_pieces[path] = name = tied.name
        else:
            name = self._new_name(path)
            for number, (local, region) in enumerate(held or [(first, pieces[0].region)]):
                leaf = Leaf(local, name, DTYPE_NAMES[local.dtype], shape, region, self.per_rank)
                self._tied[place or name, number] = leaf
                self.leaves.append(leaf)
        return ["tensor", name, _sharded_options(first)]

    def wrapper(self, tensor: torch.Tensor, path: str, *, own_part: bool = False) -> Node:
        try:
            cls, parts, context, own_box = subclasses.flatten(tensor, own_part=own_part)
        except UnsupportedValueError as error:
            raise UnsupportedValueError(f"{path}: {error}") from None
        inner: dict[str, Node] = {}
        for key, (local, shape, sharding) in parts.items():
            name = f"{path}/{key}"
            inner[key] = self._part(local, torch.Size(shape), sharding, name) if sharding else self.tensor(local, name)
        outer: dict[str, Node] = {
            "name": path,
            "dtype": DTYPE_NAMES[tensor.dtype],
            "shape": ["tuple", *tensor.shape],
            "strides": ["tuple", *tensor.stride()],
        }
        if is_dtensor(tensor):
            outer["dtensor"] = True
        if own_box:
            outer |= {"offsets": ["tuple", *own_box.offsets], "sizes": ["tuple", *own_box.sizes]}
        return ["subclass", name_of(cls), inner, self.value(context, f"{path}/context", 1), outer]

    def _in_parts(self, tensor: torch.Tensor, path: str) -> Node:
        """Kinds that safetensors lacks are stored as the dense tensors that make them up."""
        fields: list[Any]
        if tensor.is_nested:
            tag, fields = "nested", list(tensor.unbind())
        elif tensor.is_mkldnn:
            tag, fields = "mkldnn", [tensor.to_dense()]
        elif tensor.is_quantized:
            tag, fields = "quantized", [tensor.int_repr(), tensor.dtype, tensor.shape]
            if tensor.qscheme() is torch.per_tensor_affine:
                fields += [tensor.q_scale(), tensor.q_zero_point()]
            else:
                fields += [
                    tensor.q_per_channel_scales(),
                    tensor.q_per_channel_zero_points(),
                    tensor.q_per_channel_axis(),
                ]
        elif tensor.layout is not torch.strided:
            coalesced = tensor.layout is torch.sparse_coo and tensor.is_coalesced()
            tag, fields = "sparse", [str(tensor.layout)[6:], tensor.shape, coalesced, *internals.sparse_parts(tensor)]
        else:
            raise UnsupportedValueError(f"{path} has the dtype {tensor.dtype}, which distckpt does not know")
        return [tag, *[self.value(field, f"{path}/{index}") for index, field in enumerate(fields)]]


def empty_place(local: torch.Tensor) -> tuple[int, int]:
    """An empty shard has no address, yet its rank must see the same ties as the others.

    Torch gives one object for a storage, for as long as any tensor has that storage.
    """
    return id(local.untyped_storage()), int(local.storage_offset())


def _view_of(local: torch.Tensor, shape: tuple[int, ...]) -> object:
    return local.dtype, shape, local.stride(), local.device


def _refuse_freed(local: torch.Tensor, path: str) -> None:
    """For a tensor without an address."""
    if local.nbytes and (local.is_cpu or local.is_cuda):
        raise UnsupportedValueError(f"the memory of {path} has been freed, so it has no values to save")


def _sharded_options(local: torch.Tensor) -> dict[str, Node]:
    return {"dtensor": True} if local.is_cpu else {"dtensor": True, "device": local.device.type}


def _options(tensor: torch.Tensor) -> dict[str, Node]:
    options: dict[str, Node] = {} if tensor.is_cpu else {"device": tensor.device.type}
    if (tensor.ndim >= 4 or not tensor.is_contiguous()) and not may_overlap(tensor.shape, tensor.stride()):
        options["strides"] = ["tuple", *tensor.stride()]
    return options


def may_overlap(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """False if these strides only reorder the dimensions and leave gaps, so that each element has its own memory."""
    reach = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size == 0 or (size > 1 and stride < reach):
            return True
        reach += (size - 1) * stride
    return False
