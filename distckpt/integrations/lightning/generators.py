"""The global random number generators of a Trainer's rank."""

from collections.abc import Mapping
from typing import Any

import lightning.pytorch as pl
import numpy as np

from distckpt.extend import global_generators


def generators_of(trainer: pl.Trainer) -> dict[str, Any]:
    device = trainer.strategy.root_device
    return global_generators(None if device.type == "cpu" else device)


def random_state(trainer: pl.Trainer) -> dict[str, Any]:
    """Python's 625 numbers go as an array, or each rank would add them to the text of a checkpoint."""
    state = {name: generator.get() for name, generator in generators_of(trainer).items()}
    version, words, gauss = state["python"]
    return state | {"python": (version, np.array(words, dtype=np.uint32), gauss)}


def set_random_state(trainer: pl.Trainer, state: Mapping[str, Any]) -> None:
    version, words, gauss = state["python"]
    state = {**state, "python": (version, tuple(words.tolist()), gauss)}
    for name, generator in generators_of(trainer).items():
        if name in state:
            generator.set(state[name])
