"""The kinds of thing that a state can hold. A new kind is one `Adapter`, listed here."""

from typing import Any

import torch

from distckpt.state.adapters.arrays import ArrayAdapter, GeneratorAdapter, TensorAdapter
from distckpt.state.adapters.base import Adapter
from distckpt.state.adapters.containers import DictAdapter, ListAdapter, PerRankAdapter, ValueAdapter
from distckpt.state.adapters.modules import ModuleAdapter
from distckpt.state.adapters.objects import ObjectAdapter
from distckpt.state.adapters.optimizers import OptimizerAdapter
from distckpt.state.adapters.stateful import StatefulAdapter
from distckpt.state.wrappers import unwrap

# The first that matches an object has it.
_IN_ORDER: list[Adapter] = [
    PerRankAdapter(),
    ModuleAdapter(),
    OptimizerAdapter(),
    GeneratorAdapter(),
    TensorAdapter(),
    ArrayAdapter(),
    StatefulAdapter(),
    DictAdapter(),
    ListAdapter(),
    ObjectAdapter(),
    ValueAdapter(),
]
ADAPTERS = {adapter.kind: adapter for adapter in _IN_ORDER}

# A large state is nearly all of these types, which need no search.
_COMMON: dict[type, str] = {dict: "dict", list: "list", torch.Tensor: "tensor"}
_COMMON |= dict.fromkeys((int, float, str, bool, type(None), tuple), "value")


def classify(obj: Any) -> tuple[str, Any]:
    """The kind of `obj`, and what its adapter works on: the object inside any wrappers."""
    if kind := _COMMON.get(type(obj)):
        return kind, obj
    obj = unwrap(obj, modules=False)
    adapter = next(adapter for adapter in _IN_ORDER if adapter.matches(obj))
    return adapter.kind, adapter.subject(obj)
