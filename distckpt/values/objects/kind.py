"""What distckpt must know to save one kind of object."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Details = dict[str, Any]


def _never(_: Any) -> bool:
    return False


def _cannot_update(obj: Any, contents: Any, details: Details) -> None:
    raise TypeError(f"a {type(obj).__name__} cannot be changed in place")


@dataclass(frozen=True)
class Kind:
    """An object is saved as its *contents* and its *details*.

    The contents are what a reader gets that lacks the class. The details are whatever else it takes to rebuild it.
    """

    split: Callable[[Any], tuple[Any, Details]]
    build: Callable[[Any, Any, Details], Any]  # from the class, the contents and the details
    is_mutable: Callable[[Any], bool] = _never
    update: Callable[[Any, Any, Details], None] = _cannot_update  # the object, in place
    holds_state: bool = False  # its contents are the very objects that it holds, which may be modules or tensors
