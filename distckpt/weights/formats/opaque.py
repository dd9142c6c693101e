"""What stands, in a file's tree, for the objects that its pickle describes and that were not rebuilt."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Recorded:
    """All that a pickle says of one object, as values."""

    name: str  # of what was called, as `module:name`
    is_class: bool = False  # nothing was called: the value is the class itself
    args: tuple[Any, ...] = ()
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    members: list[Any] = field(default_factory=list)


class RecordedDict(dict[Any, Any]):
    """The items of a subclass of dict."""

    recorded: Callable[[], Recorded]


DICTS = (dict, OrderedDict, defaultdict, Counter, RecordedDict)  # all that a file's tree has


@dataclass(frozen=True, eq=False)
class Opaque:
    """Stands for an object that was not rebuilt."""

    name: str
    state: Any = field(default=None, repr=False)  # its attributes, kept for torch's own classes
    recorded: Callable[[], Recorded] | None = field(default=None, repr=False)  # built only for who asks
