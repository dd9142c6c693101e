"""Which adapter an object belongs to. The adapters stand above all that asks this, and register themselves here."""

from collections.abc import Iterable
from typing import Any

import torch

from distckpt.state.wrappers import unwrap

# Each is an `adapters.base.Adapter`. The first that matches an object has it.
_adapters: list[Any] = []
_by_type: dict[type, Any] = {}

# A large state is nearly all of these types, which need no search.
_COMMON: tuple[object, ...] = ({}, [], torch.Tensor(), 0, 0.0, "", False, None, ())


def set_adapters(adapters: Iterable[Any]) -> None:
    _adapters[:] = adapters
    _by_type.clear()
    _by_type.update({type(example): adapter_of(example)[0] for example in _COMMON})


def adapter_of(obj: Any) -> tuple[Any, Any]:
    """The adapter of `obj`, and what it works on: the object inside any wrappers."""
    if adapter := _by_type.get(type(obj)):
        return adapter, obj
    obj = unwrap(obj, modules=False)
    adapter = next(adapter for adapter in _adapters if adapter.matches(obj))
    return adapter, adapter.subject(obj)


def classify(obj: Any) -> tuple[str, Any]:
    """`adapter_of`, for those who need only the adapter's kind."""
    if adapter := _by_type.get(type(obj)):
        return adapter.kind, obj
    adapter, obj = adapter_of(obj)
    return adapter.kind, obj
