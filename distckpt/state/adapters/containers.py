"""Dicts, lists, `PerRank`, and the plain values that they hold."""

import logging
from collections import deque
from typing import Any

import torch

from distckpt.errors import UnsupportedValueError
from distckpt.format.nodes import (
    DequeNode,
    Node,
    contents_of,
    fields_of,
    is_flat,
    module_fields,
    optimizer_fields,
    tag_of,
    tensor_names_in,
)
from distckpt.state.adapters.base import Adapter
from distckpt.state.adapters.objects import bind_object, encode_object
from distckpt.state.adapters.parts import bind_parts
from distckpt.state.binding import Binding
from distckpt.state.kinds import classify
from distckpt.state.optim.optimizers import shape_of
from distckpt.state.plan import Finish, Note, nothing
from distckpt.state.walk import Walk
from distckpt.state.wrappers import PerRank
from distckpt.tensors.holdings import local_of
from distckpt.values.decode import decode
from distckpt.values.generators import RNG
from distckpt.values.nodes import OBJECT_TAGS, children_of, dense_name, holds_objects, live_children


class DictAdapter(Adapter):
    kind = "dict"

    def matches(self, obj: Any) -> bool:
        return isinstance(obj, dict)

    def encode(self, walk: Walk, obj: Any, path: str, depth: int) -> Node:
        node = _encode_container(walk, obj, dict, path, depth)
        if not walk.dry_run:
            walk.live.positions.label_optimizer_state(obj, node)
        return node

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
        items = node if tag == "dict" else contents_of(node)
        if type(items) is not dict:
            keys, children = fields_of(items)[::2], fields_of(items)[1::2]
            if any(map(tensor_names_in, keys)):
                return _bind_keyed_by_tensors(binding, obj, items, path)
            items = dict(zip(map(decode, keys), children, strict=True))
        steps = {
            key: binding.item(obj.get(key), child, f"{path}/{key}", depth + 1)
            for key, child in items.items()
            if key in obj or tag_of(child) not in OBJECT_TAGS
        }
        spare = {key: child for key, child in items.items() if key not in steps}
        for key in obj.keys() - steps.keys():
            if binding.is_object(obj[key]) and path != RNG:
                _note_new_object(binding, obj[key], spare, f"{path}/{key}")

        def finish() -> None:
            values = {key: step() for key, step in steps.items()}
            values |= {key: value for key, value in obj.items() if key not in values}
            obj.clear()  # so that the saved order comes back too
            for key, value in values.items():
                obj[key] = value

        return finish


def _note_new_object(binding: Binding, obj: Any, spare: dict[Any, Node], path: str) -> None:
    """`spare` are the saved objects of the same dict that have no place here. If one would fit, `obj` was renamed."""
    plan = binding.plan
    if old_keys := [key for key, node in spare.items() if _would_fit(binding, obj, node)]:
        plan.problems.append(
            f"{path} is not in the checkpoint, which has one like it under {old_keys[0]!r}: keep that key, or add it "
            "to the dict after the load to start it afresh"
        )
    else:
        plan.notes.append(Note(logging.INFO, f"{path} is new since the checkpoint, and is left as it is"))


def _would_fit(binding: Binding, obj: Any, node: Node) -> bool:
    """By the names that it holds, and for a module by their shapes too."""
    live = binding.live
    if (module := module_fields(node)) and (view := live.view_as("module", obj)):
        stored = {name: tensor for name, child in module["state"].items() if (tensor := dense_name(child))}
        shapes = {name: binding.plan.targets.record(tensor).shape for name, tensor in stored.items()}
        return bool(shapes) and all(
            isinstance(here := view.state.get(name), torch.Tensor) and shape_of(here) == shape
            for name, shape in shapes.items()
        )
    if (optimizer := optimizer_fields(node)) and (view := live.view_as("optimizer", obj)):
        return bool(view.parameters.keys() == optimizer["params"].keys())
    if tag_of(node) == "stateful" and classify(obj)[0] in ("stateful", "optimizer", "module"):
        names = live_children(live.state_if_any(obj)).keys()
        return bool(names) and names == children_of(contents_of(node)).keys()
    return False


def _bind_keyed_by_tensors(binding: Binding, obj: dict[Any, Any], items: Node, path: str) -> Finish:
    """A key that is a parameter of the model is to stay that very parameter."""

    def identity(key: object) -> object:
        return (local_of(key).data_ptr(), key.shape) if isinstance(key, torch.Tensor) else key

    build = binding.new_value(items, None, path)
    live_keys = {identity(key): key for key in obj}
    return lambda: dict.update(obj, {live_keys.get(identity(key), key): value for key, value in build().items()})


class ListAdapter(Adapter):
    kind = "list"

    def matches(self, obj: Any) -> bool:
        return isinstance(obj, list)

    def encode(self, walk: Walk, obj: Any, path: str, depth: int) -> Node:
        node = _encode_container(walk, obj, list, path, depth)
        if not walk.dry_run:
            walk.live.positions.label_list(obj, node)
        return node

    def bind(self, binding: Binding, obj: list[Any], node: Node, path: str, depth: int) -> Finish | None:
        if tag_of(node) == "object":
            return bind_object(binding, obj, node, path, depth)
        if finish := bind_parts(binding, obj, node, path):
            return finish
        if tag_of(node) != "list" or not binding.takes(obj, node):
            return None
        saved = fields_of(binding.live.positions.align_list(binding.plan, obj, node, path))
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
        return binding.item(obj.obj, contents_of(node) if tag_of(node) == "per_rank" else node, path, 0)


class ValueAdapter(Adapter):
    """Anything else. It is replaced, but for a set or a deque, which the loop may know by another name."""

    kind = "value"

    def matches(self, obj: Any) -> bool:
        return True

    def bind(self, binding: Binding, obj: Any, node: Node, path: str, depth: int) -> Finish | None:
        if type(obj) not in (set, deque) or tag_of(node) != type(obj).__name__:
            return None
        if ((saved := DequeNode.of(node)) and saved.maxlen != obj.maxlen) or not binding.takes(obj, node):
            return None
        build = binding.new_value(node, obj, path)

        def finish() -> None:
            items = build()
            obj.clear()
            if type(obj) is set:
                obj.update(items)
            else:
                obj.extend(items)

        return finish
