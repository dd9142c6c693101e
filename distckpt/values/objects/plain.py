"""Trees in which objects and tensor subclasses have become what they hold, for a reader without their classes."""

from collections.abc import Callable

from distckpt.classes import name_of
from distckpt.errors import StateMismatchError
from distckpt.format.nodes import Node, ObjectNode, SubclassNode, contents_of, fields_of, is_flat, tag_of
from distckpt.tensors.subclasses import plain_equivalent, wrapper_class
from distckpt.values.objects import check_class


def without_classes(tree: Node) -> Node:
    return _simplified(tree, lambda node: False)


def without_absent_classes(tree: Node) -> Node:
    """Keeps the objects that this process can rebuild."""
    verdicts: dict[tuple[str, object], bool] = {}  # the search for an absent class goes through all that are loaded

    def can_rebuild(saved: ObjectNode | SubclassNode) -> bool:
        is_class = isinstance(saved, ObjectNode) and saved.class_name == name_of(type)
        key = saved.class_name, str(saved) if is_class else None
        if key not in verdicts:
            try:
                if isinstance(saved, SubclassNode):
                    wrapper_class(saved.class_name, moved=False)
                else:
                    check_class(saved, moved=False)
                verdicts[key] = True
            except StateMismatchError:
                verdicts[key] = False
        return verdicts[key]

    return _simplified(tree, can_rebuild)


def _simplified(node: Node, keeps: Callable[[ObjectNode | SubclassNode], bool]) -> Node:
    if type(node) is dict:
        return {key: _simplified(item, keeps) for key, item in node.items()}
    tag = tag_of(node)
    if type(node) is not list or tag == "tensor" or is_flat(node):
        return node
    if (instance := ObjectNode.of(node)) and not keeps(instance):
        return _simplified(instance.contents, keeps)
    if (subclass := SubclassNode.of(node)) and "sizes" not in subclass.outer and not keeps(subclass):
        equivalent = plain_equivalent(node)
        return _simplified(subclass.inner if equivalent is node else equivalent, keeps)
    result = [_simplified(field, keeps) for field in node]
    if tag in ("parameter", "variable") and type(contents_of(result)) is dict:
        return contents_of(result)
    if tag in ("dict", "set", "frozenset"):
        keys = slice(1, None, 2 if tag == "dict" else 1)
        result[keys] = map(_hashable, result[keys])
    return result


def _hashable(node: Node) -> Node:
    """The contents of an object that was a key, such as a frozen dataclass, as tuples."""
    if type(node) is dict:
        return ["tuple", *(["tuple", key, _hashable(item)] for key, item in node.items())]
    if tag_of(node) in ("list", "tuple", "dict"):
        return ["tuple", *map(_hashable, fields_of(node))]
    return node
