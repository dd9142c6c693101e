"""Ranges of bytes in other people's files, and the lazy tensors that lie in them."""

import io
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import torch

from distckpt.errors import CheckpointError, CorruptCheckpointError
from distckpt.format.geometry import Box
from distckpt.tensors.lazy import LazyTensor
from distckpt.tensors.sharding import is_host_memory, memory_at
from distckpt.weights.formats import limits

BLOCK = 16 << 20


@contextmanager
def parsing(label: object) -> Iterator[None]:
    """Parsers take a file's structure on trust; whatever they then trip over means that the file is at fault."""
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"Cannot read {label}: {error}") from error
    except MemoryError as error:
        raise CheckpointError(f"Reading {label} needs more memory than there is.") from error
    except Exception as error:
        raise CorruptCheckpointError(
            f"{label} is truncated, damaged, or in no format that distckpt knows ({type(error).__name__}: {error})."
        ) from error


@dataclass(frozen=True)
class Blob:
    """Holds nothing open, so a checkpoint may have thousands of files and needs no closing."""

    label: str
    opener: Callable[[], IO[bytes]]
    size: int
    start: int = 0

    @staticmethod
    def of_bytes(label: str, data: bytes) -> "Blob":
        return Blob(label, lambda: io.BytesIO(data), len(data))

    @staticmethod
    def of_file(path: Path) -> "Blob":
        first = path.stat()

        def opener() -> IO[bytes]:
            now = path.stat()
            if (now.st_ino, now.st_size, now.st_mtime_ns) != (first.st_ino, first.st_size, first.st_mtime_ns):
                raise CheckpointError(f"{path} changed while it was being read. Load it again.")
            return open(path, "rb", buffering=0)

        return Blob(str(path), opener, first.st_size)

    def part(self, offset: int, size: int) -> "Blob":
        if not 0 <= offset <= offset + size <= self.size:
            raise self._truncated(f"it has {self.size:,} bytes where {offset + size:,} are needed")
        return replace(self, start=self.start + offset, size=size)

    def read_into(self, buffer: memoryview) -> None:
        with parsing(self.label), self.opener() as file:
            file.seek(self.start)
            while buffer.nbytes:
                count = file.readinto(buffer[:BLOCK])  # type: ignore[attr-defined]
                if not count:
                    raise self._truncated("it ended early")
                buffer = buffer[count:]

    def read(self, limit: int | None = None) -> bytes:
        buffer = bytearray(self.size if limit is None else min(limit, self.size))
        self.read_into(memoryview(buffer))
        return bytes(buffer)

    def stream(self) -> IO[bytes]:
        return io.BufferedReader(_Window(self), 1 << 16)

    def _truncated(self, detail: str) -> CorruptCheckpointError:
        return CorruptCheckpointError(f"{self.label} is truncated: {detail}. Copy or download it again.")


class _Window(io.RawIOBase):
    """A blob as a file."""

    def __init__(self, blob: Blob) -> None:
        self._blob, self._position = blob, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._blob.size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._blob.size - self._position))
        if count:
            self._blob.part(self._position, count).read_into(memoryview(buffer)[:count])
        self._position += count
        return count


class StoredTensor(LazyTensor):
    """A strided view of a blob. `offset` and `stride` count elements; no stride means row-major order."""

    def __init__(
        self, blob: Blob, dtype: torch.dtype, shape: Sequence[int], stride: Sequence[int] | None = None, offset: int = 0
    ) -> None:
        self.dtype, self.shape = dtype, tuple(shape)
        for numbers in shape, stride or (), [offset]:
            limits.check_shape(numbers)
        self.stride = tuple(stride or (math.prod(shape[axis + 1 :]) for axis in range(len(shape))))
        span = 1 + sum((size - 1) * step for size, step in zip(shape, self.stride, strict=True))
        self._blob = blob.part(offset * dtype.itemsize, span * dtype.itemsize) if all(shape) else blob.part(0, 0)

    def check_size(self) -> None:
        nbytes = math.prod(self.shape) * self.dtype.itemsize
        if nbytes > self._blob.size + limits.MOST_REPEATED_BYTES:
            raise CheckpointError(
                f"{self._blob.label} repeats {self._blob.size:,} bytes to make a tensor of {nbytes:,} bytes, "
                f"with the shape {self.shape} and the strides {self.stride}. That is too large to expand."
            )

    def read(self) -> torch.Tensor:
        self.check_size()
        return self._read()

    def read_part(self, box: Box, target: torch.Tensor) -> None:
        if target.numel():
            self.window(box.offsets, box.sizes).read_into(target.detach())

    def _read(self) -> torch.Tensor:
        if self._blob.size > math.prod(self.shape) * self.dtype.itemsize + BLOCK:
            return self._read_halves()
        raw = torch.empty(self._blob.size, dtype=torch.uint8, device="cpu")
        self._blob.read_into(_bytes_of(raw))
        return raw.view(self.dtype).as_strided(self.shape, self.stride)

    def read_into(self, target: torch.Tensor) -> None:
        """Fresh memory costs more in page faults than the read itself, so none is taken where the layouts agree."""
        alike = (target.dtype, target.shape, target.stride()) == (self.dtype, self.shape, self.stride)
        if alike and type(target) is torch.Tensor and is_host_memory(target) and not target.is_conj():
            self._blob.read_into(_bytes_of(target))
        else:
            target.copy_(self._read())

    def window(self, offsets: Sequence[int], sizes: Sequence[int]) -> "StoredTensor":
        start = sum(offset * step for offset, step in zip(offsets, self.stride, strict=True))
        return StoredTensor(self._blob, self.dtype, sizes, self.stride, start)

    def _read_halves(self) -> torch.Tensor:
        """A few columns of a large matrix must not cost the memory of the matrix."""
        axis = max((axis for axis, size in enumerate(self.shape) if size > 1), key=self.stride.__getitem__)
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        offsets = [0] * whole.ndim
        for half in whole.chunk(2, axis):
            self.window(offsets, half.shape).read_into(half)
            offsets[axis] += half.shape[axis]
        return whole


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    """Going through NumPy would forbid ever resizing the tensor."""
    return memory_at(tensor.data_ptr(), tensor.nbytes)
