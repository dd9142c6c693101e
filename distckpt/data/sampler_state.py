"""What a sampler carries from one epoch to the next: its own generators, counters, and indices shuffled in place."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Sampler

from distckpt.values.generators import as_generator

_SCALARS = (int, str, bool, type(None))


class SamplerState:
    """Reads and sets the attributes of a sampler, and of the samplers inside it, by paths such as "sampler.generator".

    Settings are not state: an attribute counts only if it is a generator, or has changed since this object was made.
    """

    def __init__(self, sampler: object, dataset: object) -> None:
        self.samplers = dict(_nested_samplers(sampler, "", ()))
        self._dataset = dataset
        self._initial = {path: copy.deepcopy(value) for path, value in self._attributes() if _is_discrete(value)}

    def get(self) -> dict[str, Any]:
        state = {}
        for path, value in self._attributes():
            if generator := as_generator(value):
                state[path] = generator.get()
            elif _is_discrete(value) and not (path in self._initial and _equal(value, self._initial[path])):
                state[path] = copy.deepcopy(value)
        return state

    def set(self, state: Mapping[str, Any]) -> None:
        current = dict(self._attributes())
        for path, value in {**self._initial, **state}.items():
            prefix, dot, name = path.rpartition(".")
            if generator := as_generator(current.get(path)):
                if path in state:
                    generator.set(value)
            elif prefix + dot in self.samplers and name == "generator" and isinstance(value, torch.Tensor):
                # The sampler makes its generator only when it is first used.
                vars(self.samplers[prefix + dot])[name] = torch.Generator().set_state(value)
            elif prefix + dot in self.samplers and not _equal(current.get(path), value):
                vars(self.samplers[prefix + dot])[name] = copy.deepcopy(value)

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        for prefix, sampler in self.samplers.items():
            for name, value in getattr(sampler, "__dict__", {}).items():
                set_by_the_loader = name == "epoch" and hasattr(sampler, "set_epoch")
                if not (set_by_the_loader or value is self._dataset or value is torch.default_generator):
                    yield prefix + name, value


def _nested_samplers(sampler: object, prefix: str, outer: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    yield prefix, sampler
    outer = (*outer, id(sampler))
    for name, value in getattr(sampler, "__dict__", {}).items():
        if (isinstance(value, Sampler) or name.endswith("sampler")) and id(value) not in outer:
            yield from _nested_samplers(value, f"{prefix}{name}.", outer)


def _is_discrete(value: Any) -> bool:
    """Counters and indices, in any container. Weights are left out: it is training that changes those."""
    if type(value) in _SCALARS or isinstance(value, np.integer):
        return True
    if isinstance(value, torch.Tensor):
        return not value.is_floating_point()
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "iub"
    if isinstance(value, dict):
        return all(map(_is_discrete, value)) and all(map(_is_discrete, value.values()))
    return type(value) in (list, tuple) and all(map(_is_discrete, value))


def _equal(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, torch.Tensor):
        return torch.equal(first.cpu(), second.cpu())
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second)
    if isinstance(first, dict):
        return _equal(list(first.items()), list(second.items()))
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    return bool(first == second)
