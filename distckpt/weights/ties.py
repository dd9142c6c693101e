"""Parameters that a model ties although a file gives them different values, as FLAN-T5's does."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from distckpt.errors import StateMismatchError
from distckpt.state.models.modules import ModuleView
from distckpt.tensors.holdings import is_sharded
from distckpt.tensors.lazy import LazyTensor


def tied_pairs(view: ModuleView, state: Mapping[str, Any]) -> dict[str, tuple[LazyTensor, LazyTensor]]:
    """For each parameter that the model ties to another although the file stores the two apart, those two."""
    pairs = {}
    ties = {name: other for library in view.libraries for name, other in library.breakable_ties(view).items()}
    for name, other in ties.items():
        first, second = state.get(name), state.get(other)
        is_tied = name in view.parameters and view.parameters[name] is view.parameters.get(other)
        if is_tied and isinstance(first, LazyTensor) and isinstance(second, LazyTensor) and first is not second:
            pairs[name] = first, second
    return pairs


def to_untie(view: ModuleView, state: Mapping[str, Any]) -> list[str]:
    """The tied parameters whose values differ in the file. `from_pretrained` unties them."""
    names = [name for name, (a, b) in tied_pairs(view, state).items() if not _are_equal(a.read(), b.read())]
    if names and (view.ddp or any(is_sharded(view.parameters[name]) for name in names)):
        raise StateMismatchError(
            f"{names[0]} is tied to another parameter in the model, but has values of its own in the file. "
            "Load the weights before wrapping the model in DDP or FSDP2, so that it can be untied."
        )
    return names


def _are_equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and torch.equal(a, b.to(a.dtype))


def untie(view: ModuleView, name: str) -> None:
    """Give `name` a parameter of its own, which is yet to be filled."""
    path, dot, leaf = name.rpartition(".")
    tied = view.parameters[name]
    parameter = nn.Parameter(tied.detach().clone(), tied.requires_grad)
    setattr(view.modules[path + dot], leaf, parameter)
    view.parameters[name], view.state[name] = parameter, parameter.detach()
    for library in view.libraries:
        if name in library.breakable_ties(view):
            library.forget_tie(view, name)
    _watch_optimizers()
    _untrained.append(_NewParameter(name, weakref.ref(parameter), weakref.ref(tied)))


@dataclass(eq=False)
class _NewParameter:
    """One that `untie` has made, until an optimizer is seen to train it."""

    name: str
    itself: "weakref.ref[nn.Parameter]"
    former: "weakref.ref[nn.Parameter]"  # that it was tied to
    passed_over_by: "weakref.WeakSet[torch.optim.Optimizer]" = field(default_factory=weakref.WeakSet)


_untrained: list[_NewParameter] = []


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """An optimizer's first step proves nothing, since the new parameter may be another's, which steps after it."""
    if torch.compiler.is_compiling() or not _untrained:
        return
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for new in list(_untrained):
        parameter = new.itself()
        if parameter is None or id(parameter) in held or not parameter.requires_grad:
            _untrained.remove(new)
        elif optimizer in new.passed_over_by:
            raise StateMismatchError(
                f"load_weights gave {new.name} a parameter of its own, as the file asked, but no optimizer has it, so "
                "it would never train. Build the optimizer after load_weights, or freeze that parameter."
            )
        elif id(new.former()) in held:
            new.passed_over_by.add(optimizer)
