"""What a data set and its collator carry from batch to batch and from epoch to epoch."""

import json
import logging
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from distckpt.values.generators import as_generator

_MAX_OBJECTS = 4096
_MAX_PARTS = 64  # a longer list holds samples, or data sets
_MAX_SHUFFLED = 1_000_000
_NOT_DATA = (type, ModuleType, logging.Logger, torch.Tensor, torch.nn.Module, torch.optim.Optimizer, DataLoader)
_NEW_GENERATOR: dict[str, Callable[[], object]] = {
    "torch.cpu": torch.Generator,
    "python": random.Random,
    "numpy.RandomState": np.random.RandomState,
    "numpy.PCG64": np.random.default_rng,
}
_ABSENT = object()


class DataState:
    """Reads and sets the state of a data set, a collator and the objects inside them, by paths of attributes.

    That state is their generators, the numbers that have changed since this object was made, and in a stream the order
    of lists that were shuffled in place.
    """

    def __init__(self, dataset: object, collate: object) -> None:
        self._holders: list[_Holder] = []
        self._generators: dict[str, object] = {}  # those in lists, dicts and partials
        self._lists: dict[str, tuple[list[Any], list[Any]]] = {}  # each with a copy in its first order
        for path, obj, is_attribute in _objects_in({"dataset": dataset, "collate": collate}):
            if _is_generator(obj):
                if not is_attribute:
                    self._generators[path] = obj
            elif type(obj) is list:
                if isinstance(dataset, IterableDataset) and 1 < len(obj) <= _MAX_SHUFFLED:
                    self._lists[path] = obj, list(obj)
            elif hasattr(obj, "__dict__"):
                self._holders.append(_Holder(path, obj))

    def get(self) -> dict[str, Any]:
        """The generators and the numbers. It is cheap enough to ask before each batch."""
        state = {path: _state_of(generator) for path, generator in self._generators.items()}
        for holder in self._holders:
            state |= holder.get()
        return state

    def set(self, state: Mapping[str, Any]) -> None:
        for path, generator in self._generators.items():
            if path in state:
                _set_generator(generator, state[path])
        for holder in self._holders:
            holder.set(state)

    def get_orders(self) -> dict[str, np.ndarray]:
        """For each list that has been shuffled, where its elements were at first."""
        orders = {}
        for path, (now, first) in self._lists.items():
            if len(now) == len(first) and any(a is not b for a, b in zip(now, first, strict=True)):
                places = {id(element): place for place, element in enumerate(first)}
                if all(id(element) in places for element in now):
                    orders[path] = np.array([places[id(element)] for element in now])
        return orders

    def set_orders(self, orders: Mapping[str, np.ndarray]) -> None:
        for path, order in orders.items():
            if path in self._lists:
                now, first = self._lists[path]
                if len(order) == len(first):
                    now[:] = [first[place] for place in order]

    def generators_as_text(self) -> str:
        """To tell whether anything has drawn from them."""
        generators = {path: value for path, value in self.get().items() if isinstance(value, dict)}
        return json.dumps(generators, default=lambda array: array.tolist())


class _Holder:
    """One object's attributes, and what they were at first."""

    def __init__(self, path: str, obj: object) -> None:
        self._prefix = f"{path}."
        self._attributes = vars(obj)
        self._first = dict(self._attributes)
        self._lengths = {name: len(value) for name, value in self._first.items() if _is_container(value)}
        self._first_generators = {name for name, value in self._first.items() if _is_generator(value)}

    def get(self) -> dict[str, Any]:
        generators, numbers, has_other_changes = {}, {}, False
        for name, value in list(self._attributes.items()):
            first = self._first.get(name, _ABSENT)
            if value is first and name not in self._first_generators:
                has_other_changes |= name in self._lengths and len(value) != self._lengths[name]
            elif _is_generator(value):
                generators[name] = _state_of(value)
            elif _is_number(value) and _is_number(first):
                numbers[name] = value
            else:
                has_other_changes = True
        if has_other_changes:
            # A number may say which file is open or what a cache holds, and would be false without them.
            numbers = {name: value for name, value in numbers.items() if "epoch" in name}
        return {f"{self._prefix}{name}": value for name, value in (generators | numbers).items()}

    def set(self, state: Mapping[str, Any]) -> None:
        wanted = {path.removeprefix(self._prefix): value for path, value in state.items() if self._owns(path)}
        for name in {path.removeprefix(self._prefix) for path in self.get()} - wanted.keys():
            if name in self._first:
                self._attributes[name] = self._first[name]
            else:
                del self._attributes[name]
        for name, value in wanted.items():
            if not isinstance(value, dict):
                self._attributes[name] = value
                continue
            if self._attributes.get(name) is None and value["kind"] in _NEW_GENERATOR:  # it is made at its first use
                self._attributes[name] = _NEW_GENERATOR[value["kind"]]()
            _set_generator(self._attributes.get(name), value)

    def _owns(self, path: str) -> bool:
        return path.startswith(self._prefix) and path[len(self._prefix) :].isidentifier()


def _objects_in(roots: Mapping[str, object]) -> Iterator[tuple[str, Any, bool]]:
    """Each object once, the nearest first: its path, itself, and whether it was reached as an attribute."""
    waiting = deque((path, obj, False) for path, obj in roots.items())
    seen: set[int] = set()
    while waiting and len(seen) < _MAX_OBJECTS:
        path, obj, is_attribute = waiting.popleft()
        attributes = getattr(obj, "__dict__", {})
        is_trainer = "accelerator" in attributes
        if id(obj) in seen or isinstance(obj, _NOT_DATA) or is_trainer or isinstance(obj, str | int | float | None):
            continue
        seen.add(id(obj))
        yield path, obj, is_attribute
        waiting.extend((f"{path}[{key}]", part, False) for key, part in _parts_of(obj))
        waiting.extend((f"{path}.{name}", value, True) for name, value in attributes.items())


def _parts_of(obj: object) -> list[tuple[object, object]]:
    if isinstance(obj, partial):
        return [("func", obj.func), *enumerate(obj.args), *obj.keywords.items()]
    if isinstance(obj, MethodType):
        return [("self", obj.__self__)]
    if isinstance(obj, dict) and len(obj) <= _MAX_PARTS:
        return list(enumerate(obj.values()))  # a key may be a URL with a password
    if isinstance(obj, list | tuple) and (len(obj) <= _MAX_PARTS or isinstance(obj[0], Dataset)):
        return list(enumerate(obj))
    return []


def _is_generator(value: object) -> bool:
    is_stateless_or_global = isinstance(value, random.SystemRandom) or value is torch.default_generator
    return not is_stateless_or_global and as_generator(value) is not None


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _is_container(value: object) -> bool:
    return isinstance(value, list | dict | set | deque)


def _state_of(obj: object) -> dict[str, Any]:
    generator = as_generator(obj)
    assert generator is not None
    return {"kind": generator.kind, "state": generator.get()}


def _set_generator(obj: object, saved: Mapping[str, Any]) -> None:
    generator = as_generator(obj)
    if generator and generator.kind == saved["kind"]:
        generator.set(saved["state"])
