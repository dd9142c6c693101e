"""Optimizers: each parameter's state goes to the parameter of the same name."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from distckpt.format.trees import Node, tag_of
from distckpt.state import settings
from distckpt.state.adapters.base import Adapter
from distckpt.state.nodes import paired_tensors
from distckpt.state.optimizers import OptimizerView, is_plain_optimizer, shape_of
from distckpt.state.placement import beside, like_present, unusual_placements
from distckpt.state.plan import Finish, LoadPlan
from distckpt.state.subclasses import with_own_parts
from distckpt.state.tensors import is_dtensor
from distckpt.state.wording import abridged

if TYPE_CHECKING:
    from distckpt.state.binding import Binding
    from distckpt.state.capture import Walk


class OptimizerAdapter(Adapter):
    """For those that keep torch's `state_dict`. The others come here by way of `StatefulAdapter`, if they can."""

    kind = "optimizer"

    def matches(self, obj: Any) -> bool:
        return is_plain_optimizer(obj)

    def encode(self, walk: Walk, obj: Any, path: str, depth: int) -> Node:
        return encode_optimizer(walk, walk.live.view_as("optimizer", obj), path)

    def bind(self, binding: Binding, obj: Any, node: Node, path: str, depth: int) -> Finish | None:
        if tag_of(node) != "optimizer":
            return binding.parts(obj, node, path)
        view = binding.live.view_as("optimizer", obj)
        return bind_optimizer(binding.plan, view, node[1], path, required=path == binding.plan.entry)


def encode_optimizer(walk: Walk, view: OptimizerView, path: str) -> Node:
    groups = view.encode_groups(walk, path)
    if walk.dry_run:
        settings.remember_initial(view)
        return groups
    labels, (state, other_state) = list(groups), view.split_state(path)
    owned = {key: item for key, item in view.parameters.items() if view.owns(item[1])}
    fields = {
        "class": type(view.inner).__name__,
        "groups": groups,
        "params": {
            key: ["tuple", position, labels[group], *shape_of(parameter)]
            for position, (key, (group, parameter)) in enumerate(view.parameters.items())
            if key in owned
        },
        "state": walk.table(with_own_parts(view.inner, state), path),
        "other_state": walk.value(other_state, path),
        "frozen": {key: True for key, (_, parameter) in owned.items() if not parameter.requires_grad},
        "initial": dict(zip(labels, settings.moved_settings(view), strict=True)),
    }
    if placements := unusual_placements(view, state, path):
        fields["placements"] = placements
    if view.extra:
        fields["extra"] = walk.value(view.extra, f"{path}/extra")
    return ["optimizer", fields]


def bind_optimizer(plan: LoadPlan, view: OptimizerView, saved: dict[str, Any], path: str, *, required: bool) -> Finish:
    """With `required`, any checkpoint that fits the state has this optimizer."""
    params, keys = saved["params"], _saved_keys(view, saved["params"])
    labels: dict[int, str] = {}  # of the saved group, by the index of the live one
    nodes: dict[str, Node] = {}  # the saved state, by live name
    for name, (group, parameter) in view.parameters.items():
        key = keys[name]
        if key not in params:
            plan.problems.append(f"{path} has the parameter {name}, which the saved optimizer did not have")
            continue
        _, _, label, *shape = params[key]
        first = labels.setdefault(group, label)
        if saved["groups"][first] != saved["groups"][label]:
            plan.problems.append(f"{path} has {name} in a group with other parameters than it had in the checkpoint")
        elif shape != list(shape_of(parameter)) and not torch.nn.parameter.is_lazy(parameter):
            plan.problems.append(
                f"{path}/{name} has the shape {shape_of(parameter)} here and {tuple(shape)} in the checkpoint"
            )
        elif key in saved["state"] and view.owns(parameter):
            nodes[name] = saved["state"][key]
    for label in saved["groups"]:  # a group with no parameters goes by its position
        if _position(label) < len(view.groups):
            labels.setdefault(_position(label), label)

    _note_unclaimed(plan, view, params, set(keys.values()), path)
    _check_class(plan, view, saved, labels, path)
    _warn_of_freezing(plan, view, saved, keys, path)

    # A rollback in mid-run needs no second copy of the state, and a captured CUDA graph reads a tensor `lr` by address.
    present = [(view.state_of(view.parameters[name][1]), node) for name, node in nodes.items()]
    present += [(view.groups[index], saved["groups"][label]) for index, label in labels.items()]
    note_overrides = settings.compare_groups(view, saved, labels, path)
    reuse = plan.reuse if view.is_plain else plan.lend
    reuse((pair for value, node in present for pair in paired_tensors(value, node)), required=required)

    state: dict[torch.Tensor, Finish] = {}
    for name, node in nodes.items():
        group, parameter = view.parameters[name]
        template = beside(parameter, node, saved["groups"][labels[group]], saved.get("placements"), view.is_plain)
        state[parameter] = plan.targets.value(node, template)
    groups = {index: plan.targets.value(saved["groups"][label]) for index, label in labels.items()}
    other_state = plan.targets.value(saved["other_state"])
    extra: Finish = dict
    if saved.get("extra"):
        sharded = {name: parameter for name, (_, parameter) in view.parameters.items() if is_dtensor(parameter)}
        extra = plan.targets.value(saved["extra"], like_present(view.extra, f"{path}/extra", None, sharded))

    def finish() -> None:
        values = {index: build() for index, build in groups.items()}
        for warning in note_overrides(values):
            plan.warn(warning)
        view.install(values, {parameter: build() for parameter, build in state.items()} | other_state(), extra())

    return finish


