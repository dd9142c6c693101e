"""Recognise a tensor by its memory, since `state_dict` gives views of parameters and not the parameters."""

from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch

from distckpt.tensors import internals
from distckpt.tensors.sharding import is_dtensor
from distckpt.tensors.subclasses import flatten, is_wrapper

_serials: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
_next_serial = count()


def storage_of(tensor: torch.Tensor) -> object:
    """Equal for tensors that lie in one allocation. Unlike an address, it also tells empty shards apart."""
    local = _first_local(tensor)
    if torch.nn.parameter.is_lazy(local) or local.layout is not torch.strided or local.is_nested:
        return id(local)
    return local.untyped_storage()


def place_of(tensor: torch.Tensor) -> object:
    """Equal for a tensor and what `detach` makes of it."""
    storage = storage_of(tensor)
    if isinstance(storage, int):
        return storage
    return storage, _first_local(tensor).storage_offset(), tensor.shape


def lasting_place_of(local: torch.Tensor) -> object:
    """For comparing over time: it keeps no memory alive, and a later allocation at the same address gets another."""
    if not local.numel():
        return None
    return _serials.setdefault(local.untyped_storage(), next(_next_serial)), local.storage_offset(), local.stride()


def _first_local(tensor: Any) -> torch.Tensor:
    """A subclass that wraps other tensors has no memory of its own."""
    local = internals.local_of(tensor) if is_dtensor(tensor) else tensor
    if is_wrapper(local) and (inner := list(flatten(local).inner.values())):
        return _first_local(inner[0].local)
    return local
