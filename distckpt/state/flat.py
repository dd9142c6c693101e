"""A model whose parameters an engine keeps in flat buffers, as ZeRO and FSDP1 do.

The engine says where each parameter lies. The model and its optimizer are then stored exactly as plain ones are: by
the parameters' names, in their whole shapes.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from distckpt.tensors.pieces import Piece


@dataclass(frozen=True, eq=False)
class Slice:
    """This rank's part of a parameter: `count` elements from `start` on, which lie in `flat` from `offset` on."""

    shape: tuple[int, ...]  # of the whole parameter
    flat: torch.Tensor  # the very tensor that the optimizer steps, if the parameter trains
    offset: int
    start: int
    count: int  # 0 if this rank has none of it
    requires_grad: bool = True
    group: dict[str, Any] | None = None  # the optimizer's group, if that lists `flat` only during a step

    def elements_in(self, buffer: torch.Tensor) -> torch.Tensor:
        """`buffer` is laid out as `flat` is."""
        return buffer.detach().view(-1)[self.offset : self.offset + self.count]

    def piece_of(self, buffer: torch.Tensor) -> Piece:
        return Piece(self.elements_in(buffer), self.shape, start=self.start if self.count else 0)


class FlatModel(ABC):
    """An entry that is saved as `module` would be if it had the parameters that `state_dict` describes.

    An optimizer of the same state that steps the flat buffers is saved by those parameters' names too. Its state must
    be per element, apart from numbers such as the count of steps. All methods are called on the caller's thread.
    """

    module: nn.Module

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """That of `module`, with the same keys on all ranks. It must not communicate.

        Each parameter is a `Slice`, or else a whole tensor: itself, or the master copy that the optimizer steps.
        Tied parameters are the same object.
        """

    @abstractmethod
    def load_state_dict(self, rest: dict[str, Any]) -> None:
        """Called on all ranks once the parameters have been filled. `rest` has all values but the slices."""

    def is_accumulating(self) -> bool | None:
        """Whether the engine holds gradients for its next step, which cannot be saved. None if they are in `.grad`."""
        return None
