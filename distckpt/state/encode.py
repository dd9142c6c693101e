"""Plain values to a tree of JSON and a list of tensors.

In the tree, an object is a dict with string keys, and an array is a tag followed by that tag's fields.
"""

import argparse
import base64
import collections
import math
import pathlib
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from distckpt.errors import UnsupportedValueError
from distckpt.format.trees import TORCH_NAMES
from distckpt.state import internals, objects, subclasses
from distckpt.state.mentions import MAX_DEPTH as MAX_DEPTH
from distckpt.state.mentions import Mentions, too_deep
from distckpt.state.objects.classes import name_of, registration_line
from distckpt.state.objects.records import has_only_attributes
from distckpt.state.objects.registry import CODECS as CODECS
from distckpt.state.tensors import DTYPE_NAMES, Sharding, is_dtensor, sharding_of

Node = Any
INLINE_BYTES = 1024
_FEW = 16  # items; with more, it pays to look for a container that can be copied as it is

SEQUENCES: dict[str, type] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}
NAMESPACES = {kind.__name__: kind for kind in (argparse.Namespace, types.SimpleNamespace)}
PATHS = {kind.__name__: kind for kind in (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)}
MAPPINGS = {kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)}
FACTORIES = {kind.__name__: kind for kind in (int, float, bool, str, bytes, collections.deque)} | SEQUENCES | MAPPINGS


class Leaf(NamedTuple):
    """A tensor to be stored. All but `local` is its structure, which decides the plan."""

    local: torch.Tensor  # by reference: the elements that this rank holds
    name: str
    dtype: str
    shape: tuple[int, ...]
    sharding: Sharding | None
    per_rank: bool


