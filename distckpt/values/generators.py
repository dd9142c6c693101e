"""Random number generators of every kind, behind one shape."""

import json
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from distckpt.format.nodes import Node
from distckpt.values.encode import Encoder

RNG = "rng"  # the reserved entry
_PADDING = 8192  # a state as text varies in length, and a tensor whose size varied would need a new plan at each save


class Generator(NamedTuple):
    kind: str  # a state fits only a generator of its own kind
    get: Callable[[], Any]
    set: Callable[[Any], object]

    def encode(self, encoder: Encoder, path: str) -> Node:
        state = self.get()
        if isinstance(state, torch.Tensor):
            return ["generator", self.kind, encoder.tensor(state, path)]
        text = json.dumps(state, separators=(",", ":"), default=lambda array: array.tolist()).encode()
        return ["generator", self.kind, encoder.raw(text + b" " * (-len(text) % _PADDING), path)]


def as_generator(obj: object) -> Generator | None:
    if isinstance(obj, Generator):
        return obj
    if isinstance(obj, torch.Generator):
        return Generator(f"torch.{obj.device.type}", obj.get_state, obj.set_state)
    if isinstance(obj, random.Random):
        return Generator("python", obj.getstate, obj.setstate)
    if isinstance(obj, np.random.RandomState):
        return _legacy_numpy(obj)
    if isinstance(obj, np.random.Generator):
        bits = obj.bit_generator
        return Generator(
            f"numpy.{type(bits).__name__}", lambda: bits.state, lambda state: setattr(bits, "state", state)
        )
    return None


def _legacy_numpy(source: Any) -> Generator:
    return Generator("numpy.RandomState", lambda: source.get_state(legacy=False), source.set_state)


def global_generators(device: torch.device | None) -> dict[str, Generator]:
    """What the "rng" entry holds: the process's own generators, and that of the rank's accelerator."""
    generators = {
        "torch": Generator("torch.cpu", torch.get_rng_state, torch.set_rng_state),
        "numpy": _legacy_numpy(np.random),
        "python": Generator("python", random.getstate, random.setstate),
    }
    if device is not None:
        module = torch.get_device_module(device)
        generators[device.type] = Generator(
            f"torch.{device.type}",
            lambda: module.get_rng_state(device),
            lambda state: module.set_rng_state(state, device),
        )
    return generators


@contextmanager
def generators_kept(generators: Iterable[Generator]) -> Iterator[None]:
    """For code that may draw random numbers, and must leave no trace of it."""
    states = [(generator, generator.get()) for generator in generators]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set(state)


def global_generators_kept() -> AbstractContextManager[None]:
    """`generators_kept` for the process's own, which are those that code on the CPU draws from."""
    return generators_kept(global_generators(None).values())


@dataclass(frozen=True, eq=False)
class GlobalRandomState:
    """The states of the process's own generators at one moment, by their names in `global_generators`."""

    states: Mapping[str, Any]

    @staticmethod
    def current() -> "GlobalRandomState":
        return GlobalRandomState({name: generator.get() for name, generator in global_generators(None).items()})

    @staticmethod
    def from_values(values: Mapping[str, Any]) -> "GlobalRandomState":
        version, words, gauss = values["python"]
        return GlobalRandomState({**values, "python": (version, tuple(words.tolist()), gauss)})

    def as_values(self) -> dict[str, Any]:
        """For a `state_dict`. Python's 625 numbers go as an array, or each rank would add them to the text."""
        version, words, gauss = self.states["python"]
        return {**self.states, "python": (version, np.array(words, dtype=np.uint32), gauss)}

    def restore(self) -> None:
        for name, generator in global_generators(None).items():
            generator.set(self.states[name])
