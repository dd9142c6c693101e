"""Any object with `state_dict` and `load_state_dict`: a scheduler, a scaler, a wrapper around a model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.optim.swa_utils import SWALR

from distckpt.format.trees import Node, tag_of
from distckpt.state import meta_device, settings
from distckpt.state.adapters.base import Adapter
from distckpt.state.adapters.optimizers import bind_optimizer, encode_optimizer
from distckpt.state.identity import storage_of
from distckpt.state.nodes import (
    children_of,
    holds_objects,
    items_of,
    live_children,
    missing_tensors,
    paired_tensors,
    with_children,
)
from distckpt.state.plan import Finish, is_dense_tensor
from distckpt.state.wording import abridged
from distckpt.state.wrappers import PlainValue

if TYPE_CHECKING:
    from distckpt.state.binding import Binding
    from distckpt.state.capture import Walk

COPIED_BELOW = 1 << 20  # bytes; a smaller state is not worth the checks that reading in place needs


class StatefulAdapter(Adapter):
    kind = "stateful"

    def matches(self, obj: Any) -> bool:
        # Asked of the class where the object is a dict, since some answer to any attribute.
        asked = type(obj) if isinstance(obj, dict) else obj
        methods = (getattr(asked, name, None) for name in ("state_dict", "load_state_dict"))
        return all(map(callable, methods)) and not isinstance(obj, type)

    def encode(self, walk: Walk, obj: Any, path: str, depth: int) -> Node:
        if isinstance(obj, PlainValue):
            return ["stateful", walk.value(obj.value, path, depth)]
        state = walk.live.state_if_any(obj) if walk.dry_run else walk.live.state_of(obj)
        if view := walk.live.view_as("optimizer", obj):
            return encode_optimizer(walk, view, path)
        if isinstance(obj, SWALR) and state:  # older torch includes a function, which the constructor chooses anyway
            state = {key: value for key, value in state.items() if key != "anneal_func"}
        return ["stateful", walk.state_dict(state, path, depth)]

    def bind(self, binding: Binding, obj: Any, node: Node, path: str, depth: int) -> Finish | None:
        plan = binding.plan
        if tag_of(node) == "optimizer" and (view := binding.live.view_as("optimizer", obj, saved_as_one=True)):
            return bind_optimizer(plan, view, node[1], path, required=path == plan.entry)
        if tag_of(node) != "stateful":
            return binding.parts(obj, node, path)
        current, tree = binding.live.state_if_any(obj), node[1]

        if missing := list(missing_tensors(current, tree, path)):
            plan.warn(f"The checkpoint lacks {abridged(missing)}, so load_state_dict is not given that")
        if items_of(tree) == {} and not isinstance(obj, torch.amp.GradScaler):  # a disabled scaler has no state
            plan.warn(f"{path} saved nothing, so it starts afresh: its state_dict() was empty")

        pairs = [(live, saved) for live, saved in paired_tensors(current, tree) if is_dense_tensor(live)]
        if sum(live.numel() * live.itemsize for live, _ in pairs) >= COPIED_BELOW:
            plan.lend((live, saved) for live, saved in pairs if storage_of(live) not in binding.module_storages)
        for live, saved in pairs:
            plan.refer(live, saved)
        for warning in meta_device.warnings_for_wrapper(obj, pairs, path):
            plan.warn(warning)

        inner_steps: list[Finish] = []
        if holds_objects(tree):
            tree = _bind_inner_objects(binding, current, tree, path, inner_steps)
        build = binding.new_value(tree, current, path, obj)
        note_overrides = settings.compare_schedule(obj, current, path)

        def finish() -> None:
            for step in inner_steps:
                step()
            saved = build()
            for warning in note_overrides(saved):
                plan.warn(warning)
            meta_device.load_into(obj, current, saved, path)

        return finish


def _bind_inner_objects(binding: Binding, current: Any, node: Node, path: str, steps: list[Finish]) -> Any:
    """Objects in a state dict are restored in place. Returns the tree with the live objects in place of theirs."""
    if tag_of(node) == "inner":
        if binding.is_object(current):
            steps.append(binding.item(current, node[1], path, 1))
        else:
            binding.plan.problems.append(f"{path} was an object with a state of its own, and there is none here")
        return current if binding.is_object(current) else None
    saved, live = children_of(node), live_children(current)
    if not saved:
        return node
    bound = {key: _bind_inner_objects(binding, live.get(key), saved[key], f"{path}/{key}", steps) for key in saved}
    return with_children(node, bound)
