"""Find the weights that are to be released, in a checkpoint of any format."""

import logging
import os
from collections.abc import Sequence
from typing import Literal

from distckpt.errors import CheckpointError
from distckpt.restore.checkpoint import open_checkpoint
from distckpt.state.lazy import LazyTensor
from distckpt.weights import Source, open_source

log = logging.getLogger("distckpt")

Location = str | os.PathLike[str]
Step = int | Literal["best"] | None


def open_any(source: Location | Sequence[Location], step: Step = None) -> Source:
    """`open_source`, which also takes the folders of several nodes."""
    locations = [source] if isinstance(source, str | os.PathLike) else list(source)
    if len(locations) == 1:
        return open_source(locations[0], step=step)
    checkpoint = open_checkpoint(locations, step)
    return Source(checkpoint.info.path, "distckpt", {entry: checkpoint.lazy(entry) for entry in checkpoint.entries})


def tensors_of(source: Source, entry: str | None) -> tuple[dict[str, LazyTensor], list[str]]:
    """An entry's tensors, and the names of its other values. The entry may go on into a submodule: `ema.module`."""
    try:
        state = source.state_dict(entry)
    except CheckpointError as error:
        outer, _, child = (entry or "").rpartition(".")
        try:
            state, others = tensors_of(source, outer or None) if entry else ({}, [])
        except CheckpointError:
            raise error from None
        inner = {name[len(child) + 1 :]: tensor for name, tensor in state.items() if name.startswith(f"{child}.")}
        if not inner:
            raise
        return inner, [name[len(child) + 1 :] for name in others if name.startswith(f"{child}.")]
    return state, [name for name, value in source.weights(entry).state.items() if not isinstance(value, LazyTensor)]


def read_state(source: Location | Sequence[Location], step: Step, entry: str | None) -> dict[str, LazyTensor]:
    state, others = tensors_of(open_any(source, step), entry)
    if others:
        log.warning("%d value(s) are not tensors, and are left out: %s", len(others), ", ".join(others[:5]))
    if "n_averaged" in state:
        inner = f"{entry}.module" if entry else "module"
        log.warning("these are an AveragedModel's names, which the plain model will not load: its entry is %r", inner)
    return state
