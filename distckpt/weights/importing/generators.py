"""The states of random number generators in someone else's checkpoint."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from distckpt.errors import StateMismatchError
from distckpt.state.generators import Generator
from distckpt.state.lazy import LazyTensor
from distckpt.weights import entries
from distckpt.weights.source import materialized

# The last of each are accelerate's.
_KEYS = {
    "torch": ("torch", "cpu", "torch_manual_seed"),
    "numpy": ("numpy", "np", "numpy_random_seed"),
    "python": ("python", "random", "random_state"),
    "cuda": ("cuda", "torch_cuda_manual_seed"),
}


def plan_global_generators(
    generators: Mapping[str, Generator], saved: Any, device: torch.device | None
) -> list[Callable[[], object]]:
    """The changes for those that `saved` has a state for. It is torch's state, a dict of states, or None."""
    states = {"torch": saved} if isinstance(saved, LazyTensor) else entries.children(saved)
    changes = []
    for name, generator in generators.items():
        for key in states.keys() & _KEYS.get(name, ()):
            state = materialized(states[key])
            if name == "cuda" and device and isinstance(state, list) and (device.index or 0) < len(state):
                state = state[device.index or 0]  # from get_rng_state_all
            try:
                changes.append(plan_generator(generator, state))
            except StateMismatchError as error:
                logging.getLogger("distckpt").warning("Left the %s generator as it is: %s", name, error)
    return changes


def plan_generator(generator: Generator, state: Any) -> Callable[[], object]:
    """Only a generator knows which states it takes, so it tries this one and then gets its own back."""
    before = generator.get()
    try:
        generator.set(state)
    except Exception as error:
        raise StateMismatchError(f"the file's value is not the state of a {generator.kind} generator") from error
    finally:
        generator.set(before)
    return partial(generator.set, state)
