"""Modules, and `Trainable`."""

from typing import Any

from torch import nn

from distckpt.format.nodes import Node, module_fields
from distckpt.state.adapters.base import Adapter
from distckpt.state.adapters.bind_module import bind_module, check_loadable, frozen_keys
from distckpt.state.adapters.parts import bind_parts
from distckpt.state.binding import Binding
from distckpt.state.flat import FlatModel
from distckpt.state.models import buckets, constants, frozen
from distckpt.state.models.modules import ModuleView
from distckpt.state.plan import Finish, is_dense_tensor
from distckpt.state.walk import Walk
from distckpt.state.wrappers import Trainable
from distckpt.tensors.holdings import is_on_meta, is_sharded


class ModuleAdapter(Adapter):
    kind = "module"

    def matches(self, obj: Any) -> bool:
        return isinstance(obj, nn.Module | Trainable | FlatModel)

    def encode(self, walk: Walk, obj: Any, path: str, depth: int) -> Node:
        view = walk.live.view(obj)
        if walk.dry_run:
            return _check(walk, obj, view, path)
        state, metadata = view.attached or view.state, view.described_metadata()
        if isinstance(obj, Trainable):
            left_out = frozen.left_out(obj, view, quick=walk.quick)
            walk.trainables[path] = obj
            walk.frozen += frozen.measured_shares(obj.frozen, {name: f"{path}/{name}" for name in left_out})
            state = {name: value for name, value in state.items() if name not in left_out}
        fields: dict[str, Node] = {
            "state": walk.table(state, path, detach=bool(view.attached)),
            "metadata": {name: _details(walk, details, f"{path}/{name}") for name, details in metadata.items()},
            "ddp": {prefix: ["list", *sorted(ddp.parameters_to_ignore)] for prefix, ddp in view.ddp.items()},
            "buffers": {name: True for name in state if name not in view.parameters},
        }
        if isinstance(obj, Trainable):
            fields["trainable"] = True
        if summaries := constants.summarize(view.modules):
            fields["constants"] = walk.items(summaries, f"{path}/constants", 0, walk.value)
        if orders := buckets.bucket_orders(view.ddp):
            fields["buckets"] = orders
        if running := view.running_state():
            fields["running"] = walk.items(running, f"{path}/running", 0, walk.value)
        return ["module", fields]

    def bind(self, binding: Binding, obj: Any, node: Node, path: str, depth: int) -> Finish | None:
        if (saved := module_fields(node)) is None:
            return bind_parts(binding, (obj,), node, path)
        plan, view = binding.plan, binding.live.view(obj)
        return bind_module(plan, obj, view, saved, path, frozen_keys(plan, path), required=path == plan.entry)


def _check(walk: Walk, module: object, view: ModuleView, path: str) -> Node:
    """Note the values that the module starts from, and encode only what may be refused."""
    check_loadable(view)
    if isinstance(module, Trainable):
        frozen.left_out(module, view, rebase=True)
    constants.summarize(view.modules)
    unusual = {name: value for name, value in view.state.items() if _may_be_refused(value)}
    return walk.items(unusual, path, 0, walk.value)


def _may_be_refused(value: Any) -> bool:
    """One on the meta device is left to the load, which has better advice."""
    return not is_on_meta(value) if is_sharded(value) else not is_dense_tensor(value)


def _details(walk: Walk, details: Any, path: str) -> Node:
    """Of one submodule. Nearly always just its version, and a large model has thousands."""
    if len(details) == 1 and type(version := details.get("version")) is int and 0 <= version < 2**63:
        return {"version": version}
    return walk.value(dict(details), path, 1)
