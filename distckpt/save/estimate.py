"""How many bytes a rank will stage, guessed from another thread without disturbing the state."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch

from distckpt.state import internals
from distckpt.state.live import holders_in
from distckpt.state.tensors import is_dtensor
from distckpt.state.wrappers import Trainable


def staged_bytes_once_begun(state: Mapping[str, object], world: int) -> tuple[int, torch.device | None]:
    """Zero until an optimizer has something to show that training has begun: an evaluator needs no buffer."""
    with suppress(RuntimeError):  # a dict grew while it was looked at
        for _, kind, obj in holders_in(dict(state)):
            if kind == "optimizer" and (
                _inner(obj).state or any(p.grad is not None for group in obj.param_groups for p in group["params"])
            ):
                return staged_bytes(state, world)
    return 0, None


def staged_bytes(state: Mapping[str, object], world: int) -> tuple[int, torch.device | None]:
    """Of modules and optimizers. Also gives the GPU in use, if any."""
    shared: list[Any] = []
    own: list[Any] = []
    for _, kind, obj in holders_in(dict(state)):
        if kind == "module":
            module = obj.module if isinstance(obj, Trainable) else obj
            shared += [p for p in module.parameters() if p.requires_grad or module is obj] + list(module.buffers())
        else:
            states = list(_inner(obj).state.values())
            (shared if _inner(obj) is obj else own).extend(
                v for each in states if isinstance(each, dict) for v in list(each.values())
            )
    own += [internals.local_of(tensor) for tensor in shared if is_dtensor(tensor)]
    device = next((t.device for t in (*own, *shared) if isinstance(t, torch.Tensor) and t.is_cuda), None)
    return _size(own) + _size(shared) // world, device


def _inner(optimizer: Any) -> Any:
    return optimizer.optim if internals.ZERO in internals.lineage(type(optimizer)) else optimizer


def _size(values: Iterable[Any]) -> int:
    plain = (torch.Tensor, torch.nn.Parameter)
    return sum({id(value): value.numel() * value.itemsize for value in values if type(value) in plain}.values())
