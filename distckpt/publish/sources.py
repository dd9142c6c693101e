"""Find the weights that are to be released, in a checkpoint of any format."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Literal

from distckpt.errors import CheckpointError, CorruptCheckpointError
from distckpt.restore.checkpoint import open_checkpoint
from distckpt.state.lazy import LazyTensor
from distckpt.state.pretrained import Description, read_description
from distckpt.weights import Source, open_source

log = logging.getLogger("distckpt")

Location = str | os.PathLike[str]
Step = int | Literal["best"] | None


def as_list(source: Location | Sequence[Location]) -> list[Location]:
    return [source] if isinstance(source, str | os.PathLike) else list(source)


def open_any(source: Location | Sequence[Location], step: Step = None) -> Source:
    """`open_source`, which also takes the folders of several nodes."""
    locations = as_list(source)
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
    return state_of(open_any(source, step), entry)


def state_of(source: Source, entry: str | None) -> dict[str, LazyTensor]:
    """The tensors to release, with a warning for what a user would not expect."""
    state, others = tensors_of(source, entry)
    if others:
        log.warning("%d value(s) are not tensors, and are left out: %s", len(others), ", ".join(others[:5]))
    if "n_averaged" in state:
        inner = f"{entry}.module" if entry else "module"
        log.warning("these are an AveragedModel's names, which the plain model will not load: its entry is %r", inner)
    return state


def description_of(source: Source, entry: str | None, state: Mapping[str, LazyTensor]) -> Description | None:
    """What the run kept about the transformers or PEFT model whose tensors are `state`, if they are one's."""
    try:
        weights = source.weights(entry)
    except CheckpointError:  # The entry goes on into a submodule.
        return description_of(source, entry.rpartition(".")[0] or None, state) if entry else None
    for path, record in weights.metadata.items():
        try:
            description = read_description(record)
        except ValueError as error:
            raise CorruptCheckpointError(f"{source.label} has an unreadable config of its model: {error}") from error
        prefix = f"{path}." if path else ""
        if description and all(weights.state.get(prefix + name) is tensor for name, tensor in state.items()):
            return description
        if description and any(name.startswith(prefix) for name in state) and path:
            inner = f"{entry}.{path}" if entry else path
            log.warning(
                "from_pretrained will not load these weights, which only contain its model: the entry %r", inner
            )
    return None
