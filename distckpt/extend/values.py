"""For a framework that hands over a dict of values, and wants the same dict back."""

import enum
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from distckpt.errors import StateMismatchError
from distckpt.format.nodes import ObjectNode, nodes_in
from distckpt.restore.checkpoint import Checkpoint
from distckpt.values.encode import Encoder
from distckpt.values.objects import check_class
from distckpt.values.objects.registry import register_type
from distckpt.values.objects.small import CLASS


def check_savable(value: object, name: str) -> None:
    """Raise UnsupportedValueError unless `PlainValue(value)` can be saved. The message calls the value `name`."""
    Encoder().value(value, name)


def read_values(checkpoint: Checkpoint, entries: Collection[str] | None = None) -> dict[str, Any]:
    """These entries, or all. Unlike `Checkpoint.read`, it raises for an object whose class is not imported."""
    names = checkpoint.entries if entries is None else entries
    for name in names:
        for node in nodes_in(checkpoint.manifest.entries.get(name)):
            if instance := ObjectNode.of(node):
                check_class(instance, moved=False)
    return {name: checkpoint.read(name) for name in names}


@dataclass(frozen=True)
class _Named:
    """A class, or a member of an enum, in a Lightning checkpoint of format 1. Its codec is found by this name."""

    module: str
    qualname: str
    values: tuple[Any, ...]  # the member's value; none for a class


def _look_up(fields: Any) -> Any:
    module, qualname, values = fields
    found = CLASS.build(type, f"{module}:{qualname}", {})
    if values and not issubclass(found, enum.Enum):
        raise StateMismatchError(f"the checkpoint names a member of {module}.{qualname}, which is not an enum")
    return found(values[0]) if values else found


register_type(_Named, lambda named: (named.module, named.qualname, named.values), _look_up)
