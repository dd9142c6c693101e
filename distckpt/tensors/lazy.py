"""A tensor whose shape is known and whose bytes are still in a file."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch

from distckpt.format.geometry import Box


class LazyTensor(ABC):
    """Tied names share one of these, so identity tells which weights are tied."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @abstractmethod
    def read(self) -> torch.Tensor:
        """The whole tensor, on the CPU."""

    def read_part(self, box: Box, target: torch.Tensor) -> None:
        """Copy the elements in `box` into a tensor of its sizes, on any device and of any dtype."""
        if target.numel():
            target.detach().copy_(self.read()[box.slices()])


class ComputedTensor(LazyTensor):
    """A lazy tensor that a function makes, anew at each read."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, compute: Callable[[], torch.Tensor]) -> None:
        self.shape, self.dtype, self._compute = tuple(shape), dtype, compute

    @staticmethod
    def of(tensor: torch.Tensor) -> "ComputedTensor":
        return ComputedTensor(tensor.shape, tensor.dtype, lambda: tensor)

    def read(self) -> torch.Tensor:
        return self._compute()
