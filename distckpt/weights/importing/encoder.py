"""A file's values as trees, whose tensors stay in the file."""

from dataclasses import dataclass
from typing import Any

from distckpt.errors import StateMismatchError
from distckpt.format.nodes import Node
from distckpt.tensors.lazy import ComputedTensor, LazyTensor
from distckpt.tensors.sharding import DTYPE_NAMES
from distckpt.values.encode import Encoder
from distckpt.weights.formats.blobs import StoredTensor, parsing
from distckpt.weights.importing.objects import rebuilt
from distckpt.weights.source import refuse_opaque


@dataclass(frozen=True, eq=False)
class Encoded:
    """Stands, among a file's values, for a part that is a tree already."""

    node: Node


class FileEncoder(Encoder):
    """One walk over a file's values, on the caller's thread. Tensors get the names that a save would give them."""

    def __init__(self, label: str) -> None:
        super().__init__()
        self.label = label
        self.scope = ""  # tensors that are tied in the file stay tied only within one scope
        self._lazy: dict[str, LazyTensor] = {}
        self._lazy_names: dict[tuple[str, int], str] = {}

    def tensors(self) -> dict[str, LazyTensor]:
        """All that the trees name. Those of arrays, generators and rebuilt objects are in memory."""
        return self._lazy | {leaf.name: ComputedTensor.of(leaf.local) for leaf in self.leaves}

    def rebuilt(self, value: Any, path: str) -> Any:
        """With its configs and small values rebuilt. Raises if any other object is left in it."""
        with parsing(self.label):
            value = rebuilt(value)
        refuse_opaque({path: value}, self.label)
        return value

    def plain(self, value: Any, path: str, depth: int = 0) -> Node:
        """The tree of a value as the file has it."""
        return self.value(self.rebuilt(value, path), path, depth)

    def value(self, value: Any, path: str, depth: int = 0) -> Node:
        if isinstance(value, Encoded):
            return value.node
        if isinstance(value, LazyTensor):
            options: dict[str, Node] = {"strides": ["tuple", *value.stride]} if isinstance(value, StoredTensor) else {}
            return self.lazy(value, path, options)
        return super().value(value, path, depth)

    def lazy(self, tensor: LazyTensor, path: str, options: dict[str, Node]) -> Node:
        """`options` are the `TensorOptions` for the case that the tensor is built anew."""
        if tensor.dtype not in DTYPE_NAMES:
            raise StateMismatchError(f"{path} has the dtype {tensor.dtype}, which distckpt does not know")
        if isinstance(tensor, StoredTensor):
            tensor.check_size()
        key = self.scope, id(tensor)
        if key not in self._lazy_names:
            self._lazy_names[key] = name = self._new_name(path)
            self._lazy[name] = tensor
        return ["tensor", self._lazy_names[key], options]
