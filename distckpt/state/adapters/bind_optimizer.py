"""Lay a saved optimizer over a live one: each parameter's state goes to the parameter of the same name."""

import torch

from distckpt.format.nodes import Node, OptimizerFields, ParameterNode
from distckpt.state import fabric_internals
from distckpt.state.adapters.bind_flat import bind_flat_gradients, bind_flat_state
from distckpt.state.binding import Binding
from distckpt.state.optim import adams, gradients, implied
from distckpt.state.optim.flat import FlatOptimizerView
from distckpt.state.optim.optimizers import OptimizerView, shape_of
from distckpt.state.placement import beside, like_present
from distckpt.state.plan import Finish, LoadPlan
from distckpt.state.ranks.spread import check_spread
from distckpt.tensors.holdings import is_sharded
from distckpt.values.nodes import items_of, paired_tensors


def bind_optimizer(
    binding: Binding, view: OptimizerView, saved: OptimizerFields, path: str, *, required: bool
) -> Finish:
    """With `required`, any checkpoint that fits the state has this optimizer."""
    plan = binding.plan
    params = {key: ParameterNode.of(node) for key, node in saved["params"].items()}
    keys = _saved_keys(view, params)
    labels: dict[int, str] = {}  # of the saved group, by the index of the live one
    nodes: dict[str, Node] = {}  # the saved state, by live name
    for name, (group, parameter) in view.parameters.items():
        key = keys[name]
        if key not in params:
            if parameter.requires_grad:  # an engine such as ZeRO takes the frozen ones out of its optimizer
                plan.problems.append(f"{path} has the parameter {name}, which the saved optimizer did not have")
            continue
        _, label, shape = params[key]
        first = labels.setdefault(group, label)
        if saved["groups"][first] != saved["groups"][label]:
            plan.problems.append(f"{path} has {name} in a group with other parameters than it had in the checkpoint")
        elif shape != shape_of(parameter) and not torch.nn.parameter.is_lazy(parameter):
            plan.problems.append(
                f"{path}/{name} has the shape {shape_of(parameter)} here and {shape} in the checkpoint"
            )
        elif key in saved["state"] and view.owns(parameter):
            nodes[name] = saved["state"][key]
    for label in saved["groups"]:  # a group with no parameters goes by its position
        if _position(label) < len(view.groups):
            labels.setdefault(_position(label), label)

    stateless = params.keys() - saved["state"].keys() if isinstance(view, FlatOptimizerView) else ()
    _note_unclaimed(plan, view, params, {*keys.values(), *stateless}, path)
    _check_class(plan, view, saved, labels, path)
    check_spread(plan, path, nodes, tuple(f"{path}/{key}/" for key in params))
    inner_steps = _bind_implied(binding, view, saved, keys, path)
    by_saved_name = {keys[name]: parameter for name, parameter in view.gradient_holders().items()}
    inner_steps.append(gradients.bind(plan, view.optimizer, by_saved_name, saved.get("gradients")))

    state: dict[torch.Tensor, Finish] = {}
    if isinstance(view, FlatOptimizerView):
        settings = {index: saved["groups"][label] for index, label in labels.items()}
        state = bind_flat_state(plan, view, nodes, settings, path, required=required)
        inner_steps.append(bind_flat_gradients(plan, view, keys, saved.get("gradients"), path))
        nodes = {name: node for name, node in nodes.items() if name not in view.sliced}

    # A rollback in mid-run needs no second copy of the state, and a captured CUDA graph reads a tensor `lr` by address.
    present = [(view.state_of(view.parameters[name][1]), node) for name, node in nodes.items()]
    present += [(view.groups[index], saved["groups"][label]) for index, label in labels.items()]
    reuse = plan.reuse if view.is_plain else plan.lend
    reuse((pair for value, node in present for pair in paired_tensors(value, node)), required=required)

    for name, node in nodes.items():
        group, parameter = view.parameters[name]
        template = beside(parameter, node, saved["groups"][labels[group]], saved.get("placements"), view.is_plain)
        state[parameter] = plan.targets.value(node, template)
    groups = {index: plan.targets.value(saved["groups"][label]) for index, label in labels.items()}
    other_state = plan.targets.value(saved["other_state"])
    extra: Finish = dict
    if saved.get("extra"):
        plan.fill_pieces(view.extra, saved["extra"])
        sharded = {name: parameter for name, (_, parameter) in view.parameters.items() if is_sharded(parameter)}
        extra = plan.targets.value(saved["extra"], like_present(view.extra, f"{path}/extra", None, sharded))

    def finish() -> None:
        values = {index: build() for index, build in groups.items()}
        view.install(values, {parameter: build() for parameter, build in state.items()} | other_state(), extra())
        adams.convert_counts(view.inner)
        for step in inner_steps:
            step()

    return finish


def _bind_implied(
    binding: Binding, view: OptimizerView, saved: OptimizerFields, keys: dict[str, str], path: str
) -> list[Finish]:
    """The parameters that only this optimizer holds, and the optimizers inside it. Returns the steps for those."""
    values, inner = items_of(saved.get("parameters")) or {}, items_of(saved.get("inner")) or {}
    for name, parameter in implied.loose_parameters(binding.live, view).items() if values else ():
        if keys[name] in values and not binding.plan.in_place(parameter, values[keys[name]], f"{path}/{name}"):
            binding.plan.problems.append(f"{path}/{name} is another kind of tensor here than in the checkpoint")
    held = implied.inner_optimizers(binding.live, view.optimizer) if inner else {}
    return [binding.item(each, inner[name], f"{path}/inner/{name}", 1) for name, each in held.items() if name in inner]


def _position(label: str) -> int:
    return int(label.partition(":")[0])


def _saved_keys(view: OptimizerView, params: dict[str, ParameterNode]) -> dict[str, str]:
    """By name; by position if either side was saved or built without its module."""
    nameless = any(all(key.startswith("#") for key in side) for side in (view.parameters, params))
    if nameless and len(params) == len(view.parameters):
        return dict(zip(view.parameters, sorted(params, key=lambda key: params[key].position), strict=True))
    keys = {}
    for position, name in enumerate(view.parameters):
        # Checkpoints of releases that did not see through Fabric's wrapper have its name in the keys.
        possible = (name, f"#{position}", f"{fabric_internals.INNER_MODULE}.{name}")
        keys[name] = next((key for key in possible if key in params), name)
    return keys


def _note_unclaimed(
    plan: LoadPlan, view: OptimizerView, params: dict[str, ParameterNode], used: set[str], path: str
) -> None:
    unclaimed = plan.unclaimed[path] = [key for key in params if key not in used]
    if unclaimed and all(_position(params[key].group) >= len(view.groups) for key in unclaimed):
        plan.remedies[path] = (
            f"{path} had more parameter groups when it was saved. If the run added one, as for a thawed layer, call "
            "add_param_group with those parameters before resume(): peek() can tell you how far the run had come"
        )


def _check_class(
    plan: LoadPlan, view: OptimizerView, saved: OptimizerFields, labels: dict[int, str], path: str
) -> None:
    ours, theirs = type(view.inner).__name__, saved["class"]
    if ours != theirs and adams.can_take(view.inner, theirs, saved["state"].values()):
        return
    lacking = any(view.defaults.keys() - (items_of(saved["groups"][label]) or {}).keys() for label in labels.values())
    if ours != theirs and (lacking or {ours, theirs} <= vars(torch.optim).keys()):  # else it may just be renamed
        plan.problems.append(f"{path} is a {ours} here and a {theirs} in the checkpoint")
