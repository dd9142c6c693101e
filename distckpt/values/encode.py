"""Plain values to a tree of JSON and a list of tensors."""

import argparse
import base64
import collections
import math
import pathlib
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch

from distckpt.errors import UnsupportedValueError
from distckpt.format.nodes import Node
from distckpt.format.trees import TORCH_NAMES
from distckpt.tensors import subclasses
from distckpt.values import objects
from distckpt.values.encode_tensors import Leaf as Leaf
from distckpt.values.encode_tensors import TensorEncoder
from distckpt.values.mentions import MAX_DEPTH as MAX_DEPTH
from distckpt.values.mentions import Mentions, too_deep
from distckpt.values.objects.registry import CODECS as CODECS
from distckpt.values.objects.registry import refusal

INLINE_BYTES = 1024
_FEW = 16  # items; with more, it pays to look for a container that can be copied as it is

SEQUENCES: dict[str, type] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}
NAMESPACES = {kind.__name__: kind for kind in (argparse.Namespace, types.SimpleNamespace)}
PATHS = {kind.__name__: kind for kind in (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)}
MAPPINGS = {kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)}
FACTORIES = {kind.__name__: kind for kind in (int, float, bool, str, bytes, collections.deque)} | SEQUENCES | MAPPINGS


class Encoder(TensorEncoder):
    """One walk over values, on the caller's thread. The trees that it returns share nothing with those values."""

    def __init__(self) -> None:
        super().__init__()
        self._mentions = Mentions()
        # Apart, since the objects in a container are encoded in one way in the state, and another in a state dict.
        self._mentions_of_containers = {False: Mentions(), True: Mentions()}
        self.in_state_dict = False

    def value(self, value: Any, path: str, depth: int = 0) -> Node:
        kind = type(value)
        if kind is torch.Tensor:
            return self.tensor(value, path)
        if value is None or kind is str or kind is bool:
            return value  # type: ignore[no-any-return]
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
        if type(value) is subclasses.OwnPart:
            return self.wrapper(value.dtensor, path, own_part=True)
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
        mentions = self._mentions_of_containers[self.in_state_dict]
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
            return ["defaultdict", self.items(value, path, depth, encode), factory.__name__ if factory else None]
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
        node: list[Node] = ["dict"]
        for index, (key, item) in enumerate(mapping.items()):
            name = f"{path}/{key if type(key) is str or (type(key) is int and abs(key) < 2**63) else f'#{index}'}"
            node += [self.value(key, f"{name}/key", depth + 1), encode(item, name, depth + 1)]
        return node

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
            raise refusal(value, path)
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
