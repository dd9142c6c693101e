"""How many bytes a rank will stage, guessed without disturbing the state."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from distckpt.state.live import holders_in
from distckpt.state.models.flat import FlatModuleView, Slice, as_flat
from distckpt.state.wrappers import Trainable
from distckpt.tensors import internals
from distckpt.tensors.holdings import is_sharded, local_of


def has_optimizer_state(state: Mapping[str, object]) -> bool:
    return any(kind == "optimizer" and _inner(obj).state for _, kind, obj in holders_in(state))


def staged_bytes(state: Mapping[str, object], world: int) -> tuple[int, torch.device | None]:
    """Of modules and optimizers. Also gives the GPU in use, if any."""
    shared: list[Any] = []
    own: list[Any] = []
    slices: set[Slice] = set()
    holders = holders_in(dict(state))
    for _, kind, obj in holders:
        if kind == "module" and (flat := as_flat(obj)):
            view = FlatModuleView(flat)
            slices.update(view.slices.values())
            saved = [p for p in view.parameters.values() if p.requires_grad or not isinstance(obj, Trainable)]
            shared += saved + list(flat.module.buffers())
        elif kind == "module":
            module: Any = obj.module if isinstance(obj, Trainable) else obj
            shared += [p for p in module.parameters() if p.requires_grad or module is obj] + list(module.buffers())
    flats, flat_moments = {id(each.flat): each.flat for each in slices if each.requires_grad}, 0
    for obj in (obj for _, kind, obj in holders if kind != "module"):
        states = {id(key): each for key, each in list(_inner(obj).state.items()) if isinstance(each, dict)}
        # ZeRO steps its flat buffers one by one, and this may be called after the first.
        if stepped := sum(flats[key].numel() for key in states.keys() & flats.keys()):
            held = _size(value for key in states.keys() & flats.keys() for value in states[key].values())
            flat_moments = max(flat_moments, held * sum(map(torch.numel, flats.values())) // stepped)
        (shared if _inner(obj) is obj else own).extend(
            value for key, each in states.items() if key not in flats for value in list(each.values())
        )
    own += [local_of(tensor) for tensor in shared if is_sharded(tensor)]
    shared = [value for value in shared if not is_sharded(value)]
    device = next((t.device for t in (*own, *shared) if isinstance(t, torch.Tensor) and t.is_cuda), None)
    return flat_moments + _size(own) + _size(shared) // world, device


def _inner(optimizer: Any) -> Any:
    return optimizer.optim if internals.ZERO in internals.lineage(type(optimizer)) else optimizer


def _size(values: Iterable[Any]) -> int:
    plain = (torch.Tensor, torch.nn.Parameter)
    return sum({id(value): value.numel() * value.itemsize for value in values if type(value) in plain}.values())
