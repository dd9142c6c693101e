"""Trees in which objects and tensor subclasses have become what they hold, for a reader without their classes."""

from collections.abc import Callable

from distckpt.errors import StateMismatchError
from distckpt.format.trees import Node, is_flat, tag_of
from distckpt.state.objects import check_class
from distckpt.state.objects.classes import name_of
from distckpt.state.subclasses import plain_equivalent, wrapper_class


def without_classes(tree: Node) -> Node:
    return _simplified(tree, lambda node: False)


def without_absent_classes(tree: Node) -> Node:
    """Keeps the objects that this process can rebuild."""
    verdicts: dict[tuple[str, object], bool] = {}  # the search for an absent class goes through all that are loaded

    def can_rebuild(node: Node) -> bool:
        key = node[1], str(node[2]) if node[1] == name_of(type) else None
        if key not in verdicts:
            try:
                if node[0] == "subclass":
                    wrapper_class(node[1], moved=False)
                else:
                    check_class(node, moved=False)
                verdicts[key] = True
            except StateMismatchError:
                verdicts[key] = False
        return verdicts[key]

    return _simplified(tree, can_rebuild)


def _simplified(node: Node, keeps: Callable[[Node], bool]) -> Node:
    if type(node) is dict:
        return {key: _simplified(item, keeps) for key, item in node.items()}
    if type(node) is not list or node[0] == "tensor" or is_flat(node):
        return node
    if node[0] == "object" and not keeps(node):
        return _simplified(node[2], keeps)
    if node[0] == "subclass" and "sizes" not in node[4] and not keeps(node):
        equivalent = plain_equivalent(node)
        return _simplified(node[2] if equivalent is node else equivalent, keeps)
    result = [_simplified(field, keeps) for field in node]
    if node[0] in ("parameter", "variable") and type(result[1]) is dict:
        return result[1]
    if node[0] in ("dict", "set", "frozenset"):
        keys = slice(1, None, 2 if node[0] == "dict" else 1)
        result[keys] = map(_hashable, result[keys])
    return result


def _hashable(node: Node) -> Node:
    """The contents of an object that was a key, such as a frozen dataclass, as tuples."""
    if type(node) is dict:
        return ["tuple", *(["tuple", key, _hashable(item)] for key, item in node.items())]
    if tag_of(node) in ("list", "tuple", "dict"):
        return ["tuple", *map(_hashable, node[1:])]
    return node
