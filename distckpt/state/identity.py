"""Recognise a tensor by its memory, since `state_dict` gives views of parameters and not the parameters."""

import torch

from distckpt.state import internals
from distckpt.state.tensors import is_dtensor


def storage_of(tensor: torch.Tensor) -> object:
    """Equal for tensors that lie in one allocation. Unlike an address, it also tells empty shards apart."""
    local = internals.local_of(tensor) if is_dtensor(tensor) else tensor
    if torch.nn.parameter.is_lazy(local) or local.layout is not torch.strided:
        return id(local)
    return local.untyped_storage()


def place_of(tensor: torch.Tensor) -> object:
    """Equal for a tensor and what `detach` makes of it."""
    storage = storage_of(tensor)
    if isinstance(storage, int):
        return storage
    local = internals.local_of(tensor) if is_dtensor(tensor) else tensor
    return storage, local.storage_offset(), tensor.shape