class Encoder:
    def __init__(self) -> None:
        self.leaves: list[Leaf] = []
        self.per_rank = False
        self._names: set[str] = {"__metadata__"}
        self._tied: dict[object, Leaf] = {}
        self._mentions = Mentions()
        self._mentions_of_containers = Mentions()  # apart, since their items may be encoded in another way

    def value(self, value: Any, path: str, depth: int = 0) -> Node:
        kind = type(value)
        if kind is torch.Tensor:
            return self.tensor(value, path)
        if value is None or kind is str or kind is bool:
            return value
        if kind is float:
            return value if math.isfinite(value) else ["float", repr(value)]
        if kind is int:
            return value if -(2**63) <= value < 2**63 else ["int", hex(value)]
        if depth >= MAX_DEPTH:
            raise too_deep(path)
        if (node := self._mentions.recall(value, path, depth)) is None:
            node = self._compound(value, path, depth)
            self._mentions.remember(value, node)
        return node

    def _compound(self, value: Any, path: str, depth: int) -> Node:
        if codec := CODECS.get(type(value)):
            return ["custom", codec.name, self.value(codec.encode(value), path, depth + 1)]
        if isinstance(value, torch.Tensor):
            return self.tensor(value, path)
        node = self._container(value, path, depth, self.value)
        return self._other(value, path, depth) if node is None else node

    def container(
        self, value: Any, path: str, depth: int, encode: Callable[[Any, str, int], Node], *, instances: bool = False
    ) -> Node:
        """A list, a dict or the like, with `encode` applied to its items; None for anything else.

        With `instances`, the value is one of the program's classes, and `encode` is applied to its contents.
        """
        if depth >= MAX_DEPTH:
            raise too_deep(path)
        mentions = self._mentions_of_containers
        if (node := mentions.recall(value, path, depth)) is None:
            node = (self._instance if instances else self._container)(value, path, depth, encode)
            mentions.remember(value, node)
        return node

    def _container(self, value: Any, path: str, depth: int, encode: Callable[[Any, str, int], Node]) -> Node:
        kind = type(value)
        if kind is dict:
            return self.items(value, path, depth, encode)
        if kind is collections.OrderedDict or kind is collections.Counter:
            metadata = self.value(getattr(value, "_metadata", None), f"{path}/_metadata", depth + 1)
            return [kind.__name__, self.items(value, path, depth, encode), metadata]
        if kind is collections.defaultdict:
            factory = value.default_factory
            if factory is not None and FACTORIES.get(getattr(factory, "__name__", "")) is not factory:
                raise UnsupportedValueError(f"{path} is a defaultdict whose factory is code: use a built-in type")
            return ["defaultdict", self.items(value, path, depth, encode), factory and factory.__name__]
        if kind is set or kind is frozenset:
            # Sorted, since the order of iteration differs from rank to rank.
            return [kind.__name__, *sorted((self.value(item, f"{path}/item", depth + 1) for item in value), key=repr)]
        if SEQUENCES.get(kind.__name__) is kind:
            if len(value) > _FEW and stand_for_themselves(value):
                return [kind.__name__, *value]
            each = encode if kind is list else self.value
            return [kind.__name__, *[each(item, f"{path}/{index}", depth + 1) for index, item in enumerate(value)]]
        return None

    def items(self, mapping: Mapping[Any, Any], path: str, depth: int, encode: Callable[[Any, str, int], Node]) -> Node:
        if set(map(type, mapping)) <= {str}:
            if len(mapping) > _FEW and stand_for_themselves(mapping.values()):
                return dict(mapping.items())
            return {key: encode(item, f"{path}/{key}", depth + 1) for key, item in mapping.items()}
        node = ["dict"]
        for index, (key, item) in enumerate(mapping.items()):
            name = f"{path}/{key if type(key) is str or (type(key) is int and abs(key) < 2**63) else f'#{index}'}"
            node += [self.value(key, f"{name}/key", depth + 1), encode(item, name, depth + 1)]
        return node

    def tensor(self, tensor: torch.Tensor, path: str) -> Node:
        kind = type(tensor)
        if kind is not torch.Tensor or tensor.requires_grad:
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

    def _leaf(self, local: torch.Tensor, shape: torch.Size, sharding: Sharding | None, path: str) -> str:
        if local.is_conj() or local.is_neg():
            local = local.resolve_conj().resolve_neg()
        # An empty shard has no address, yet its rank must see the same ties as the others.
        if not (address := local.data_ptr()) and local.nbytes and (local.is_cpu or local.is_cuda):
            raise UnsupportedValueError(f"the memory of {path} has been freed, so it has no values to save")
        where: Any = address or (local.untyped_storage(), local.storage_offset())
        if where in self._tied:  # rare, and only then is the rest worth looking at
            where = (where, _view_of(local, shape))
            first = self._tied[where[0]]
            if tied := first if _view_of(first.local, first.shape) == where[1] else self._tied.get(where):
                return tied.name
        name = path
        while name in self._names:
            name += "'"
        self._names.add(name)
        self._tied[where] = leaf = Leaf(local, name, DTYPE_NAMES[local.dtype], shape, sharding, self.per_rank)
        self.leaves.append(leaf)
        return name

    def _special(self, tensor: torch.Tensor, path: str) -> Node:
        if torch.nn.parameter.is_lazy(tensor):
            return ["lazy"]
        if internals.is_fsdp1_parameter(tensor):
            raise UnsupportedValueError(f"{path}: {internals.FSDP1_REFUSAL}")
        parameter = isinstance(tensor, torch.nn.Parameter)
        if subclasses.is_wrapper(tensor):
            node = self._wrapper(tensor, path)
        elif is_dtensor(tensor):
            node = self._sharded(tensor, path)
        elif type(plain := tensor.detach()) is torch.Tensor:
            node = self.tensor(plain, path)
        else:
            raise _refusal(tensor, path)
        if parameter or tensor.requires_grad:
            return ["parameter" if parameter else "variable", node, tensor.requires_grad]
        return node

    def _sharded(self, dtensor: Any, path: str) -> Node:
        try:
            sharding = sharding_of(dtensor)
        except UnsupportedValueError as error:
            raise UnsupportedValueError(f"{path}: {error}") from None
        local = internals.local_of(dtensor)
        if type(local) not in (torch.Tensor, torch.nn.Parameter) or local.is_meta or local.layout is not torch.strided:
            raise UnsupportedValueError(
                f"{path} is a DTensor of a {type(local).__name__} on {local.device}, {local.layout}"
            )
        return self._part(local, dtensor.shape, sharding, path)

    def _part(self, local: torch.Tensor, shape: torch.Size, sharding: Sharding, path: str) -> Node:
        options = {"dtensor": True} | ({} if local.is_cpu else {"device": local.device.type})
        return ["tensor", self._leaf(local, shape, sharding, path), options]

    def _wrapper(self, tensor: torch.Tensor, path: str) -> Node:
        try:
            cls, parts, context, own_box = subclasses.flatten(tensor)
        except UnsupportedValueError as error:
            raise UnsupportedValueError(f"{path}: {error}") from None
        inner = {}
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

    def _other(self, value: Any, path: str, depth: int) -> Node:
        kind, name = type(value), type(value).__name__
        if kind is bytes or kind is bytearray:
            return [name, base64.b64encode(value).decode() if len(value) <= INLINE_BYTES else self.raw(value, path)]
        if kind is complex:
            return ["complex", self.value(value.real, path), self.value(value.imag, path)]
        if kind is collections.deque:
            return ["deque", self.value(list(value), path, depth), value.maxlen]
        if kind is torch.dtype or kind is torch.device or kind is torch.qscheme or kind is torch.layout:
            text = str(value).removeprefix("torch.")
            if kind is not torch.device and text not in TORCH_NAMES[name]:
                raise UnsupportedValueError(f"{path} is {value}, which distckpt does not know")
            return [name, text]
        if PATHS.get(name) is kind:
            return [name, str(value)]
        if NAMESPACES.get(name) is kind:
            return [name, self.value(vars(value), path, depth)]
        if (kind in (np.ndarray, np.memmap) or isinstance(value, np.generic)) and not value.dtype.hasobject:
            dtype = self.value(np.lib.format.dtype_to_descr(value.dtype), path, depth + 1)
            if isinstance(value, np.generic):
                return ["scalar", dtype, self.value(value.tobytes()[: value.dtype.itemsize], path)]
            data = array_bytes(value)
            stored = self.raw(value.tobytes(), path) if data is None else self.tensor(data, path)
            return ["ndarray", dtype, ["tuple", *value.shape], bool(np.isfortran(value)), stored]
        return self._instance(value, path, depth, self.value)

    def _instance(self, value: Any, path: str, depth: int, encode: Callable[[Any, str, int], Node]) -> Node:
        """An instance of one of the program's classes, with `encode` applied to its contents."""
        described = objects.describe(value)
        if described is None:
            raise _refusal(value, path)
        name, kind = described
        try:
            contents, details = kind.split(value)
        except UnsupportedValueError as error:
            raise UnsupportedValueError(f"{path}: {error}") from None
        return ["object", name, encode(contents, path, depth + 1), self.value(details, path, depth + 1)]


