"""Bring many small tensors from their devices to the host, in few kernels and with one wait."""

from dataclasses import dataclass, field
from typing import Any

import numpy.typing as npt
import torch

_BATCH_BYTES = 4 << 20  # bounds the device memory that waiting tensors, and their concatenation, take


@dataclass
class _Batch:
    """Tensors of one device and dtype that travel together."""

    numbers: list[int] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    waiting: list[torch.Tensor] = field(default_factory=list)
    nbytes: int = 0
    on_host: torch.Tensor | None = None

    def send(self, *, wait: bool) -> None:
        joined = self.waiting[0] if len(self.waiting) == 1 else torch.cat(self.waiting)
        self.waiting = []
        self.on_host = joined.to("cpu", non_blocking=joined.is_cuda and not wait, copy=True)


class Readback:
    """Collects one-dimensional tensors, which must not change until `arrays` has returned. For one thread."""

    def __init__(self) -> None:
        self._batches: list[_Batch] = []
        self._open: dict[tuple[torch.device, torch.dtype], _Batch] = {}
        self._count = 0

    def add(self, tensor: torch.Tensor) -> int:
        """Returns the tensor's index in `arrays`."""
        key = tensor.device, tensor.dtype
        batch = self._open.get(key)
        if batch is None or batch.nbytes >= _BATCH_BYTES:
            if batch is not None:
                batch.send(wait=False)
            batch = self._open[key] = _Batch()
            self._batches.append(batch)
        batch.numbers.append(self._count)
        batch.lengths.append(tensor.numel())
        batch.waiting.append(tensor)
        batch.nbytes += tensor.nbytes
        self._count += 1
        return self._count - 1

    def arrays(self) -> list[npt.NDArray[Any]]:
        """Call it once, after the last `add`."""
        # A device's copies are on one stream, so all have arrived when its last has.
        last = {device: batch for (device, _), batch in self._open.items()}
        for (device, _), batch in self._open.items():
            batch.send(wait=batch is last[device])
        found: dict[int, npt.NDArray[Any]] = {}
        for batch in self._batches:
            assert batch.on_host is not None
            values, start = batch.on_host.numpy(), 0
            for number, length in zip(batch.numbers, batch.lengths, strict=True):
                found[number] = values[start : start + length]
                start += length
        return [found[number] for number in range(self._count)]
