"""Configs and other objects that can be changed in place: a dataclass, a pydantic model, OmegaConf, a namespace."""

from typing import Any

from distckpt.classes import same_name
from distckpt.format.nodes import Node, ObjectNode, contents_of, tag_of
from distckpt.state.adapters.base import Adapter
from distckpt.state.binding import Binding
from distckpt.state.plan import Finish
from distckpt.state.walk import Walk
from distckpt.values import objects
from distckpt.values.encode import NAMESPACES


class ObjectAdapter(Adapter):
    kind = "object"

    def matches(self, obj: Any) -> bool:
        kind = objects.kind_of(type(obj))
        return kind.is_mutable(obj) if kind else type(obj) in NAMESPACES.values()

    def encode(self, walk: Walk, obj: Any, path: str, depth: int) -> Node:
        return encode_object(walk, obj, path, depth)

    def bind(self, binding: Binding, obj: Any, node: Node, path: str, depth: int) -> Finish | None:
        if type(obj) not in NAMESPACES.values():
            return bind_object(binding, obj, node, path, depth)
        if depth or tag_of(node) not in NAMESPACES:
            return None
        return binding.item(vars(obj), contents_of(node), path, depth)


def encode_object(walk: Walk, obj: Any, path: str, depth: int) -> Node:
    """It may hold modules and the like, as a dict may. In a state dict it is built anew, so there it may not."""
    if walk.in_state_dict or objects.held_by(obj) is None:
        return walk.value(obj, path, depth)
    return walk.container(obj, path, depth, walk.item, instances=True)


def bind_object(binding: Binding, obj: Any, node: Node, path: str, depth: int) -> Finish | None:
    """The object keeps its identity, since the loop may know it by another name. Attributes that are new stay."""
    kind, saved = objects.kind_of(type(obj)), ObjectNode.of(node)
    if kind is None or saved is None or not same_name(type(obj), saved.class_name):
        return None
    if not binding.takes(obj, node):
        return None
    if (held := objects.held_by(obj)) is None:
        contents = binding.new_value(saved.contents, None, path)
    else:
        contents = binding.item(held, saved.contents, path, depth + 1)
    details = binding.new_value(saved.details, None, path)
    return lambda: kind.update(obj, contents(), details())