def stand_for_themselves(items: Collection[Any]) -> bool:
    """Whether each item is its own node. No loop runs in Python, since a list of indices may have millions."""
    kinds = set(map(type, items))
    if not kinds <= {int, float, bool}:
        return kinds <= {str, bool, type(None)}
    # A sum of magnitudes bounds each of them. NaN and the infinities fail too.
    try:
        return sum(map(abs, items)) < 2**63 or (kinds == {int} and min(items) >= -(2**63) and max(items) < 2**63)
    except OverflowError:  # an int beyond any float, beside a float
        return False


def array_bytes(array: "np.ndarray[Any, Any]") -> torch.Tensor | None:
    """A tensor over the array's own memory, if that is in row-major order and may be written."""
    if not (array.flags.c_contiguous and array.flags.writeable and array.nbytes):
        return None
    return torch.from_numpy(np.asarray(array).reshape(-1).view(np.uint8))


def _view_of(local: torch.Tensor, shape: tuple[int, ...]) -> object:
    return local.dtype, shape, local.stride(), local.device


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


def _refusal(value: object, path: str) -> UnsupportedValueError:
    cls = type(value)
    kind = f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
    problem = f"{path} is a {kind}{' of objects' if cls is np.ndarray else ''}, which cannot be saved without pickle"
    if isinstance(value, type):
        problem = f"{path} is the class {value.__qualname__}, which is saved by its name only if it is registered"
        cls = value
    if has_only_attributes(cls) and cls is not object:
        return UnsupportedValueError(
            f"{problem}. To save it by its attributes, add to the script `{registration_line(cls)}`"
        )
    return UnsupportedValueError(
        f"{problem}. Turn it into plain values, or call distckpt.register_type(cls, encode, decode)"
    )
