"""Models inside an object with a `state_dict` of its own, as torchtitan and DCP's tutorial hold them.

Such a model has no "module" node. What that would say beside the state goes with the node of its first parameter.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from distckpt.errors import StateMismatchError
from distckpt.format.nodes import Node, contents_of, fields_of, options_of, tag_of
from distckpt.state.models import buckets, constants
from distckpt.state.models.completion import complete_model
from distckpt.state.plan import Finish, LoadPlan, is_dense_tensor
from distckpt.state.wrappers import wrapped_attribute
from distckpt.tensors import internals
from distckpt.tensors.fingerprints import fingerprints
from distckpt.tensors.holdings import is_sharded, local_of
from distckpt.tensors.identity import place_of
from distckpt.values.nodes import (
    add_options,
    attributes_of,
    dense_name,
    items_of,
    live_children,
    paired_tensors,
    tensors_in,
)
from distckpt.wording import abridged

Pairs = Sequence[tuple[torch.Tensor, Node]]  # the tensors of an object's state, each with its saved node


class HeldModel:
    """Its modules by paths that are free of wrappers. Unlike a `ModuleView`, it asks the model for no state."""

    def __init__(self, model: nn.Module) -> None:
        self.modules: dict[str, nn.Module] = {}
        self.ddp: dict[str, Any] = {}
        self._walk(model, "")

    def parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        for path, module in self.modules.items():
            yield from module.named_parameters(path[:-1], recurse=False, remove_duplicate=False)

    def unsynchronised(self) -> dict[str, nn.Parameter]:
        """The parameters that neither DDP nor sharding keeps in step. Where ranks differ, these are their own."""
        ignored = {path + name for path, ddp in self.ddp.items() for name in ddp.parameters_to_ignore}
        return {
            name: parameter
            for name, parameter in self.parameters()
            if not is_sharded(parameter) and (name in ignored or not name.startswith(tuple(self.ddp)))
        }

    def _walk(self, module: nn.Module, path: str) -> None:
        if internals.DDP in internals.lineage(type(module)):
            self.ddp[path] = module
        self.modules[path], inner = module, wrapped_attribute(module)
        for name, child in internals.children_of(module):
            self._walk(child, path if name == inner else f"{path}{name}.")


def models_of(obj: object) -> list[HeldModel]:
    return [HeldModel(model) for _, model in attributes_of(obj, nn.Module)]


def add_model_notes(obj: object, state: Any, tree: Node) -> None:
    """At a save, and in its dry run. `tree` is that of `state`, which `obj` has returned."""
    for model in models_of(obj):
        summaries = constants.summarize(model.modules).items()
        notes: dict[str, Node] = {}
        if summaries:
            notes["constants"] = {name: ["tuple", size, float(magnitude)] for name, (size, magnitude) in summaries}
        if orders := buckets.bucket_orders(model.ddp):
            notes["buckets"] = orders
        if notes:
            places = {place_of(parameter) for _, parameter in model.parameters()}
            nodes = (node for live, node in paired_tensors(state, tree) if place_of(live) in places)
            add_options(next(nodes, None), {"model": notes})
        if torch.distributed.is_initialized() and (own := set(map(place_of, model.unsynchronised().values()))):
            for node in (node for live, node in paired_tensors(state, tree) if place_of(live) in own):
                add_options(node, {"own": True})


def bind_held_models(plan: LoadPlan, obj: object, pairs: Pairs, path: str) -> Finish:
    """Returns the step to take after the object's `load_state_dict`."""
    models = models_of(obj)
    saved = {place_of(live): node for live, node in reversed(pairs)} if models else {}  # of tied ones, the first
    steps: list[tuple[constants.Modules, dict[str, str | None], dict[str, float]]] = []
    for model in models:
        nodes = {name: node for name, parameter in model.parameters() if (node := saved.get(place_of(parameter)))}
        if not nodes:
            continue
        notes = next((found for node in nodes.values() if (found := _notes_of(node))), {})
        if plan.targets.rank is not None:
            plan.rebuilds += buckets.rebuilds(model.ddp, notes.get("buckets"), f"{path}/{len(steps)}")
        stored = {name: dense_name(node) for name, node in nodes.items()}
        if own := [name for name, node in nodes.items() if _is_another_ranks(plan, node)]:
            plan.problems.append(
                f"{path}: {abridged(own)} differed between the ranks that saved them, so it needs as many ranks"
            )
        steps.append((model.modules, stored, _magnitudes(model, notes.get("constants"))))

    def finish() -> None:
        for modules, stored, magnitudes in steps:
            for warning in complete_model(modules, stored, magnitudes, path):
                plan.warn(warning)

    return finish


def watch_renamed(plan: LoadPlan, obj: object, state: Any, tree: Node, path: str) -> Finish:
    """For parameters that the checkpoint lacks while it has spare tensors of their shapes.

    Returns a step that raises unless `load_state_dict` has known what to do. With `strict=False` it says nothing.
    """
    paired = list(paired_tensors(state, tree))
    filled = {place_of(live) for live, _ in paired}
    places = {place_of(parameter) for model in models_of(obj) for _, parameter in model.parameters()} - filled
    shapes = {plan.targets.record(name).shape for name in _spare_tensors(state, tree)} if places else set()
    suspects = {
        name: local_of(live)
        for name, live in tensors_in(state, path)
        if is_dense_tensor(live) and not live.is_meta and live.shape in shapes and place_of(live) in places
    }

    def measure() -> list[int]:
        """An object that assigns what it loads has other tensors afterwards."""
        held = {place_of(local_of(each)) for model in models_of(obj) for _, each in model.parameters()}
        tensors = [tensor for tensor in suspects.values() if place_of(tensor) in held and tensor.numel()]
        return [*fingerprints(tensors, [True] * len(tensors)), *map(internals.version_of, tensors)]

    before = measure() if suspects else []

    def finish() -> None:
        if before and measure() == before:
            raise StateMismatchError(
                f"{abridged(list(suspects))} got no values, but the checkpoint has tensors of those shapes under other "
                "names. Keep the saved names, or translate them in load_state_dict"
            )

    return finish


def _spare_tensors(value: Any, node: Node) -> Iterator[str]:
    """The saved tensors under keys that the live dicts lack."""
    if name := dense_name(node):
        yield from () if isinstance(value, torch.Tensor) else (name,)
    elif "param_groups" not in (saved := items_of(node) or {}):  # a new optimizer lacks all of its state
        for key, child in saved.items():
            yield from _spare_tensors(live_children(value).get(key), child)


def _is_another_ranks(plan: LoadPlan, node: Node) -> bool:
    name = dense_name(node)
    is_own = options_of(contents_of(node) if tag_of(node) == "parameter" else node).get("own")
    return bool(name and is_own and plan.targets.is_ambiguous(name))


def _notes_of(node: Node) -> Mapping[str, Node]:
    notes = options_of(contents_of(node) if tag_of(node) == "parameter" else node).get("model")
    return notes if type(notes) is dict else {}


def _magnitudes(model: HeldModel, summaries: Node) -> dict[str, float]:
    """Of the buffers that are here with the same size."""
    sizes = constants.buffer_sizes(model.modules)
    saved = {name: fields_of(node) for name, node in summaries.items()} if type(summaries) is dict else {}
    return {
        name: magnitude
        for name, fields in saved.items()
        if len(fields) == 2 and fields[0] == sizes.get(name) and type(magnitude := fields[1]) is float
    }
