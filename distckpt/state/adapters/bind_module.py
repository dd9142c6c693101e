"""Lay a saved module over a live one: read into its own tensors, then go through `load_state_dict`."""

from collections.abc import Mapping
from typing import Any

import torch

from distckpt.errors import StateMismatchError, UnsupportedValueError
from distckpt.format.nodes import ModuleFields, Node, fields_of, tag_of
from distckpt.libraries import deepspeed
from distckpt.state.models import buckets, constants, frozen, meta_device, ties
from distckpt.state.models.completion import complete_model
from distckpt.state.models.flat import FlatModuleView
from distckpt.state.models.modules import ModuleView
from distckpt.state.plan import Finish, LoadPlan, nothing
from distckpt.state.ranks.own_values import needing_own_values
from distckpt.state.targets import Template
from distckpt.state.wrappers import Trainable, unwrap
from distckpt.tensors.holdings import is_sharded, lists_its_pieces
from distckpt.values.decode import decode
from distckpt.values.nodes import dense_name


def frozen_keys(plan: LoadPlan, path: str) -> dict[str, str]:
    """The names that `Trainable` left out of the module saved at `path`, with their keys in the manifest."""
    prefix = f"{path}/"
    return {key.removeprefix(prefix): key for key in plan.targets.manifest.frozen if key.startswith(prefix)}


def check_loadable(view: ModuleView) -> None:
    if isinstance(view, FlatModuleView):
        return
    if deepspeed.has_masters_elsewhere(view.modules.values(), view.parameters.values()):
        raise UnsupportedValueError(deepspeed.DeepSpeed.refusal)


def bind_module(
    plan: LoadPlan,
    module: Any,
    view: ModuleView,
    saved: ModuleFields,
    path: str,
    fingerprinted: Mapping[str, str],
    *,
    required: bool,
) -> Finish:
    """`fingerprinted` is from `frozen_keys`. With `required`, any checkpoint that fits the state has this module."""
    module, nodes, metadata = unwrap(module, modules=False), saved["state"], decode(saved["metadata"])
    check_loadable(view)
    unclaimed = plan.unclaimed.setdefault(path, [])
    if problem := meta_device.problem_of(view, nodes, path):
        plan.problems.append(problem)
        return nothing

    migrating = view.migrating(metadata)
    own = needing_own_values(saved, view.parameters)
    is_matched, handed = "matched" in saved, set(map(str, fields_of(saved.get("matched"))))
    # An older checkpoint of a Trainable lacks the layers that were thawed later.
    required = required and not (isinstance(module, Trainable) or fingerprinted or saved.get("trainable"))
    direct: dict[str, Any] = {}
    built: dict[str, Finish] = {}
    for name, node in nodes.items():
        if name not in view.state:
            parent = name[: name.rfind(".") + 1]
            is_taken_in = view.names_itself(name) and (parent in view.modules or name.startswith(migrating))
            is_awaited = view.awaits_buffer(name) and _was_held_here(plan, node)
            if name in handed or (not is_matched and (is_taken_in or is_awaited)):
                built[name] = plan.targets.value(node)
            else:
                unclaimed.append(name)
            continue
        live = view.state[name]
        if tag_of(node) == "lazy":
            if not torch.nn.parameter.is_lazy(live):
                plan.problems.append(f"{path}/{name} has values here, but was still uninitialised in the checkpoint")
            continue
        lenient = name not in own
        resized = name in handed or name.startswith(migrating) or view.sizes_itself(name)
        resized = resized and not lists_its_pieces(live)
        always_saved = required and not view.names_itself(name)
        if not resized and plan.in_place(live, node, f"{path}/{name}", lenient=lenient, required=always_saved):
            direct[name] = live
        elif is_matched and not resized and (tensor := dense_name(node)):
            plan.targets.into(tensor, live)  # a subclass, whose `copy_` may quantize one tensor before the next is read
            direct[name] = live
        else:
            plan.fill_pieces(live, node)
            built[name] = plan.targets.value(node, _sharded_as(live))

    absent = [] if is_matched else [name for name in view.state if name not in nodes]
    left_out = {name: fingerprinted[name] for name in absent if name in fingerprinted and view.can_leave_out(name)}
    plan.frozen += frozen.shares(module, view, left_out)
    unclaimed += [name for name in fingerprinted if name not in view.state]
    for name in absent:
        if name not in left_out and not view.names_itself(name):
            plan.problems.append(f"{path}/{name} is not in the checkpoint")
    magnitudes = plan.targets.value(constants.saved_magnitudes(view.modules, saved.get("constants"), plan.targets))
    # `load_weights` is for models that differ. A layer that has been initialised by itself is meant to be untied.
    fresh = ties.never_written(view.parameters) if is_matched else view.parameters
    stored = {name: dense_name(nodes.get(name)) for name in fresh}
    if plan.targets.rank is not None:
        plan.rebuilds += buckets.rebuilds(view.ddp, saved.get("buckets"), path)
    running = plan.targets.value(saved["running"] if type(saved.get("running")) is dict else {})

    def finish() -> None:
        # What a model has counted in training is of no use to an evaluator or a fine-tune.
        for library in view.libraries if plan.continues or not view.parameters else ():
            library.load_running_state(view, running())
        values = direct | {name: build() for name, build in built.items()}
        missing, unexpected = view.load({name: values[name] for name in nodes if name in values}, metadata)
        missing = [name for name in missing if name not in left_out and tag_of(nodes.get(name)) != "lazy"]
        if (missing or unexpected) and not is_matched:
            raise StateMismatchError(
                f"{path} lacks {missing or 'nothing'} and has no use for {unexpected or 'nothing'}"
            )
        if isinstance(module, Trainable) and plan.resuming:
            module.saved.update(values)
        for warning in complete_model(view.modules, stored, magnitudes(), path):
            plan.warn(warning)

    return finish


def _was_held_here(plan: LoadPlan, node: Node) -> bool:
    """False for a tensor that only other ranks had, if those are here again."""
    name, targets = dense_name(node), plan.targets
    return name is not None and (targets.rank is None or targets.rank in targets.manifest.holders(name))


def _sharded_as(live: Any) -> Template:
    return lambda node, record: live if is_sharded(live) else None