def _position(label: str) -> int:
    return int(label.partition(":")[0])


def _saved_keys(view: OptimizerView, params: dict[str, Any]) -> dict[str, str]:
    """By name; by position if either side was saved or built without its module."""
    nameless = any(all(key.startswith("#") for key in side) for side in (view.parameters, params))
    if nameless and len(params) == len(view.parameters):
        return dict(zip(view.parameters, sorted(params, key=lambda key: params[key][1]), strict=True))
    return {
        name: f"#{position}" if name not in params and f"#{position}" in params else name
        for position, name in enumerate(view.parameters)
    }


def _note_unclaimed(plan: LoadPlan, view: OptimizerView, params: dict[str, Any], used: set[str], path: str) -> None:
    unclaimed = plan.unclaimed[path] = [key for key in params if key not in used]
    if unclaimed and all(_position(params[key][2]) >= len(view.groups) for key in unclaimed):
        plan.remedies[path] = (
            f"{path} had more parameter groups when it was saved. If the run added one, as for a thawed layer, call "
            "add_param_group with those parameters before resume(): peek() can tell you how far the run had come"
        )


def _check_class(plan: LoadPlan, view: OptimizerView, saved: dict[str, Any], labels: dict[int, str], path: str) -> None:
    ours, theirs = type(view.inner).__name__, saved["class"]
    lacking = any(view.defaults.keys() - saved["groups"][label].keys() for label in labels.values())
    if ours != theirs and (lacking or {ours, theirs} <= vars(torch.optim).keys()):  # else it may just be renamed
        plan.problems.append(f"{path} is a {ours} here and a {theirs} in the checkpoint")


def _warn_of_freezing(
    plan: LoadPlan, view: OptimizerView, saved: dict[str, Any], keys: dict[str, str], path: str
) -> None:
    """`requires_grad` is the program's to set: DDP has read it by now, and a restart may mean to change it."""
    if not plan.resuming or type(saved.get("frozen")) is not dict:
        return
    was_frozen = {name for name, key in keys.items() if key in saved["frozen"]}
    is_frozen = {name for name, (_, parameter) in view.parameters.items() if not parameter.requires_grad}
    remedy = "To continue as it was, set requires_grad as the run had it"
    if names := is_frozen - was_frozen:
        plan.warn(f"{path}: {abridged(sorted(names))} trained when saved, but requires_grad is False here. {remedy}")
    # A loop that trains two networks in turn freezes all of one at a time.
    if (names := was_frozen - is_frozen) and len(was_frozen) < len(keys):
        plan.warn(f"{path}: {abridged(sorted(names))} will train, but was frozen when saved. {remedy}")
