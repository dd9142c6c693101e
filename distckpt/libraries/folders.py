"""What a library is given to lay a saved model out as its own `save_pretrained` would, and what it returns."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from distckpt.tensors.lazy import ComputedTensor, LazyTensor

CONFIG = "config.json"

LazyState = dict[str, LazyTensor]


@dataclass(frozen=True)
class ModelFolder:
    """File names are relative to the folder. A library gives JSON files as values, and others as bytes."""

    state: LazyState = field(default_factory=dict)  # for `model.safetensors` or its shards
    weight_files: dict[str, LazyState] = field(default_factory=dict)  # other safetensors files
    configs: dict[str, Any] = field(default_factory=dict)  # without these, the weights make another model
    defaults: dict[str, Any] = field(default_factory=dict)  # the user's own versions of these may stay
    tokenizer: Callable[[], Mapping[str, bytes]] | None = None  # finds it, if the folder is of no use without one


@dataclass(frozen=True)
class SavedModel:
    """One model in a checkpoint, and how the user wants it."""

    state: LazyState
    left_out: Collection[str]  # by `Trainable`
    dtype: torch.dtype | None  # that the weights will be converted to
    config: dict[str, Any] | None  # the user's, in place of the model's own
    part: Callable[[str], ModelFolder]  # lays out the model at this path inside, by the rules of that one's library


def untied(state: LazyState) -> LazyState:
    """With another identity for each further name of a tensor, so that it is stored under all of them."""
    first: dict[int, str] = {}
    return {
        name: each if first.setdefault(id(each), name) == name else ComputedTensor(each.shape, each.dtype, each.read)
        for name, each in state.items()
    }


def with_dtype(config: dict[str, Any], dtype: torch.dtype | None) -> dict[str, Any]:
    """transformers converts what it loads to the dtype that the config names."""
    stated = config.keys() & {"dtype", "torch_dtype"} if dtype else set()
    return config | dict.fromkeys(stated, str(dtype).removeprefix("torch."))
