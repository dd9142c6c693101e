"""The gradients that an optimizer has yet to step with. A save inside an accumulation keeps them.

Gradients that are left over from the last step are not saved. The two are told apart by one gradient of each optimizer,
which is noted at each of its steps. A step that is compiled cannot be looked into, so its gradients count as left over.
"""

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from distckpt.format.nodes import Node
from distckpt.state.plan import Finish, LoadPlan
from distckpt.tensors import internals
from distckpt.tensors.holdings import is_sharded
from distckpt.tensors.identity import anchor_of
from distckpt.values.nodes import dense_name, items_of

Named = Mapping[str, torch.Tensor]


class _AfterStep:
    """An optimizer's last gradient, as its step left it. It keeps nothing alive."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = weakref.ref(optimizer)
        parameter = next((each for each in _backwards(optimizer) if each.grad is not None), None)
        self._noted: tuple[int, Callable[[], Any], int] | None = None
        if parameter is not None and (gradient := parameter.grad) is not None:
            self._noted = id(parameter), weakref.ref(anchor_of(gradient)), internals.version_of(gradient)

    def has_new_gradients(self, asking: Any) -> bool:
        """`asking` is an optimizer that may have taken over the parameters of this one."""
        held = chain(_backwards(self._optimizer()), _backwards(asking))
        gradient: Any = next((each.grad for each in held if id(each) == self._noted[0]), None) if self._noted else None
        if self._noted and gradient is not None:
            if anchor_of(gradient) is not self._noted[1]():
                return True
            # One that was only set to zero is not new. A shard cannot tell that alike on all ranks.
            if is_sharded(gradient) or gradient.is_sparse:
                return False
            return internals.version_of(gradient) != self._noted[2] and bool(gradient.any())
        return any(each.grad is not None for each in _parameters_of(self._optimizer()))


class _Backlog:
    """Follows the steps of all optimizers of the process."""

    def __init__(self) -> None:
        self._is_compiled = False
        self._last: _AfterStep | None = None
        # By an optimizer's first parameter, which its wrappers have too. None after a load that gave it gradients.
        self._steps: Any = WeakIdKeyDictionary()
        self._autograd_count = internals.autograd_count()
        register_optimizer_step_post_hook(self._after_step)

    def is_pending(self, optimizer: Any) -> bool:
        first = next(_parameters_of(optimizer), None)
        if self._is_compiled or first is None:
            return False
        if anchor_of(first) not in self._steps:
            return internals.autograd_count() != self._autograd_count
        # A GAN's generator leaves gradients in the discriminator, so the last step of any optimizer counts too.
        own = self._steps[anchor_of(first)]
        return own is None or all(step.has_new_gradients(optimizer) for step in (own, self._last or own))

    def note_loaded(self, optimizer: Any) -> None:
        self._steps[anchor_of(next(_parameters_of(optimizer)))] = None

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._is_compiled = torch.compiler.is_compiling()
        if not self._is_compiled and (first := next(_parameters_of(optimizer), None)) is not None:
            self._steps[anchor_of(first)] = self._last = _AfterStep(optimizer)


backlog = cache(_Backlog)


def are_wanted(optimizer: Any) -> bool:
    """Not by a save that handles an exception, such as Ctrl-C: the resumed loop does the broken step again."""
    return sys.exc_info()[1] is None and backlog().is_pending(optimizer)


def of(parameters: Named) -> dict[str, torch.Tensor]:
    return {
        name: gradient
        for name, parameter in parameters.items()
        if (gradient := parameter.grad) is not None
        if getattr(gradient, "placements", None) == getattr(parameter, "placements", None)  # else it is a partial sum
    }


def bind(plan: LoadPlan, optimizer: Any, parameters: Named, saved: Node) -> Finish:
    """`parameters` are by their saved names. A rollback drops what the loop had summed when it was called."""
    nodes = items_of(saved) or {}
    builders: dict[str, Callable[[], Any]] = {}
    for name, parameter in parameters.items():
        stored = dense_name(nodes.get(name))
        if name in nodes and (stored is None or plan.targets.record(stored).shape == parameter.shape):
            builders[name] = plan.targets.value(nodes[name], _placed_as(parameter))

    def finish() -> None:
        if not builders and not backlog().is_pending(optimizer):
            return
        for name, parameter in parameters.items():
            dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
            parameter.grad = builders[name]().to(parameter.device, dtype) if name in builders else None
        if builders:
            backlog().note_loaded(optimizer)

    return finish


def _placed_as(parameter: torch.Tensor) -> Callable[..., torch.Tensor]:
    return lambda *_: parameter


def _backwards(optimizer: Any) -> Iterator[torch.Tensor]:
    return (each for group in reversed(getattr(optimizer, "param_groups", ())) for each in reversed(group["params"]))


def _parameters_of(optimizer: Any) -> Iterator[torch.Tensor]:
    return (parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"])
