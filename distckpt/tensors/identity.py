"""Recognise a tensor by its memory, since `state_dict` gives views of parameters and not the parameters."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import count
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import torch

from distckpt.tensors import internals
from distckpt.tensors.holdings import local_of
from distckpt.tensors.subclasses import flatten, is_wrapper

T = TypeVar("T")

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


def anchor_of(tensor: torch.Tensor) -> torch.Tensor:
    """What to refer to weakly in a parameter's or a gradient's place.

    `Module.to` swaps DTensors and other wrappers, and raises if there is a weak reference to one.
    """
    if internals.is_dtensor_type(type(tensor)):
        return internals.local_of(tensor)
    inner = list(flatten(tensor).inner.values()) if is_wrapper(tensor) else []
    return inner[0].local if inner else tensor


class MemoryMap(Generic[T]):
    """Finds the flat buffer that a piece is a view of. It is given ordinary tensors, each with a label."""

    def __init__(self, buffers: Iterable[tuple[torch.Tensor, T]]) -> None:
        dense = [(buffer, label) for buffer, label in buffers if buffer.numel() and buffer.is_contiguous()]
        dense.sort(key=lambda each: (each[0].data_ptr(), each[0].nbytes))
        self._buffers = dense
        self._starts = [buffer.data_ptr() for buffer, _ in dense]

    def label_around(self, view: torch.Tensor) -> T | None:
        if not view.numel() or not (after := bisect_right(self._starts, view.data_ptr())):
            return None
        buffer, label = self._buffers[after - 1]
        is_inside = view.data_ptr() + view.nbytes <= buffer.data_ptr() + buffer.nbytes
        return label if is_inside and view.device == buffer.device else None


def _first_local(tensor: Any) -> torch.Tensor:
    """A subclass that wraps other tensors has no memory of its own."""
    local = local_of(tensor)
    if is_wrapper(local) and (inner := list(flatten(local).inner.values())):
        return _first_local(inner[0].local)
    return local
