"""Find the weights that are to be released, in a checkpoint of any format."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from distckpt.errors import CheckpointError, CorruptCheckpointError
from distckpt.libraries.base import Library, ModelDescription
from distckpt.libraries.descriptions import read_description, values_inside
from distckpt.libraries.folders import ModelFolder, SavedModel
from distckpt.libraries.transformers import TransformerDescription, Transformers
from distckpt.restore.checkpoint import open_checkpoint
from distckpt.tensors.lazy import LazyTensor
from distckpt.weights import Source, open_source

log = logging.getLogger("distckpt")

Location = str | os.PathLike[str]
Step = int | Literal["best"] | None


def as_list(source: Location | Sequence[Location]) -> list[Location]:
    return [source] if isinstance(source, str | os.PathLike) else list(source)


def open_any(source: Location | Sequence[Location], step: Step = None, rank: int | None = None) -> Source:
    """`open_source`, which also takes the folders of several nodes."""
    locations = as_list(source)
    if len(locations) == 1:
        return open_source(locations[0], step=step, rank=rank)
    checkpoint = open_checkpoint(locations, step, rank=rank)
    return Source.of_checkpoint(checkpoint, checkpoint.info.path)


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


@dataclass(frozen=True)
class Selection:
    """The tensors of one entry, or of a module inside it, and what the checkpoint knows about them."""

    state: dict[str, LazyTensor]
    left_out: list[str]  # by `Trainable`
    models: dict[str, tuple[Library, ModelDescription]]  # by path: a submodule's name and a dot, or "" for the root

    def inside(self, path: str) -> "Selection":
        left_out = list(values_inside(path, dict.fromkeys(self.left_out)))
        return Selection(values_inside(path, self.state), left_out, values_inside(path, self.models))

    def require_whole(self) -> None:
        """Raises if these weights would open as a model with random ones in place of those left out."""
        is_adapter = "" in self.models and any(library.needs_base for library, _ in self.models.values())
        if self.left_out and not is_adapter:
            raise CheckpointError(
                f"Trainable left {len(self.left_out)} of the model's {len(self.left_out) + len(self.state)} tensors "
                f"out of the checkpoint, such as {self.left_out[0]}. Load it into the base model with load_weights, "
                "and save that. `export --trained-only` writes just what the checkpoint has"
            )

    def lay_out(self, dtype: torch.dtype | None, config: dict[str, Any] | None) -> ModelFolder:
        """As the model's own library would. A model of none may still be one of transformers, by its `config`."""
        library, description = self.models.get("", (Transformers(), TransformerDescription()))

        def part(path: str) -> ModelFolder:
            self.inside(path).require_whole()
            return self.inside(path).lay_out(dtype, config)

        return library.lay_out(description, SavedModel(self.state, self.left_out, dtype, config, part))


def select(source: Source, entry: str | None) -> Selection:
    """With a warning for what a user would not expect."""
    state, others = tensors_of(source, entry)
    if others:
        log.warning("%d value(s) are not tensors, and are left out: %s", len(others), ", ".join(others[:5]))
    if "n_averaged" in state:
        inner = f"{entry}.module" if entry else "module"
        log.warning("these are an AveragedModel's names, which the plain model will not load: its entry is %r", inner)
    return replace(_known_about(source, entry), state=state)


def _known_about(source: Source, entry: str | None) -> Selection:
    try:
        weights = source.weights(entry)
    except CheckpointError:
        if not entry:
            raise
        outer, _, child = entry.rpartition(".")  # The entry goes on into a submodule.
        return _known_about(source, outer or None).inside(f"{child}.")
    try:
        found = {path and f"{path}.": read_description(record) for path, record in weights.metadata.items()}
    except ValueError as error:
        raise CorruptCheckpointError(f"{source.label} has an unreadable config of its model: {error}") from error
    return Selection({}, list(weights.frozen), {path: each for path, each in found.items() if each})


def read_state(source: Location | Sequence[Location], step: Step, entry: str | None) -> dict[str, LazyTensor]:
    """The tensors of a whole model, or of an adapter."""
    selection = select(open_any(source, step), entry)
    selection.require_whole()
    return selection.state
