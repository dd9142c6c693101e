"""Dicts, lists, `PerRank`, and the plain values that they hold."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any

import torch

from distckpt.errors import UnsupportedValueError
from distckpt.format.trees import Node, is_flat, nodes_in, tag_of
from distckpt.state.adapters.base import Adapter, nothing
from distckpt.state.adapters.objects import bind_object, encode_object
from distckpt.state.adapters.parts import bind_parts
from distckpt.state.decode import decode
from distckpt.state.generators import RNG
from distckpt.state.nodes import OBJECT_TAGS, holds_objects
from distckpt.state.plan import Finish
from distckpt.state.tensors import local_part
from distckpt.state.wrappers import PerRank

if TYPE_CHECKING:
    from distckpt.state.binding import Binding
    from distckpt.state.capture import Walk


class DictAdapter(Adapter):
    kind = "dict"

    def matches(self, obj: Any) -> bool:
        return isinstance(obj, dict)

    def encode(self, walk: Walk, obj: Any, path: str, depth: int) -> Node:
        return _encode_container(walk, obj, dict, path, depth)

    def bind(self, binding: Binding, obj: dict[Any, Any], node: Node, path: str, depth: int) -> Finish | None:
        tag = "dict" if type(node) is dict else tag_of(node)
        if tag == "object":
            return bind_object(binding, obj, node, path, depth)
        if tag not in ("dict", "OrderedDict", "Counter", "defaultdict"):
            return None
        if depth and tag != type(obj).__name__ and not holds_objects(node):
            return None
        if not binding.takes(obj, node):
            return None
        items = node if tag == "dict" else node[1]
        if type(items) is not dict:
            if any(found[0] == "tensor" for key in items[1::2] for found in nodes_in(key)):
                return _bind_keyed_by_tensors(binding, obj, items, path)
            items = dict(zip(map(decode, items[1::2]), items[2::2], strict=True))
        steps = {
            key: binding.item(obj.get(key), child, f"{path}/{key}", depth + 1)
            for key, child in items.items()
            if key in obj or tag_of(child) not in OBJECT_TAGS
        }
        for key in obj.keys() - steps.keys():
            if binding.is_object(obj[key]) and path != RNG:
                binding.plan.warn(f"{path}/{key} is not in the checkpoint, and is left as it is")

        def finish() -> None:
            values = {key: step() for key, step in steps.items()}
            values |= {key: value for key, value in obj.items() if key not in values}
            obj.clear()  # so that the saved order comes back too
            for key, value in values.items():
                obj[key] = value

        return finish


def _bind_keyed_by_tensors(binding: Binding, obj: dict[Any, Any], items: Node, path: str) -> Finish:
    """A key that is a parameter of the model is to stay that very parameter."""

    def identity(key: object) -> object:
        return (local_part(key)[0].data_ptr(), key.shape) if isinstance(key, torch.Tensor) else key

    build = binding.new_value(items, None, path)
    live_keys = {identity(key): key for key in obj}
    return lambda: dict.update(obj, {live_keys.get(identity(key), key): value for key, value in build().items()})


class ListAdapter(Adapter):
    kind = "list"

    def matches(self, obj: Any) -> bool:
        return isinstance(obj, list)

    def encode(self, walk: Walk, obj: Any, path: str, depth: int) -> Node:
        return _encode_container(walk, obj, list, path, depth)

    def bind(self, binding: Binding, obj: list[Any], node: Node, path: str, depth: int) -> Finish | None:
        if tag_of(node) == "object":
            return bind_object(binding, obj, node, path, depth)
        if finish := bind_parts(binding, obj, node, path):
            return finish
        if tag_of(node) != "list" or not binding.takes(obj, node):
            return None
        saved = node[1:]
        if is_flat(saved) and is_flat(obj):
            return lambda: obj.__setitem__(slice(None), saved)
        too_many = any(binding.is_object(item) for item in obj[len(saved) :])
        too_few = any(tag_of(child) in OBJECT_TAGS for child in saved[len(obj) :])
        if too_many or too_few:
            binding.plan.problems.append(f"{path} has {len(obj)} items here and {len(saved)} in the checkpoint")
        steps = [
            binding.item(obj[index] if index < len(obj) else None, child, f"{path}/{index}", depth + 1)
            for index, child in enumerate(saved)
        ]

        def finish_items() -> None:
            obj[:] = [step() for step in steps]

        return finish_items


def _encode_container(walk: Walk, obj: Any, base: type, path: str, depth: int) -> Node:
    """An entry is restored in place, so if its own type cannot be saved, that of its base class will do."""
    try:
        node = walk.container(obj, path, depth, walk.item)
    except UnsupportedValueError:
        if depth or not hasattr(obj, "default_factory"):
            raise
        node = None
    if node is not None:
        return node
    return encode_object(walk, obj, path, depth) if depth else walk.item(base(obj), path, depth)


class PerRankAdapter(Adapter):
    kind = "per_rank"

    def matches(self, obj: Any) -> bool:
        return isinstance(obj, PerRank)

    def encode(self, walk: Walk, obj: PerRank, path: str, depth: int) -> Node:
        before, walk.per_rank = walk.per_rank, True
        node = walk.item(obj.obj, path, depth)
        walk.per_rank = before
        return ["per_rank", node]

    def bind(self, binding: Binding, obj: PerRank, node: Node, path: str, depth: int) -> Finish:
        if obj.obj is None or not binding.has_saved_ranks(path):
            return nothing
        # What it wraps cannot be replaced, so that is bound as an entry is.
        return binding.item(obj.obj, node[1] if tag_of(node) == "per_rank" else node, path, 0)


class ValueAdapter(Adapter):
    """Anything else. It is replaced, but for a set or a deque, which the loop may know by another name."""

    kind = "value"

    def matches(self, obj: Any) -> bool:
        return True

    def bind(self, binding: Binding, obj: Any, node: Node, path: str, depth: int) -> Finish | None:
        if type(obj) not in (set, deque) or tag_of(node) != type(obj).__name__:
            return None
        if (type(obj) is deque and node[2] != obj.maxlen) or not binding.takes(obj, node):
            return None
        build = binding.new_value(node, None, path)

        def finish() -> None:
            items = build()
            obj.clear()
            if type(obj) is set:
                obj.update(items)
            else:
                obj.extend(items)

        return finish
