"""Weights that should be one and are two, as `to_empty` leaves them. They would train apart."""

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from distckpt.libraries import libraries_of
from distckpt.tensors.holdings import local_of
from distckpt.tensors.identity import anchor_of, lasting_place_of, place_of
from distckpt.tensors.internals import version_of
from distckpt.tensors.subclasses import is_wrapper
from distckpt.wording import abridged


class _NamedWeight:
    """A module's parameter, by its name. It keeps neither alive."""

    def __init__(self, modules: Mapping[str, nn.Module], name: str) -> None:
        path, dot, self._leaf = name.rpartition(".")
        self.name, self._owner = name, weakref.ref(modules[path + dot])
        parameter = self.get()
        self._loaded, self._form = weakref.ref(anchor_of(parameter)), (parameter.device, parameter.dtype)
        self._memory = _memory_of(parameter)

    def get(self) -> Any:
        """None if it is gone."""
        return getattr(self._owner(), self._leaf, None)

    def was_given_memory(self) -> bool:
        """Whether the script has assigned its `.data`, other than by moving it to another device or dtype."""
        parameter = self.get()
        is_same = (parameter.device, parameter.dtype) == self._form and anchor_of(parameter) is self._loaded()
        return is_same and _memory_of(parameter) != self._memory


@dataclass(frozen=True)
class Untied:
    """The doubt that these pairs have come untied by accident."""

    path: str
    pairs: list[tuple[_NamedWeight, _NamedWeight]]

    def problem(self) -> str | None:
        apart = [f"{first.name} and {second.name}" for first, second in self.pairs if _train_apart(first, second)]
        if not apart:
            return None
        return (
            f"{self.path}: {abridged(apart)} were tied, but are not here, so they would train apart. to_empty() unties "
            "weights: tie them again before the optimizer is made. If they are to part, say so after the load: "
            "weight.data = weight.data.clone()"
        )


def untied(modules: Mapping[str, nn.Module], stored: Mapping[str, str | None], path: str) -> Untied | None:
    """`modules` are a model's, by path. `stored` has the name of the saved tensor that each parameter was given.

    Where a library says which weights its model ties, a script that unties them has said so there.
    """
    pairs = list(_stored_as_one(stored))
    for library in libraries_of(modules.values()) if pairs else ():
        pairs = [pair for pair in pairs if not library.keeps_apart(modules, *pair)]
    known = [pair for pair in pairs if all(name[: name.rfind(".") + 1] in modules for name in pair)]
    weights = [(_NamedWeight(modules, first), _NamedWeight(modules, second)) for first, second in known]
    apart = [pair for pair in weights if place_of(pair[0].get()) != place_of(pair[1].get())]
    return Untied(path, apart) if apart else None


def never_written(parameters: Mapping[str, nn.Parameter]) -> list[str]:
    """The names of those that no initialisation has touched, as is so after `to_empty`."""
    return [name for name, each in parameters.items() if not nn.parameter.is_lazy(each) and not version_of(each)]


def _stored_as_one(stored: Mapping[str, str | None]) -> Iterator[tuple[str, str]]:
    first_names: dict[str, str] = {}
    for name, tensor in stored.items():
        if tensor and (first := first_names.setdefault(tensor, name)) != name:
            yield first, name


def _train_apart(*weights: _NamedWeight) -> bool:
    parameters = [weight.get() for weight in weights]
    if any(each is None for each in parameters) or any(weight.was_given_memory() for weight in weights):
        return False
    return any(each.requires_grad for each in parameters) and len(set(map(place_of, parameters))) > 1


def _memory_of(parameter: torch.Tensor) -> object:
    return None if is_wrapper(parameter) else lasting_place_of(local_of(parameter))
