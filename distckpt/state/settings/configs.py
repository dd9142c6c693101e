"""The fields of config objects. The saved tree gets the script's values before it is bound, whatever the class."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from distckpt.errors import UnsupportedValueError
from distckpt.format.nodes import Node, ObjectNode, contents_of, is_flat, tag_of
from distckpt.state.kinds import classify
from distckpt.values import objects
from distckpt.values.encode import CODECS, MAPPINGS, NAMESPACES, Encoder
from distckpt.values.nodes import items_of, with_children
from distckpt.values.objects import configs, records

KIND = "config"
MAX_LEVELS = 8  # below these, a value is one setting as a whole
Keys = tuple[Any, ...]  # the way from the state to a value


class Field(NamedTuple):
    """The script's value of a config, or of one of its fields."""

    is_plain: bool  # it holds no tensor, no module and the like, so `node` is all of it
    node: Node
    fields: "dict[Any, Field] | None"  # of a config, and of a dict inside one


def configs_in(
    container: Mapping[Any, Any], keys: Keys = (), searched: set[int] | None = None
) -> Iterator[tuple[Keys, Any]]:
    """The outermost configs in the state and in its dicts."""
    searched = set() if searched is None else searched
    if id(container) in searched or is_flat(container.values()):
        return
    searched.add(id(container))
    for key, item in container.items():
        kind, obj = classify(item)
        if kind == "per_rank":
            kind, obj = classify(obj.obj)
        if _is_config(obj):
            yield (*keys, key), obj
        elif kind == "dict":
            yield from configs_in(obj, (*keys, key), searched)


def _is_config(obj: Any) -> bool:
    """A plain dict is none, nor is an object that is merely registered, or that has a `state_dict`."""
    cls = type(obj)
    if cls in MAPPINGS.values() or cls is defaultdict or cls in CODECS:
        return False
    is_known = cls in NAMESPACES.values() or configs.kind_of(cls) or records.kind_of(cls)
    return bool(is_known) and classify(obj)[0] in ("dict", "object", "value")


def field_of(value: Any, depth: int = 0) -> Field:
    contents = value if type(value) is dict and value else None
    if _is_config(value):
        kind = objects.kind_of(type(value))
        contents = kind.split(value)[0] if kind else vars(value)
    fields = None
    if isinstance(contents, dict) and is_flat(contents) and depth < MAX_LEVELS:
        drawn = records.fields_with_factory(type(value))
        # A config inside another needs a factory too, but is no id or seed.
        fields = {
            key: field_of(item, depth + 1) for key, item in contents.items() if key not in drawn or _is_config(item)
        }
    encoder = Encoder()
    try:
        node = encoder.value(value, "")
    except UnsupportedValueError:
        return Field(False, None, fields)
    return Field(not encoder.leaves, node, fields)


def changed_by_run(script: Field, saved: Node, name: str = "") -> Iterator[str]:
    """The names of the fields that no longer have the script's value, each with a dot before it."""
    items = _items_if_alike(script, saved)
    if items is None or script.fields is None:
        if not script.is_plain or not _same(script.node, saved):
            yield name
        return
    for key, field in script.fields.items():
        yield from changed_by_run(field, items[key], f"{name}.{key}") if key in items else [f"{name}.{key}"]


def with_edits(script: Field, saved: Node, changed: Collection[str], edited: list[str], name: str = "") -> Node:
    """`saved`, with the script's values but for the fields in `changed`. Adds the names of those to `edited`."""
    items = _items_if_alike(script, saved)
    if name in changed:
        return saved
    if items is None or script.fields is None:
        if not name or not script.is_plain or _same(script.node, saved):
            return saved
        if any(other.startswith(f"{name}.") for other in changed):
            return saved
        edited.append(name[1:])
        return script.node
    result = dict(items)
    for key, field in script.fields.items():
        if key in items:
            result[key] = with_edits(field, items[key], changed, edited, f"{name}.{key}")
        elif field.is_plain and f"{name}.{key}" not in changed:
            result[key] = field.node
    return _with_items(saved, result)


def node_at(node: Node, keys: Keys) -> Node:
    """None where the tree has no such value."""
    for key in keys:
        node = (_items(node) or {}).get(key)
    return node


def with_node(tree: Node, keys: Keys, node: Node) -> Node:
    if not keys:
        return node
    items = _items(tree) or {}
    return _with_items(tree, items | {keys[0]: with_node(items[keys[0]], keys[1:], node)})


def _same(node: Node, other: Node) -> bool:
    return type(node) is type(other) and node == other


def _items_if_alike(script: Field, saved: Node) -> dict[Any, Node] | None:
    """The fields of a config of another class are not this one's."""
    ours, theirs = ObjectNode.of(script.node), ObjectNode.of(saved)
    if ours and theirs and _short(ours.class_name) != _short(theirs.class_name):
        return None
    return _items(saved)


def _short(class_name: str) -> str:
    return class_name.replace(":", ".").rpartition(".")[2]


def _items(node: Node) -> dict[Any, Node] | None:
    if instance := ObjectNode.of(node):
        return items_of(instance.contents)
    return _items(contents_of(node)) if tag_of(node) in (*NAMESPACES, "per_rank") else items_of(node)


def _with_items(node: Node, items: dict[Any, Node]) -> Node:
    if instance := ObjectNode.of(node):
        return ["object", instance.class_name, with_children(instance.contents, items), instance.details]
    if tag_of(node) in (*NAMESPACES, "per_rank"):
        return [tag_of(node), _with_items(contents_of(node), items)]
    return with_children(node, items)
