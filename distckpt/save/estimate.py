"""How many bytes a rank will stage, guessed without disturbing the state."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from distckpt.state.live import holders_in
from distckpt.state.wrappers import Trainable
from distckpt.tensors import internals
from distckpt.tensors.holdings import is_sharded, local_of


def has_optimizer_state(state: Mapping[str, object]) -> bool:
    return any(kind == "optimizer" and _inner(obj).state for _, kind, obj in holders_in(state))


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
    own += [local_of(tensor) for tensor in shared if is_sharded(tensor)]
    shared = [value for value in shared if not is_sharded(value)]
    device = next((t.device for t in (*own, *shared) if isinstance(t, torch.Tensor) and t.is_cuda), None)
    return _size(own) + _size(shared) // world, device


def _inner(optimizer: Any) -> Any:
    return optimizer.optim if internals.ZERO in internals.lineage(type(optimizer)) else optimizer


def _size(values: Iterable[Any]) -> int:
    plain = (torch.Tensor, torch.nn.Parameter)
    return sum({id(value): value.numel() * value.itemsize for value in values if type(value) in plain}.values())
