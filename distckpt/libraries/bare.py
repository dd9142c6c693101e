"""A copy of a model as its library built it, to ask the library about."""

from typing import Any

import torch
from torch import nn

from distckpt.libraries.base import ModelView
from distckpt.tensors import internals


def is_instance(module: nn.Module, class_name: str) -> bool:
    """By the class's full name, so that its library need not be imported."""
    return class_name in internals.lineage(type(module))


def without_data(value: Any) -> Any:
    """A tensor, lazy or live, on the meta device."""
    return None if value is None else torch.empty(value.shape, dtype=value.dtype, device="meta")


def bare_copy(view: ModelView) -> Any:
    """The model with no data, no wrappers and none of FSDP2's classes. The libraries go by names of both kinds."""
    copies: dict[int, nn.Module] = {}
    internals.shadow_of(view.module, without_data, copies)
    by_path = {path: copies[id(module)] for path, module in view.modules.items()}
    for path, module in by_path.items():
        object.__setattr__(module, "__class__", class_before_fsdp2(type(module)))
        if path:
            parent, dot, name = path[:-1].rpartition(".")
            nn.Module.__setattr__(by_path[parent + dot], name, module)
    return by_path[""]


def class_before_fsdp2(cls: type) -> type:
    """`fully_shard` gives a module a new class, whose bases are FSDPModule and the old class."""
    is_sharded = any(base.__name__ == "FSDPModule" for base in cls.__mro__)
    return cls.__bases__[-1] if is_sharded else cls
