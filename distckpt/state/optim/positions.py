"""Tensors that belong to parameters by their position alone: the averages of an EMA that is a list, and the moments
in an optimizer's `state_dict` deep inside another object's.

A save notes with each the name of its parameter. A load then gives it to that parameter, or finds a mismatch.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import nn

from distckpt.format.nodes import Node, fields_of, nodes_in, options_of, tag_of
from distckpt.state.models.modules import ModuleView
from distckpt.state.optim.optimizers import groups_of, has_torch_shape, shape_of
from distckpt.state.plan import LoadPlan
from distckpt.state.ranks.spread import check_spread
from distckpt.values.nodes import (
    add_options,
    attributes_of,
    children_of,
    dense_name,
    items_of,
    live_children,
    with_children,
)
from distckpt.wording import abridged

_REACH = 3  # how many objects deep a stateful object may hold its modules and optimizers


class _Owner(Protocol):
    """What `Positions` asks of the `Live` that owns it."""

    views: list[ModuleView]

    def name_of(self, parameter: torch.Tensor) -> tuple[str, str] | None: ...

    def of_kind(self, kind: str) -> list[tuple[str, Any]]: ...


class Positions:
    """The orders in which one state's modules and optimizers list their parameters. Found only when needed."""

    def __init__(self, live: _Owner) -> None:
        self._live = live

    # Saving

    def label_list(self, items: list[Any], node: Node) -> None:
        if tag_of(node) == "list" and (names := _unanimous(self._orders_of(items))):
            for child, name in zip(fields_of(node), names, strict=True):
                add_options(child, {"of": name})

    def label_optimizer_state(self, value: dict[Any, Any], node: Node) -> None:
        if "param_groups" not in value:
            return
        alike = [optimizer for optimizer in self._optimizers if has_torch_shape(optimizer, value)]
        given = set(map(id, value["state"].values())) if alike else set()
        owners = [each for each in alike if not given.isdisjoint(map(id, each.state.values()))] or alike
        if names := _unanimous([self._names(_parameters_of(each)) for each in owners]):
            positions = [position for group in value["param_groups"] for position in group["params"]]
            saved = children_of(children_of(node).get("state"))
            for position, name in zip(positions, names, strict=True):
                add_options(saved.get(position), {"of": name})

    # Loading

    def align(self, plan: LoadPlan, value: Any, node: Node, path: str) -> Node:
        """A saved state dict, with all that goes by position moved to where its parameter is in the live `value`."""
        saved = children_of(node)
        if "param_groups" in saved and "state" in saved:
            return self._align_optimizer_state(plan, node, path)
        if type(value) is list:
            node = self.align_list(plan, value, node, path)
            saved = children_of(node)
        live = live_children(value)
        aligned = {key: self.align(plan, live.get(key), child, f"{path}/{key}") for key, child in saved.items()}
        return node if all(aligned[key] is saved[key] for key in saved) else with_children(node, aligned)

    def align_list(self, plan: LoadPlan, items: list[Any], node: Node, path: str) -> Node:
        """Any other list takes the saved length, as a history does."""
        orders = self._orders_of(items)
        saved = fields_of(node) if orders and tag_of(node) == "list" else []
        stored = [name for child in saved if (name := dense_name(child))]
        if not stored or len(stored) < len(saved):
            return node
        names, labels = _unanimous(orders), [_label_of(child) for child in saved]
        if names and all(labels) and labels != names:
            by_label = dict(zip(labels, saved, strict=True))
            if len(by_label) == len(names) == len(saved) and by_label.keys() == set(names) and not _is_sharded(node):
                return ["list", *(by_label[name] for name in names)]
            now, then = abridged(names), abridged([str(label) for label in labels])
            plan.problems.append(f"{path} has a tensor for each of {now} here, and for {then} in the checkpoint")
        elif [plan.targets.record(name).shape for name in stored] != list(map(shape_of, items)):
            found = f"{len(stored)} tensors" if len(stored) != len(items) else "tensors of other shapes"
            plan.problems.append(f"{path} follows {len(items)} parameters here, but the checkpoint has {found}")
        return node

    def _align_optimizer_state(self, plan: LoadPlan, node: Node, path: str) -> Node:
        fields = children_of(node)
        state = {key: child for key, child in (items_of(fields["state"]) or {}).items() if type(key) is int}
        labels = {position: label for position, child in state.items() if (label := _label_of(child))}
        if state:
            by_name = {labels.get(position, f"#{position}"): child for position, child in state.items()}
            check_spread(plan, path, by_name, (f"{path}/state/",))
        groups = [fields_of(children_of(each).get("params")) for each in children_of(fields["param_groups"]).values()]
        positions = [position for group in groups for position in group]
        orders = [names for each in self._optimizers if (names := self._names(_parameters_of(each)))] if labels else []
        places = [dict(zip(names, positions, strict=True)) for names in orders if len(names) == len(positions)]
        moves = [
            {old: each[label] for old, label in labels.items()} for each in places if each.keys() >= {*labels.values()}
        ]
        if not places or any(all(old == new for old, new in move.items()) for move in moves):
            return node
        unlabelled = [position for position, child in state.items() if position not in labels and child != {}]
        if not moves or any(move != moves[0] for move in moves) or unlabelled or _is_sharded(node):
            shown = abridged(list(labels.values()))
            plan.problems.append(f"{path} holds state for {shown}, but here it has other parameters or another order")
            return node
        others = {key: child for key, child in children_of(fields["state"]).items() if key not in state}
        moved = {new: state[old] for old, new in moves[0].items()} | others
        return with_children(node, fields | {"state": with_children(fields["state"], moved)})

    # The live orders

    def _orders_of(self, items: list[Any]) -> list[list[str] | None]:
        """The names in each order whose shapes are those of `items`."""
        if len(items) < 2 or not all(isinstance(item, torch.Tensor) and not item.is_nested for item in items):
            return []
        shapes = list(map(shape_of, items))
        orders = [order for order in self._orders if len(order) == len(items)] if any(shapes) else []
        return [self._names(order) for order in orders if list(map(shape_of, order)) == shapes]

    def _names(self, parameters: Sequence[torch.Tensor]) -> list[str] | None:
        """None if no entry has a name for any. A parameter without a name goes by its position."""
        known = [self._live.name_of(parameter) for parameter in parameters]
        names = [name[1] if name else f"#{position}" for position, name in enumerate(known)]
        if len(set(names)) < len(names):  # several modules with a name in common
            names = ["/".join(name) if name else short for name, short in zip(known, names, strict=True)]
        return names if any(known) else None

    @cached_property
    def _orders(self) -> list[list[torch.Tensor]]:
        modules = [view.module for view in self._live.views]
        modules += [obj for obj in self._reached if isinstance(obj, nn.Module)]
        orders: list[list[torch.Tensor]] = [list(module.parameters()) for module in modules]
        orders += [[parameter for parameter in order if parameter.requires_grad] for order in orders]
        return orders + [_parameters_of(optimizer) for optimizer in self._optimizers]

    @cached_property
    def _optimizers(self) -> list[torch.optim.Optimizer]:
        return [obj for obj in self._reached if isinstance(obj, torch.optim.Optimizer) and groups_of(obj)]

    @cached_property
    def _reached(self) -> list[object]:
        entries = [obj for kind in ("optimizer", "stateful") for _, obj in self._live.of_kind(kind)]
        return list({id(obj): obj for entry in entries for obj in _held_by(entry, _REACH)}.values())


def _held_by(obj: object, reach: int) -> Iterator[object]:
    """`obj`, and what it holds that has a state of its own."""
    yield obj
    if reach and not isinstance(obj, nn.Module):
        held = [value for _, value in attributes_of(obj, object) if hasattr(type(value), "state_dict")]
        held += [value for kind in (nn.Module, torch.optim.Optimizer) for _, value in attributes_of(obj, kind)]
        for value in {id(value): value for value in held}.values():
            yield from _held_by(value, reach - 1)


def _parameters_of(optimizer: object) -> list[torch.Tensor]:
    return [parameter for group in groups_of(optimizer) for parameter in group["params"]]


def _unanimous(orders: Sequence[list[str] | None]) -> list[str] | None:
    """Where orders with the same shapes disagree, nobody can tell which one the tensors follow."""
    named = [names for names in orders if names]
    return named[0] if named and all(names == named[0] for names in named) else None


def _label_of(node: Node) -> str | None:
    return next((label for found in nodes_in(node) if type(label := options_of(found).get("of")) is str), None)


def _is_sharded(node: Node) -> bool:
    """Such tensors are cut like those that stand in their saved place, so they cannot move."""
    return any("dtensor" in options_of(found) for found in nodes_in(node))
