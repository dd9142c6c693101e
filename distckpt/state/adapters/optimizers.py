"""Optimizers, saved by the names of their parameters."""

from typing import Any

from distckpt.format.nodes import Node, optimizer_fields
from distckpt.state.adapters.base import Adapter
from distckpt.state.adapters.bind_optimizer import bind_optimizer
from distckpt.state.adapters.parts import bind_parts
from distckpt.state.binding import Binding
from distckpt.state.optim import gradients, implied
from distckpt.state.optim.flat import FlatOptimizerView
from distckpt.state.optim.optimizers import OptimizerView, is_plain_optimizer, shape_of
from distckpt.state.placement import unusual_placements
from distckpt.state.plan import Finish
from distckpt.state.walk import Walk
from distckpt.tensors.subclasses import with_own_parts


class OptimizerAdapter(Adapter):
    """For those that keep torch's `state_dict`. The others come here by way of `StatefulAdapter`, if they can."""

    kind = "optimizer"

    def matches(self, obj: Any) -> bool:
        return is_plain_optimizer(obj)

    def encode(self, walk: Walk, obj: Any, path: str, depth: int) -> Node:
        return encode_optimizer(walk, walk.live.view_as("optimizer", obj), path)

    def bind(self, binding: Binding, obj: Any, node: Node, path: str, depth: int) -> Finish | None:
        if (saved := optimizer_fields(node)) is None:
            return bind_parts(binding, (obj,), node, path)
        view = binding.live.view_as("optimizer", obj)
        return bind_optimizer(binding, view, saved, path, required=path == binding.plan.entry)


def encode_optimizer(walk: Walk, view: OptimizerView, path: str) -> Node:
    groups = view.encode_groups(walk, path)
    if walk.dry_run:
        walk.value(view.extra, f"{path}/extra")
        walk.value(view.split_state(path)[1], path)
        return groups
    labels, (state, other_state) = list(groups), view.split_state(path)
    owned = {key: item for key, item in view.parameters.items() if view.owns(item[1])}
    fields: dict[str, Node] = {
        "class": type(view.inner).__name__,
        "groups": groups,
        "params": {
            key: ["tuple", position, labels[group], *shape_of(parameter)]
            for position, (key, (group, parameter)) in enumerate(view.parameters.items())
            if key in owned
        },
        "state": walk.table(with_own_parts(view.inner, state), path),
        "other_state": walk.value(other_state, path),
    }
    if placements := unusual_placements(view, state, path):
        fields["placements"] = placements
    if view.extra:
        fields["extra"] = walk.value(view.extra, f"{path}/extra")
    if loose := implied.loose_parameters(walk.live, view):
        fields["parameters"] = walk.table({key: each.detach() for key, each in loose.items()}, f"{path}/parameters")
    if inner := implied.inner_optimizers(walk.live, view.optimizer):
        fields["inner"] = {name: walk.item(each, f"{path}/inner/{name}", 1) for name, each in inner.items()}
    if not walk.quick and gradients.are_wanted(view.optimizer):  # no snapshot falls inside an accumulation
        summed = gradients.of(view.gradient_holders())
        summed |= view.gradient_pieces() if isinstance(view, FlatOptimizerView) else {}
        if summed:
            fields["gradients"] = walk.items(summed, f"{path}/gradients", 0, walk.value)
    return ["optimizer", fields]
