"""One tree from the different trees that ranks hold under one entry."""

from collections.abc import Collection
from itertools import chain
from typing import Any

from distckpt.format.nodes import Node, contents_of, fields_of, module_fields, optimizer_fields, optimizer_node, tag_of
from distckpt.values.nodes import items_of, with_children

# Tags whose fields line up from rank to rank, so that names that only some ranks have can be united.
_UNITED = frozenset(("module", "optimizer", "stateful", "inner", "OrderedDict", "defaultdict"))
_SPREAD = ("module", "optimizer")


def merge(first: Node, second: Node) -> Node:
    """Every name of either. Where both have a value, that of `first`, whole."""
    if type(first) is dict and type(second) is dict:
        if "param_groups" in first and tag_of(first.get("state")) == "dict":
            return first  # an optimizer's state by position, which means another parameter on each pipeline stage
        return _merge_items(first, second)
    tag = tag_of(first)
    if tag is None or tag != tag_of(second):
        return first
    if tag == "dict":
        return _merge_numbered(first, second)
    if tag in _SPREAD:  # a module's extra state is one value
        mine, others = items_of(contents_of(first)) or {}, items_of(contents_of(second)) or {}
        united = {key: _union(mine.get(key), others.get(key)) for key in mine | others}
        if tag == "optimizer" and "state" in mine and "state" in others:
            united["state"] = _unite_blocks(mine["state"], others["state"])
        return [tag, united]
    if tag not in _UNITED and tag != "list":
        return first
    ours, theirs = fields_of(first), fields_of(second)
    if tag == "list" and not all(tag_of(node) in _UNITED for node in chain(ours, theirs)):
        return first
    return [tag, *map(merge, ours, theirs), *ours[len(theirs) :], *theirs[len(ours) :]]


def _merge_items(first: dict[Any, Node], second: dict[Any, Node]) -> dict[Any, Node]:
    return first | {key: merge(first[key], node) if key in first else node for key, node in second.items()}


def _merge_numbered(first: Node, second: Node) -> Node:
    """Dicts whose keys are not all strings, such as layers by their number."""
    ours, theirs = items_of(first), items_of(second)
    if ours is None or theirs is None:
        return first
    return with_children(first, _merge_items(ours, theirs))


def _unite_blocks(first: Node, second: Node) -> Node:
    """An optimizer may spread a parameter's state over the ranks, each of which has some keys of its dicts."""
    if first is None:
        return second
    ours, theirs = items_of(first), items_of(second)
    if first == second or ours is None or theirs is None:
        return first
    return with_children(first, ours | {key: _unite_blocks(ours.get(key), node) for key, node in theirs.items()})


def _union(first: Node, second: Node) -> Node:
    if type(first) is dict and type(second) is dict:
        return first | {key: node for key, node in second.items() if key not in first}
    return second if first is None else first


def overlay(own: Node, merged: Node) -> Node:
    """A rank's own tree, with the parts of modules and optimizers that other ranks held, which it may now hold."""
    if type(own) is dict and type(merged) is dict:
        others = {key: node for key, node in merged.items() if key not in own and tag_of(node) in _SPREAD}
        return {key: overlay(node, merged.get(key)) for key, node in own.items()} | others
    tag = tag_of(own)
    if tag is None or tag != tag_of(merged):
        return own
    if (mine := optimizer_fields(own)) and (everyone := optimizer_fields(merged)):
        # A parameter that had no state here has none, whatever it had elsewhere.
        state = {key: node for key, node in everyone["state"].items() if key not in mine["params"]}
        return merge(own, optimizer_node({**everyone, "state": state, "other_state": mine["other_state"]}))
    if tag == "module":
        return merge(own, merged)
    if tag not in ("list", "OrderedDict"):
        return own
    ours, theirs = fields_of(own), fields_of(merged)
    are_parts = tag == "list" and _are_parts(theirs) and all(tag_of(node) in _SPREAD for node in ours)
    rest = theirs[len(ours) :] if are_parts else ours[len(theirs) :]
    return [tag, *map(overlay, ours, theirs), *rest]


def _are_parts(nodes: list[Node]) -> bool:
    """Whether these are modules or optimizers with no name in common, which go by name and not by position."""
    if not all(tag_of(node) in _SPREAD for node in nodes):
        return False
    names = [name for node in nodes for name in names_in_part(node)]
    return len(names) == len(set(names)) and not any(name.startswith("#") for name in names)


def names_in_part(node: Node) -> Collection[str]:
    """Those of a saved module's state, or of a saved optimizer's parameters."""
    if module := module_fields(node):
        return module["state"]
    optimizer = optimizer_fields(node)
    return optimizer["params"] if optimizer else ()
