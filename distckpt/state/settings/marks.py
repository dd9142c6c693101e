"""Compare a value with one that another process had, and remember one for as long as its object lives."""

import copy
import inspect
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from xxhash import xxh3_64_hexdigest

from distckpt.errors import StateMismatchError, UnsupportedValueError
from distckpt.format.nodes import nodes_in
from distckpt.values.encode import Encoder
from distckpt.wording import abridged

T = TypeVar("T")
MAX_ELEMENTS = 1 << 20  # of a setting, such as a table of rates. A larger tensor is state


def mark_of(value: Any) -> str | None:
    """A number as text, and any other setting as a digest, since it may be a secret. None for what is no setting."""
    if isinstance(value, torch.Tensor) and value.ndim == 0 and not value.is_meta:
        value = value.item()
    if isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool):
        return repr(float(value))
    encoder = Encoder()
    try:
        node = encoder.value(value, "")
    except UnsupportedValueError:
        return None
    tensors = [leaf.local for leaf in encoder.leaves]
    if any(each[0] == "parameter" for each in nodes_in(node)) or sum(map(torch.numel, tensors)) > MAX_ELEMENTS:
        return None
    return "#" + xxh3_64_hexdigest(ascii([node, *(tensor.tolist() for tensor in tensors)]).encode())


def number_in(mark: str | None) -> float | None:
    try:
        return float(mark or "")
    except ValueError:
        return None


@dataclass(frozen=True)
class Setting:
    """One of the script's values."""

    value: Any  # a copy
    mark: str


def settings_among(values: Mapping[str, Any]) -> dict[str, Setting]:
    marks = {name: mark_of(value) for name, value in values.items() if type(name) is str}
    return {name: Setting(copy_of(values[name]), mark) for name, mark in marks.items() if mark}


def copy_of(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(copy_of, value))
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)


def assign(values: dict[str, Any], name: str, value: Any) -> None:
    """A tensor stays the same one, since a captured CUDA graph reads it by its address."""
    present = values.get(name)
    if isinstance(present, torch.Tensor) and present.ndim == 0 and number_in(mark_of(value)) is not None:
        present.detach().fill_(float(value))
    else:
        values[name] = copy_of(value)


def is_argument(obj: object, name: str) -> bool:
    """Whether a constructor of the object's class, or of a base, has a parameter of this name."""
    constructors = filter(inspect.isfunction, (vars(base).get("__init__") for base in type(obj).__mro__))
    return any(name in inspect.signature(constructor).parameters for constructor in constructors)


def changed_by_both(path: str, names: list[str]) -> StateMismatchError:
    return StateMismatchError(
        f"{path}: the script begins with another {abridged(names)} than the run did, and the run has changed it "
        "since, so it is not clear which is meant. Go back to the old value in the script, and assign the new one "
        "after resume()"
    )


class ByIdentity(Generic[T]):
    """A value for each of some objects, which need not be hashable. It lasts for as long as the object does."""

    def __init__(self) -> None:
        self._values: dict[int, T] = {}
        self._kept: list[object] = []  # those that allow no weak reference, so that no other object gets their id

    def __contains__(self, obj: object) -> bool:
        return id(obj) in self._values

    def get(self, obj: object) -> T | None:
        return self._values.get(id(obj))

    def add(self, obj: object, value: T) -> None:
        try:
            weakref.finalize(obj, self._values.pop, id(obj), None).atexit = False
        except TypeError:
            self._kept.append(obj)
        self._values[id(obj)] = value
