"""For `overlap`: make optimizers wait for a copy before they step, and know when they cannot be made to."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.optim import Optimizer

from distckpt.save import cuda
from distckpt.state.live import holders_in


class StepHooks:
    """Calls `wait` before each step of a state's optimizers. It belongs to the caller's thread.

    A step that is replayed in a CUDA graph runs no hook, but its capture does. So the hook is enough for an optimizer
    that has had it since before it could have been captured, and has not been. `capturable` alone says little, since
    `torch.compile` sets it too.
    """

    def __init__(self, state: Mapping[str, object], wait: Callable[[], None]) -> None:
        self._wait = wait
        self._hooks: WeakKeyDictionary[Optimizer, Any] = WeakKeyDictionary()
        self._maybe_replayed: WeakSet[Optimizer] = WeakSet()
        self._warned = False
        self._add(obj for _, kind, obj in holders_in(state) if kind == "optimizer")

    def guard(self, optimizers: list[Optimizer]) -> bool:
        """Whether the next step of each will wait."""
        self._add(optimizers)
        if not any(optimizer in self._maybe_replayed for optimizer in optimizers):
            return True
        if not self._warned:
            self._warned = True
            logging.getLogger("distckpt").warning(
                "overlap=True has no effect, since a step that is replayed in a CUDA graph cannot be made to wait. If "
                "this job has no such graph, make the manager before the optimizer's first step"
            )
        return False

    def close(self) -> None:
        for hook in self._hooks.values():
            hook.remove()
        self._hooks.clear()

    def _add(self, optimizers: Iterable[Optimizer]) -> None:
        for optimizer in optimizers:
            if optimizer not in self._hooks:
                self._hooks[optimizer] = optimizer.register_step_pre_hook(torch.compiler.disable(self._before_step))
                if optimizer.state and any(group.get("capturable") for group in optimizer.param_groups):
                    self._maybe_replayed.add(optimizer)

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        if cuda.is_capturing():
            self._maybe_replayed.add(optimizer)
        self._wait()
