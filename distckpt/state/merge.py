"""One tree from the different trees that ranks hold under one entry."""

from distckpt.state.decode import tag_of
from distckpt.state.encode import Node
from distckpt.state.nodes import items_of, with_children

# Tags whose fields line up from rank to rank, so that names that only some ranks have can be united.
_UNITED = frozenset(("module", "optimizer", "stateful", "inner", "OrderedDict", "defaultdict"))
_SPREAD = ("module", "optimizer")


def merge(first: Node, second: Node) -> Node:
    """Every name of either. Where both have a value, that of `first`, whole."""
    if type(first) is dict and type(second) is dict:
        if "param_groups" in first and tag_of(first.get("state")) == "dict":
            return first  # an optimizer's state by position, which means another parameter on each pipeline stage
        return {**first, **{key: merge(first[key], node) if key in first else node for key, node in second.items()}}
    if type(first) is list and type(second) is list and first[0] == second[0]:
        if first[0] == "dict":
            return _merge_numbered(first, second)
        if first[0] in _SPREAD:  # a parameter's state or a module's extra state is one value
            ours, theirs = first[1], second[1]
            return [first[0], {key: _union(ours.get(key), theirs.get(key)) for key in ours | theirs}]
        parts = first[0] == "list" and all(type(node) is list and node[0] in _UNITED for node in first[1:] + second[1:])
        if first[0] in _UNITED or parts:
            return [*map(merge, first, second), *first[len(second) :], *second[len(first) :]]
    return first


def _merge_numbered(first: Node, second: Node) -> Node:
    """Dicts whose keys are not all strings, such as layers by their number."""
    ours, theirs = items_of(first), items_of(second)
    if ours is None or theirs is None:
        return first
    return with_children(first, merge(ours, theirs))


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
    if tag == "optimizer":  # a parameter that had no state here has none, whatever it had elsewhere
        mine = own[1]["params"]
        state = {key: node for key, node in merged[1]["state"].items() if key not in mine}
        return merge(own, [tag, {**merged[1], "state": state, "other_state": own[1]["other_state"]}])
    if tag == "module":
        return merge(own, merged)
    if tag == "list" and _are_parts(merged[1:]) and all(tag_of(node) in _SPREAD for node in own[1:]):
        return [*map(overlay, own, merged), *merged[len(own) :]]
    if tag in ("list", "OrderedDict"):
        return [*map(overlay, own, merged), *own[len(merged) :]]
    return own


def _are_parts(nodes: list[Node]) -> bool:
    """Whether these are modules or optimizers with no name in common, which go by name and not by position."""
    if not all(tag_of(node) in _SPREAD for node in nodes):
        return False
    names = [name for tag, fields in nodes for name in fields["state" if tag == "module" else "params"]]
    return len(names) == len(set(names)) and not any(str(name).startswith("#") for name in names)
