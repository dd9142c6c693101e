"""Learn what modules' own loading code does to a file's values, by running it on copies that hold no data."""

import logging
import warnings
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from distckpt.state.models.modules import ModuleView
from distckpt.tensors import internals
from distckpt.tensors.lazy import LazyTensor
from distckpt.values.generators import global_generators_kept
from distckpt.weights.source import Weights, materialized


@dataclass
class HookEffects:
    """What modules' `_load_from_state_dict` and pre-hooks would do in a real load."""

    state: dict[str, Any]  # the file's values, as the modules left them
    resized: dict[str, torch.Tensor] = field(default_factory=dict)  # the model's tensors that they reshaped or made
    supplied: set[str] = field(default_factory=set)  # defaults, rather than values made from the file's
    involved: set[str] = field(default_factory=set)  # the file's names that they need to be given
    unknown: tuple[str, ...] = ()  # the paths of modules whose code could do anything


def dry_run_load_hooks(view: ModuleView, weights: Weights, doubtful: Collection[str]) -> HookEffects:
    """Run the user's loaders, and torch's where a name is `doubtful`, outermost first as a real load does."""
    is_overridden = not type(view.module).load_state_dict.__module__.startswith("torch.")
    result = HookEffects(dict(weights.state), unknown=("",) if is_overridden else ())
    paths = {name[:at] for name in doubtful for at in range(len(name)) if not at or name[at - 1] == "."}
    for path, module in view.modules.items():
        if internals.has_loader(module) and ((is_own := internals.loads_its_own_way(module)) or path in paths):
            try:
                with warnings.catch_warnings(), global_generators_kept():
                    warnings.simplefilter("ignore")
                    _run_hooks(module, path, dict(weights.metadata.get(path[:-1], {})), doubtful, result)
            except Exception as error:  # it needs real data, or cannot use this file: then it repairs nothing
                logging.getLogger("distckpt").info("The loader of %r failed in a dry run: %r", path[:-1], error)
                result.unknown += (path,) if is_own else ()
    return result


def _run_hooks(module: nn.Module, path: str, metadata: Any, doubtful: Collection[str], result: HookEffects) -> None:
    shadow = internals.shadow_of(module, _hollow, {})
    given = {name: _hollow(value) for name, value in result.state.items() if name.startswith(path)}
    left, shapes = OrderedDict(given), {name: tensor.shape for name, tensor in _tensors(shadow, path).items()}
    internals.run_loader(shadow, left, path, metadata)
    used = {name for name in given if name not in left or left[name] is not given[name]}
    made = {name: value for name, value in left.items() if name not in given or name in used}
    resized = {name: tensor for name, tensor in _tensors(shadow, path).items() if tensor.shape != shapes.get(name)}
    result.state = {name: value for name, value in result.state.items() if name not in used} | made
    result.resized |= resized
    if used or made or resized:
        result.involved |= used | given.keys() & doubtful
        result.supplied |= set() if used else made.keys()


def _tensors(module: nn.Module, path: str) -> dict[str, torch.Tensor]:
    named = *module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)
    return {path + name: tensor for name, tensor in named}


def stays_unread(value: Any) -> bool:
    """Whether a dry run does without this value's bytes. Loaders branch on counts and flags, so they get those."""
    return isinstance(value, LazyTensor) and any(size != 1 for size in value.shape)


def _hollow(value: Any) -> Any:
    if nn.parameter.is_lazy(value):
        return torch.empty(0, device="meta")
    if stays_unread(value) or isinstance(value, torch.Tensor):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    # A copy, as a loader may change it in place.
    return value.read().clone() if isinstance(value, LazyTensor) else materialized(value)
