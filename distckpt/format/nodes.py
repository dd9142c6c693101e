"""The type of a tree, and its nodes' fields by name.

A tree is JSON, so that a save builds and writes it with no conversion. An object is a dict with string keys, and an
array is a tag followed by that tag's fields. `trees.py` checks every tree that is read against the grammar, which is
why the casts here hold.
"""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypedDict, cast

if TYPE_CHECKING:
    Node: TypeAlias = bool | int | float | str | list["Node"] | dict[str, "Node"] | None
else:
    Node = Any  # so that `schema.parse` leaves a tree to the grammar's own check

_SCALARS = {type(None), bool, int, float, str}
_WRAPPERS = {"stateful", "inner", "per_rank", "parameter", "variable", "module", "optimizer"}
_WRAPPERS |= {"OrderedDict", "Counter", "defaultdict", "deque", "Namespace", "SimpleNamespace"}


def tag_of(node: Node) -> str | None:
    return str(node[0]) if type(node) is list and node else None


def fields_of(node: Node) -> list[Node]:
    """What follows the tag, such as the items of a list. Nothing for a node without a tag."""
    return node[1:] if type(node) is list else []


def contents_of(node: Node) -> Node:
    """What a node wraps: the state of a "stateful", the tensor of a "parameter", the items of an "OrderedDict"."""
    if type(node) is not list or node[0] not in _WRAPPERS:
        raise TypeError(f"a {tag_of(node) or type(node).__name__} wraps no other node")
    return node[1]


def integers_of(node: Node) -> tuple[int, ...]:
    """A saved shape, or strides."""
    return tuple(cast("list[int]", fields_of(node)))


def is_flat(items: Iterable[Any]) -> bool:
    """Whether all items are JSON's scalars. Far quicker than a loop, which counts for a list of millions."""
    return _SCALARS.issuperset(map(type, items))


def nodes_in(node: Node) -> Iterator[list[Node]]:
    """Every tagged node of a tree."""
    stack = [node]
    while stack:
        node = stack.pop()
        if type(node) is list:
            yield node
            if node[0] != "tensor" and not is_flat(node):
                stack += node[:0:-1]
        elif type(node) is dict:
            stack += reversed(node.values())


class TensorOptions(TypedDict, total=False):
    device: str  # its type, unless that was the CPU
    strides: Node
    dtensor: bool
    model: Node  # with the first parameter of a model that has no node of its own: its constants and buckets
    of: Node  # the name of the parameter that it belongs to, where only its position says so


def tensor_name(node: Node) -> str:
    """The name in the manifest of a "tensor" node. A function, and no class, since a load meets very many."""
    return cast("list[str]", node)[1]


def tensor_names_in(node: Node) -> list[str]:
    return [tensor_name(found) for found in nodes_in(node) if found[0] == "tensor"]


def options_of(node: Node) -> TensorOptions:
    """What a "tensor" node says of its device, strides and sharding. Nothing for any other node."""
    return cast(TensorOptions, node[2]) if type(node) is list and node[0] == "tensor" and len(node) > 2 else {}


def _fields_if(tag: str, node: Node) -> list[Any] | None:
    return node[1:] if type(node) is list and node[0] == tag else None


class ArrayNode(NamedTuple):
    dtype: Node
    shape: Node
    is_fortran: bool
    data: Node  # a tensor of bytes

    @staticmethod
    def of(node: Node) -> "ArrayNode | None":
        return ArrayNode(*fields) if (fields := _fields_if("ndarray", node)) else None


class DequeNode(NamedTuple):
    items: Node
    maxlen: int | None

    @staticmethod
    def of(node: Node) -> "DequeNode | None":
        return DequeNode(*fields) if (fields := _fields_if("deque", node)) else None


class GeneratorNode(NamedTuple):
    kind: str
    state: Node  # a tensor

    @staticmethod
    def of(node: Node) -> "GeneratorNode | None":
        return GeneratorNode(*fields) if (fields := _fields_if("generator", node)) else None


class CustomNode(NamedTuple):
    """A value of a type that the program has registered."""

    codec: str
    contents: Node

    @staticmethod
    def of(node: Node) -> "CustomNode | None":
        return CustomNode(*fields) if (fields := _fields_if("custom", node)) else None


class ObjectNode(NamedTuple):
    """An instance of one of the program's classes."""

    class_name: str
    contents: Node
    details: dict[str, Node]

    @staticmethod
    def of(node: Node) -> "ObjectNode | None":
        return ObjectNode(*fields) if (fields := _fields_if("object", node)) else None


class _RequiredOuterFields(TypedDict):
    name: str
    dtype: str
    shape: Node
    strides: Node


class OuterTensor(_RequiredOuterFields, total=False):
    """What a tensor subclass says of itself."""

    dtensor: bool
    offsets: Node  # with `sizes`, the part that one rank held
    sizes: Node


class SubclassNode(NamedTuple):
    class_name: str
    inner: dict[str, Node]
    context: Node
    outer: OuterTensor

    @staticmethod
    def of(node: Node) -> "SubclassNode | None":
        return SubclassNode(*fields) if (fields := _fields_if("subclass", node)) else None


class _RequiredModuleFields(TypedDict):
    state: dict[str, Node]
    metadata: Node
    ddp: dict[str, Node]  # by the prefix of each DDP module, a list of the names that it ignores


class ModuleFields(_RequiredModuleFields, total=False):
    trainable: Node
    constants: Node
    running: Node
    buckets: Node
    buffers: Node  # a dict, whose keys are the names in the state that are no parameters
    # Never stored. The names of someone else's file have been fitted to the live module, so any that are absent may
    # be. This lists those that the module must be given as new values.
    matched: Node


def module_fields(node: Node) -> ModuleFields | None:
    return fields[0] if (fields := _fields_if("module", node)) else None


_OptimizerFields = TypedDict(
    "_OptimizerFields",
    {
        "class": str,
        "groups": dict[str, Node],  # by label
        "params": dict[str, Node],  # see `ParameterNode`
        "state": dict[str, Node],
        "other_state": Node,
    },
)


class OptimizerFields(_OptimizerFields, total=False):
    parameters: Node
    gradients: Node
    inner: Node
    placements: Node
    extra: Node


def optimizer_fields(node: Node) -> OptimizerFields | None:
    return fields[0] if (fields := _fields_if("optimizer", node)) else None


def optimizer_node(fields: OptimizerFields) -> Node:
    return ["optimizer", cast(Node, fields)]


class ParameterNode(NamedTuple):
    """One of a saved optimizer's "params"."""

    position: int
    group: str  # its label
    shape: tuple[int, ...]

    @staticmethod
    def of(node: Node) -> "ParameterNode":
        _, position, group, *shape = cast("list[Any]", node)
        return ParameterNode(position, group, tuple(shape))
