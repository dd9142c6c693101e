"""What trains inside an object with a `state_dict` of its own, and is not in that of its optimizers or models.

It is saved under one more key of the object's state, which its `load_state_dict` is not given.
"""

from collections.abc import Iterator
from typing import Any

import torch

from distckpt.format.nodes import Node
from distckpt.libraries import libraries_of
from distckpt.state.binding import Binding
from distckpt.state.live import Live
from distckpt.state.models.held_models import models_of
from distckpt.state.optim import gradients, implied
from distckpt.state.optim.reach import scheduled_by
from distckpt.state.plan import Finish
from distckpt.state.walk import Walk
from distckpt.values.nodes import dense_name, items_of, with_children

KEY = "distckpt.implied"


def with_held_state(walk: Walk, obj: object, tree: Node, path: str) -> Node:
    """`tree` is that of the object's own state. One without an optimizer gets nothing, since it may be exported."""
    live, items = walk.live, items_of(tree)
    optimizers = _optimizers_in(live, obj, path)
    if walk.dry_run or items is None or not optimizers:
        return tree
    found: dict[str, Any] = {}
    for where, optimizer in optimizers.items():
        loose = implied.loose_in_wrapper(live, optimizer)
        found[f"{where}/parameters"] = {key: parameter.detach() for key, parameter in loose.items()}
        found[f"{where}/inner"] = implied.inner_optimizers(live, optimizer)
        if not walk.quick and gradients.are_wanted(optimizer):
            found[f"{where}/gradients"] = gradients.of(_by_name(live, optimizer))
    found |= {key: library.running_state(model) for key, library, model in _libraries_in(obj)}
    held: dict[str, Node] = {
        key: walk.items(values, f"{path}/{KEY}/{key}", 1, walk.item) for key, values in found.items() if values
    }
    return with_children(tree, items | {KEY: held}) if held else tree


def bind_held_state(binding: Binding, obj: object, tree: Node, path: str) -> tuple[Node, list[Finish], list[Finish]]:
    """Returns the object's own tree, and the steps to take before and after its `load_state_dict`."""
    live, plan, items = binding.live, binding.plan, dict(items_of(tree) or {})
    held = items_of(items.pop(KEY, None)) or {}
    before, after = [], []
    for where, optimizer in _optimizers_in(live, obj, path).items():
        values, inner = (items_of(held.get(f"{where}/{part}")) or {} for part in ("parameters", "inner"))
        for key, parameter in implied.loose_in_wrapper(live, optimizer).items() if values else ():
            if dense_name(values.get(key)):
                plan.in_place(parameter, values[key], f"{path}/{where}/{key}")
        for name, each in implied.inner_optimizers(live, optimizer).items():
            if name in inner:
                before.append(binding.item(each, inner[name], f"{path}/{KEY}/{where}/inner/{name}", 1))
        after.append(gradients.bind(plan, optimizer, _by_name(live, optimizer), held.get(f"{where}/gradients")))
    running = [
        (library, model, plan.targets.value(held[key]))
        for key, library, model in (_libraries_in(obj) if held else ())
        if items_of(held.get(key))
    ]

    def load_running_state() -> None:
        for library, model, build in running:
            library.load_running_state(model, build())

    return with_children(tree, items) if held else tree, before, [*after, load_running_state]


def _optimizers_in(live: Live, obj: object, path: str) -> dict[str, torch.optim.Optimizer]:
    """Those that no shorter way leads to, without those inside another. A scheduler does not own its optimizer."""
    found: dict[str, torch.optim.Optimizer] = {}
    for _, where, optimizer in live.reach.optimizers if scheduled_by(obj) is None else ():
        name = where.removeprefix(f"{path}/")
        is_inner = name.startswith(tuple(f"{outer}/" for outer in found))
        if name != where and not is_inner and isinstance(optimizer, torch.optim.Optimizer):
            found[name] = optimizer
    return found


def _by_name(live: Live, optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return {"/".join(live.name_of(each) or [f"#{position}"]): each for position, each in enumerate(parameters)}


def _libraries_in(obj: object) -> Iterator[tuple[str, Any, Any]]:
    for number, model in enumerate(models_of(obj)):
        yield from ((f"{number}/{each.name}", each, model) for each in libraries_of(model.modules.values()))
