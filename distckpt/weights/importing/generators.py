"""The states of random number generators in someone else's checkpoint."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from distckpt.errors import StateMismatchError
from distckpt.format.nodes import Node
from distckpt.tensors.lazy import LazyTensor
from distckpt.values.encode import Encoder
from distckpt.values.generators import RNG, Generator, generators_kept
from distckpt.weights import entries
from distckpt.weights.source import materialized

# The last of each are accelerate's.
_KEYS = {
    "torch": ("torch", "cpu", "torch_manual_seed"),
    "numpy": ("numpy", "np", "numpy_random_seed"),
    "python": ("python", "random", "random_state"),
    "cuda": ("cuda", "torch_cuda_manual_seed"),
}


def global_generators_tree(
    encoder: Encoder, generators: Mapping[str, Generator], saved: Any, device: torch.device | None
) -> Node:
    """Of those that `saved` has a state for. It is torch's state, a dict of states, or None."""
    states = {"torch": saved} if isinstance(saved, LazyTensor) else entries.children(saved)
    tree: dict[str, Node] = {}
    for name, generator in generators.items():
        for key in states.keys() & _KEYS.get(name, ()):
            state = states[key]
            if name == "cuda" and device and isinstance(state, list) and (device.index or 0) < len(state):
                state = state[device.index or 0]  # from get_rng_state_all
            try:
                tree[name] = generator_tree(encoder, generator, state, f"{RNG}/{name}")
            except StateMismatchError as error:
                logging.getLogger("distckpt").warning("Left the %s generator as it is: %s", name, error)
    return tree


def generator_tree(encoder: Encoder, generator: Generator, saved: Any, path: str) -> Node:
    """Only a generator knows which states it takes, so it tries this one and then gets its own back."""
    state = materialized(saved)
    with generators_kept([generator]):
        try:
            generator.set(state)
        except Exception as error:
            raise StateMismatchError(f"the file's value is not the state of a {generator.kind} generator") from error
        return generator.encode(encoder, path)
