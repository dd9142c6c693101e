"""Modules: read into their own tensors, then through `load_state_dict`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from distckpt.errors import StateMismatchError
from distckpt.format.trees import Node, tag_of
from distckpt.state import frozen, meta_device
from distckpt.state.adapters.base import Adapter, nothing
from distckpt.state.decode import decode
from distckpt.state.modules import ModuleView
from distckpt.state.plan import Finish, LoadPlan, is_dense_tensor
from distckpt.state.pretrained import described_metadata
from distckpt.state.targets import Template
from distckpt.state.tensors import is_dtensor
from distckpt.state.wrappers import Trainable, unwrap

if TYPE_CHECKING:
    from distckpt.state.binding import Binding
    from distckpt.state.capture import Walk


class ModuleAdapter(Adapter):
    kind = "module"

    def matches(self, obj: Any) -> bool:
        return isinstance(obj, nn.Module | Trainable)

    def encode(self, walk: Walk, obj: Any, path: str, depth: int) -> Node:
        view = walk.live.view(obj)
        if walk.dry_run:
            return _check(walk, obj, view, path)
        state, metadata = view.state, described_metadata(view)
        if isinstance(obj, Trainable):
            left_out = frozen.left_out(obj, view)
            walk.frozen += frozen.measured_shares(obj.frozen, {name: f"{path}/{name}" for name in left_out})
            state = {name: value for name, value in state.items() if name not in left_out}
        fields = {
            "state": walk.table(state, path),
            "metadata": {name: _details(walk, details, f"{path}/{name}") for name, details in metadata.items()},
            "ddp": {prefix: ["list", *sorted(ddp.parameters_to_ignore)] for prefix, ddp in view.ddp.items()},
        }
        if isinstance(obj, Trainable):
            fields["trainable"] = True
        if summaries := meta_device.summarize_constants(view):
            fields["constants"] = walk.items(summaries, f"{path}/constants", 0, walk.value)
        return ["module", fields]

    def bind(self, binding: Binding, obj: Any, node: Node, path: str, depth: int) -> Finish | None:
        if tag_of(node) != "module":
            return binding.parts(obj, node, path)
        plan, view = binding.plan, binding.live.view(obj)
        return bind_module(plan, obj, view, node[1], path, frozen_keys(plan, path), required=path == plan.entry)


def _check(walk: Walk, module: object, view: ModuleView, path: str) -> Node:
    """Note the values that the module starts from, and encode only what may be refused."""
    if isinstance(module, Trainable):
        frozen.left_out(module, view, rebase=True)
    meta_device.watch_constants(view)
    unusual = {name: value for name, value in view.state.items() if not is_dense_tensor(value)}
    return walk.items(unusual, path, 0, walk.value)


def _details(walk: Walk, details: Any, path: str) -> Node:
    """Of one submodule. Nearly always just its version, and a large model has thousands."""
    if len(details) == 1 and type(version := details.get("version")) is int and 0 <= version < 2**63:
        return {"version": version}
    return walk.value(dict(details), path, 1)


def frozen_keys(plan: LoadPlan, path: str) -> dict[str, str]:
    """The names that `Trainable` left out of the module saved at `path`, with their keys in the manifest."""
    prefix = f"{path}/"
    return {key.removeprefix(prefix): key for key in plan.targets.manifest.frozen if key.startswith(prefix)}


def bind_module(
    plan: LoadPlan,
    module: Any,
    view: ModuleView,
    saved: dict[str, Any],
    path: str,
    fingerprinted: Mapping[str, str],
    *,
    required: bool,
) -> Finish:
    """`fingerprinted` is from `frozen_keys`. With `required`, any checkpoint that fits the state has this module."""
    module, nodes, metadata = unwrap(module, modules=False), saved["state"], decode(saved["metadata"])
    unclaimed = plan.unclaimed.setdefault(path, [])
    if problem := meta_device.problem_of(view, nodes, path):
        plan.problems.append(problem)
        return nothing

    migrating = view.migrating(metadata)
    ignored = {prefix + name for prefix, names in saved["ddp"].items() for name in names[1:]}
    synchronised = tuple(saved["ddp"])
    # An older checkpoint of a Trainable lacks the layers that were thawed later.
    required = required and not (isinstance(module, Trainable) or fingerprinted or saved.get("trainable"))
    direct: dict[str, Any] = {}
    built: dict[str, Finish] = {}
    for name, node in nodes.items():
        if name not in view.state:
            parent = name[: name.rfind(".") + 1]
            if view.names_itself(name) and (parent in view.modules or name.startswith(migrating)):
                built[name] = plan.targets.value(node)
            else:
                unclaimed.append(name)
            continue
        live = view.state[name]
        if tag_of(node) == "lazy":
            if not torch.nn.parameter.is_lazy(live):
                plan.problems.append(f"{path}/{name} has values here, but was still uninitialised in the checkpoint")
            continue
        lenient = name not in view.parameters or (name.startswith(synchronised) and name not in ignored)
        resized = name.startswith(migrating) or view.sizes_itself(name)
        always_saved = required and not view.names_itself(name)
        if not resized and plan.in_place(live, node, f"{path}/{name}", lenient=lenient, required=always_saved):
            direct[name] = live
        else:
            built[name] = plan.targets.value(node, _sharded_as(live))

    absent = [name for name in view.state if name not in nodes]
    left_out = {name: fingerprinted[name] for name in absent if name in fingerprinted and view.can_leave_out(name)}
    plan.frozen += frozen.shares(module, view, left_out)
    unclaimed += [name for name in fingerprinted if name not in view.state]
    for name in absent:
        if name not in left_out and not view.names_itself(name):
            plan.problems.append(f"{path}/{name} is not in the checkpoint")
    magnitudes = plan.targets.value(meta_device.saved_magnitudes(view, saved.get("constants"), plan.targets))

    def finish() -> None:
        values = direct | {name: build() for name, build in built.items()}
        missing, unexpected = view.load({name: values[name] for name in nodes if name in values}, metadata)
        missing = [name for name in missing if name not in left_out and tag_of(nodes.get(name)) != "lazy"]
        if missing or unexpected:
            raise StateMismatchError(
                f"{path} lacks {missing or 'nothing'} and has no use for {unexpected or 'nothing'}"
            )
        if isinstance(module, Trainable) and plan.resuming:
            module.saved.update(values)
        for warning in meta_device.warnings_for(view, nodes, magnitudes(), path):
            plan.warn(warning)

    return finish


def _sharded_as(live: Any) -> Template:
    return lambda node, record: live if is_dtensor(live) else None
