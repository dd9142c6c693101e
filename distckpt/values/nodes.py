"""Walk a saved tree side by side with a live value."""

from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch

from distckpt.format.nodes import Node, contents_of, fields_of, is_flat, nodes_in, options_of, tag_of, tensor_name

OBJECT_TAGS = ("module", "optimizer", "stateful", "generator")  # saved from a live object, and of no use without one
_DICT_SUBCLASSES = ("OrderedDict", "Counter", "defaultdict")


def holds_objects(node: Node) -> bool:
    return any(found[0] in OBJECT_TAGS for found in nodes_in(node))


def holds_plain_values(node: Node) -> bool:
    """Whether a tree has anything but tensors, modules, optimizers, generators and the containers around them."""
    tag = tag_of(node)
    if tag in ("tensor", "parameter", "module", "optimizer", "generator"):
        return False
    if tag in ("stateful", "inner"):
        return holds_plain_values(contents_of(node))
    children = children_of(node)
    return any(map(holds_plain_values, children.values())) if children else items_of(node) is None


def dense_name(node: Node) -> str | None:
    """The stored tensor that a node is, if it is simply one."""
    if tag_of(node) in ("parameter", "variable"):
        node = contents_of(node)
    return tensor_name(node) if tag_of(node) == "tensor" else None


def add_options(node: Node, options: dict[str, Node]) -> None:
    """Add to the options of all tensors in a tree that is being made, in place."""
    for found in nodes_in(node):
        if found[0] == "tensor":
            found[:] = ["tensor", tensor_name(found), {**cast("dict[str, Node]", options_of(found)), **options}]


def items_of(node: Node) -> dict[Any, Node] | None:
    """The items of a saved dict whose keys are scalars. None for any other node."""
    if tag_of(node) in _DICT_SUBCLASSES:
        node = contents_of(node)
    if type(node) is dict:
        return node
    if tag_of(node) == "dict" and is_flat(keys := fields_of(node)[::2]):
        return dict(zip(keys, fields_of(node)[1::2], strict=True))
    return None


def children_of(node: Node) -> dict[Any, Node]:
    """The items of a saved dict by key, or of a saved list or tuple by index, unless all of these are scalars."""
    if tag_of(node) in ("list", "tuple"):
        items = fields_of(node)
        return {} if is_flat(items) else dict(enumerate(items))
    return items_of(node) or {}


def with_children(node: Node, children: dict[Any, Node]) -> Node:
    """A container of the same type as `node` that holds `children`."""
    if tag_of(node) in ("list", "tuple"):
        return [tag_of(node), *children.values()]
    if tag_of(node) in _DICT_SUBCLASSES:
        items, *details = fields_of(node)
        return [tag_of(node), with_children(items, children), *details]
    if all(type(key) is str for key in children):
        return children
    return ["dict", *(part for item in children.items() for part in item)]


def live_children(value: Any) -> Mapping[Any, Any]:
    """What `children_of` is for a node."""
    if isinstance(value, list | tuple):
        return {} if is_flat(value) else dict(enumerate(value))
    return value if isinstance(value, dict) else {}


def attributes_of(obj: object, kind: type) -> Iterator[tuple[str, Any]]:
    """The attributes of this type, and such items of attributes that are lists or dicts."""
    for name, value in getattr(obj, "__dict__", {}).items():
        if isinstance(value, kind):
            yield name, value
        else:
            yield from ((f"{name}[{key!r}]", v) for key, v in live_children(value).items() if isinstance(v, kind))


def tensors_in(value: Any, path: str, searched: set[int] | None = None) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in nested dicts, lists and tuples, with their paths. A container counts only where it is first."""
    searched = set() if searched is None else searched
    if isinstance(value, torch.Tensor):
        yield path, value
    elif id(value) not in searched:
        searched.add(id(value))
        for key, item in live_children(value).items():
            yield from tensors_in(item, f"{path}/{key}", searched)


def paired_tensors(value: Any, node: Node) -> Iterator[tuple[torch.Tensor, Node]]:
    """Each tensor in `value` with the node that was saved in its place, if there is one."""
    if isinstance(value, torch.Tensor):
        yield value, node
    elif live := live_children(value):
        for key, child in children_of(node).items():
            if key in live:
                yield from paired_tensors(live[key], child)


def missing_tensors(value: Any, node: Node, path: str) -> Iterator[str]:
    """The paths of the tensors in `value` that lie under a key that the saved dict lacks."""
    live, saved = live_children(value), items_of(node)
    if saved is None:
        for key, child in children_of(node).items():
            yield from missing_tensors(live.get(key), child, f"{path}/{key}")
        return
    for key, item in live.items():
        if key in saved:
            yield from missing_tensors(item, saved[key], f"{path}/{key}")
        else:
            yield from (name for name, _ in tensors_in(item, f"{path}/{key}"))
