"""A tensor whose shape is known and whose bytes are still in a file."""

from abc import ABC, abstractmethod

import torch


class LazyTensor(ABC):
    """Tied names share one of these, so identity tells which weights are tied."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @abstractmethod
    def read(self) -> torch.Tensor:
        """The whole tensor, on the CPU."""
