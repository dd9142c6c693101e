"""Configs and other objects that can be changed in place: a dataclass, a pydantic model, OmegaConf, a namespace."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from distckpt.format.trees import Node, tag_of
from distckpt.state import objects
from distckpt.state.adapters.base import Adapter
from distckpt.state.encode import NAMESPACES
from distckpt.state.objects.classes import same_name
from distckpt.state.plan import Finish

if TYPE_CHECKING:
    from distckpt.state.binding import Binding
    from distckpt.state.capture import Walk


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
        return binding.item(vars(obj), node[1], path, depth)


def encode_object(walk: Walk, obj: Any, path: str, depth: int) -> Node:
    """It may hold modules and the like, as a dict may. In a state dict it is built anew, so there it may not."""
    if walk.in_state_dict or objects.held_by(obj) is None:
        return walk.value(obj, path, depth)
    return walk.container(obj, path, depth, walk.item, instances=True)


def bind_object(binding: Binding, obj: Any, node: Node, path: str, depth: int) -> Finish | None:
    """The object keeps its identity, since the loop may know it by another name. Attributes that are new stay."""
    kind = objects.kind_of(type(obj))
    if kind is None or tag_of(node) != "object" or not same_name(type(obj), node[1]):
        return None
    if not binding.takes(obj, node):
        return None
    held, saved = objects.held_by(obj), node[2]
    contents = binding.new_value(saved, None, path) if held is None else binding.item(held, saved, path, depth + 1)
    details = binding.new_value(node[3], None, path)
    return lambda: kind.update(obj, contents(), details())
