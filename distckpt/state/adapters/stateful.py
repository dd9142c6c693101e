"""Any object with `state_dict` and `load_state_dict`: a scheduler, a scaler, a wrapper around a model."""

from typing import Any

import torch
from torch.optim.swa_utils import SWALR

from distckpt.format.nodes import Node, contents_of, optimizer_fields, tag_of
from distckpt.state.adapters.base import Adapter
from distckpt.state.adapters.bind_optimizer import bind_optimizer
from distckpt.state.adapters.held_state import bind_held_state, with_held_state
from distckpt.state.adapters.optimizers import encode_optimizer
from distckpt.state.adapters.parts import bind_parts
from distckpt.state.binding import Binding
from distckpt.state.models import meta_device
from distckpt.state.models.held_models import add_model_notes, bind_held_models, watch_renamed
from distckpt.state.optim import implied
from distckpt.state.plan import Finish, is_dense_tensor, nothing
from distckpt.state.ranks.spread import check_data_position
from distckpt.state.walk import Walk
from distckpt.state.wrappers import PlainValue
from distckpt.tensors.conversion import check_range
from distckpt.tensors.holdings import lists_its_pieces, local_of
from distckpt.tensors.identity import storage_of
from distckpt.values.nodes import (
    children_of,
    holds_objects,
    items_of,
    live_children,
    missing_tensors,
    paired_tensors,
    tensors_in,
    with_children,
)
from distckpt.wording import abridged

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
        implied.check_moments(walk.live, obj, state, path)
        if view := walk.live.view_as("optimizer", obj):
            return encode_optimizer(walk, view, path)
        if isinstance(obj, SWALR) and state:  # older torch includes a function, which the constructor chooses anyway
            state = {key: value for key, value in state.items() if key != "anneal_func"}
        tree = walk.state_dict(state, path, depth)
        add_model_notes(obj, state, tree)
        return ["stateful", with_held_state(walk, obj, tree, path)]

    def bind(self, binding: Binding, obj: Any, node: Node, path: str, depth: int) -> Finish | None:
        plan = binding.plan
        if (fields := optimizer_fields(node)) and (view := binding.live.view_as("optimizer", obj, saved_as_one=True)):
            return bind_optimizer(binding, view, fields, path, required=path == plan.entry)
        if tag_of(node) != "stateful":
            return bind_parts(binding, (obj,), node, path)
        current = binding.live.state_if_any(obj)
        tree, inner_steps, last_steps = bind_held_state(binding, obj, contents_of(node), path)
        check_data_position(plan, obj, tree, path)
        tree = binding.live.positions.align(plan, current, tree, path)

        check_renamed: Finish = nothing
        if missing := list(missing_tensors(current, tree, path)):
            check_renamed = watch_renamed(plan, obj, current, tree, path)
            plan.warn(f"The checkpoint lacks {abridged(missing)}, so load_state_dict is not given that")
        if items_of(tree) == {} and not isinstance(obj, torch.amp.GradScaler):  # a disabled scaler has no state
            plan.warn(f"{path} saved nothing, so it starts afresh: its state_dict() was empty")

        plan.fill_pieces(current, tree)  # before any of their memory is lent
        pairs = list(paired_tensors(current, tree))
        pairs = [(live, saved) for live, saved in pairs if not lists_its_pieces(live) and is_dense_tensor(live)]
        if sum(live.numel() * live.itemsize for live, _ in pairs) >= COPIED_BELOW:
            plan.lend((live, saved) for live, saved in pairs if storage_of(live) not in binding.module_storages)
        for live, saved in pairs:
            plan.refer(live, saved)
        complete_models = bind_held_models(plan, obj, pairs, path)

        if holds_objects(tree):
            tree = _bind_inner_objects(binding, current, tree, path, inner_steps)
        build = binding.new_value(tree, current, path, obj)

        def finish() -> None:
            for step in inner_steps:
                step()
            saved = build()
            _check_conversions(current, saved, path)
            meta_device.load_into(obj, current, saved, path)
            check_renamed()
            complete_models()
            for step in last_steps:
                step()

        return finish


def _check_conversions(current: Any, saved: Any, path: str) -> None:
    """`load_state_dict` is likely to copy each saved tensor into the live one."""
    live = dict(tensors_in(current, path))
    for name, values in tensors_in(saved, path):
        present = live.get(name)
        if present is None or present.dtype == values.dtype or present.is_meta:
            continue
        if is_dense_tensor(values) and is_dense_tensor(present):
            source, destination = local_of(values), local_of(present)
            if source.shape == destination.shape:
                check_range(source, destination, name)


def _bind_inner_objects(binding: Binding, current: Any, node: Node, path: str, steps: list[Finish]) -> Any:
    """Objects in a state dict are restored in place. Returns the tree with the live objects in place of theirs."""
    if tag_of(node) == "inner":
        if binding.is_object(current):
            steps.append(binding.item(current, contents_of(node), path, 1))
        else:
            binding.plan.problems.append(f"{path} was an object with a state of its own, and there is none here")
        return current if binding.is_object(current) else None
    saved, live = children_of(node), live_children(current)
    if not saved:
        return node
    bound = {key: _bind_inner_objects(binding, live.get(key), saved[key], f"{path}/{key}", steps) for key in saved}
    return with_children(node, bound)
