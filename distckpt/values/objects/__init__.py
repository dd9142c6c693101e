"""Instances of the program's own classes, such as configs and enums, saved without pickle.

Such an object is saved as its class's name and plain values. It is rebuilt only if the program has already loaded the
class, and the class is of a known kind or registered. The class decides the kind, never the file.
"""

from typing import Any

from distckpt.classes import BY_ATTRIBUTES, find_class, name_of, registration_line
from distckpt.errors import StateMismatchError
from distckpt.format.nodes import ObjectNode
from distckpt.values.objects import configs, records, small
from distckpt.values.objects.kind import Kind


def kind_of(cls: type) -> Kind | None:
    """How instances of the class are saved; None if they cannot be."""
    if cls in BY_ATTRIBUTES:
        return records.RECORD
    return small.kind_of(cls) or configs.kind_of(cls) or records.kind_of(cls)


def describe(value: Any) -> tuple[str, Kind] | None:
    """The name under which the value's class is saved, and its kind; None if it cannot be saved."""
    if isinstance(value, type):
        return (name_of(type), small.CLASS) if small.is_nameable(value) else None
    kind = kind_of(type(value))
    return (name_of(type(value)), kind) if kind else None


def resolve(name: str, *, moved: bool = True) -> tuple[type, Kind]:
    """The class that a file names, and its kind. With `moved`, it may now be in another module."""
    cls = find_class(name, moved=moved)
    kind = kind_of(cls)
    if kind is None:
        raise StateMismatchError(
            f"the checkpoint holds a {name.replace(':', '.')}, which is not registered. If it is safe to rebuild from "
            f"its attributes, add to the script `{registration_line(cls)}`"
        )
    return cls, kind


def check_class(saved: ObjectNode, *, moved: bool = True) -> None:
    """Raise StateMismatchError unless the program has the class that a saved object needs."""
    _, kind = resolve(saved.class_name, moved=moved)
    if kind is small.CLASS:
        kind.build(type, str(saved.contents), {})


def held_by(obj: Any) -> Any:
    """The dict or list of what an object holds, if that may be modules or tensors to restore in place; else None."""
    kind = kind_of(type(obj))
    return kind.split(obj)[0] if kind and kind.holds_state else None
