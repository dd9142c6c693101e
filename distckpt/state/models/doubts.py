"""Doubts: what a load finds wrong with a module, but the script may still put right before it trains.

The first optimizer step or save raises those that still stand. They are kept for the process and not for a manager,
since `load_weights` has none, and they keep no module alive.
"""

import gc
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from distckpt.errors import StateMismatchError


class Doubt(Protocol):
    def problem(self) -> str | None:
        """The cause and the remedy, or None once it has been put right."""


@dataclass
class _Unsettled:
    doubts: Sequence[Doubt]
    unrelated: "WeakSet[torch.optim.Optimizer]" = field(default_factory=WeakSet)  # they train other modules


_by_module: Any = WeakIdKeyDictionary()


def note(module: nn.Module, doubts: Sequence[Doubt]) -> None:
    """After a load into `module`. They take the place of those from an earlier load."""
    _by_module.pop(module, None)
    if doubts:
        _watch_optimizers()
        _by_module[module] = _Unsettled(doubts)


def add(module: nn.Module, doubt: Doubt) -> None:
    """One more from the same load."""
    unsettled = _by_module.get(module)
    note(module, [*(unsettled.doubts if unsettled else ()), doubt])


def settle(modules: Iterable[nn.Module]) -> None:
    """Before these modules are saved: raise the doubts about them, or about any part of them, that still stand."""
    if _by_module:
        for part in (part for module in modules for part in module.modules()):
            _settle(part)


def _settle(module: nn.Module) -> None:
    if unsettled := _by_module.get(module):
        if problems := [problem for doubt in unsettled.doubts if (problem := doubt.problem())]:
            raise StateMismatchError("\n".join(problems))
        del _by_module[module]


@cache
def _watch_optimizers() -> None:
    """The hook stays, since it cannot be removed while torch goes through its hooks."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling() or not _by_module:
        return
    if all(optimizer in unsettled.unrelated for unsettled in _by_module.values()):
        return
    gc.collect()  # a module that the script has dropped must not stop it
    trained = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for module, unsettled in list(_by_module.items()):
        trainable = {id(parameter) for parameter in module.parameters() if parameter.requires_grad}
        if trainable & trained or not trainable:  # a frozen one, such as a teacher, serves whatever trains
            _settle(module)
        else:
            unsettled.unrelated.add(optimizer)
