"""The fingerprint that a checkpoint stores for a frozen parameter. Its values are part of format 1.

The tensor is read as integer words of at most 32 bits; the words of a wider element make one more dimension. Each word
is multiplied by one weight for each of its coordinates in the whole tensor, and all are summed modulo 2**64. So the
shares of the ranks add up to the same number however the tensor is sharded and wherever it lives.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from distckpt.background import Workers
from distckpt.format.geometry import Shape
from distckpt.tensors import sharding
from distckpt.tensors.readback import Readback

_PRODUCT_BYTES = 48 << 20  # of device memory, for products of 64 bits
_WEIGHTS_AT_ONCE = 1 << 18
_LONG = 256  # words
_NUMPY_WORDS = {torch.uint8: np.uint8, torch.int16: np.int16, torch.int32: np.int32}


class _PartialSum(NamedTuple):
    tensor: int  # its index among the tensors
    array: int  # and among the arrays that are read back
    shape: torch.Size
    corner: list[int]  # of this rank's block, in the whole tensor
    dim: int  # along which the device has summed


def fingerprint_shares(values: Sequence[torch.Tensor], offsets: Sequence[Shape] | None = None) -> list[int]:
    """This rank's term of each tensor's fingerprint. It waits once for each device.

    With `offsets`, each value is an ordinary tensor, and is the block of its whole that begins there.
    """
    shares = [0] * len(values)
    readback = Readback()
    on_devices: list[_PartialSum] = []
    on_host: dict[int, Future[int]] = {}
    with closing(Workers("fingerprint", torch.get_num_threads())) as workers:
        for index, tensor in enumerate(values):
            words, corner = _words_of(*((tensor, offsets[index]) if offsets else sharding.local_part(tensor)))
            if not words.numel():
                continue
            if sharding.is_host_memory(words):
                on_host[index] = workers.submit(partial(_total_on_host, words, corner))
            else:
                # The device sums along the longest dimension. That leaves little, and the host does the rest.
                dim = words.shape.index(max(words.shape))
                sums = _weighted_sum_on_device(words, dim, corner[dim])
                on_devices.append(_PartialSum(index, readback.add(sums.reshape(-1)), sums.shape, corner, dim))
    arrays = readback.arrays()
    for each in on_devices:
        shares[each.tensor] = _total(arrays[each.array].reshape(each.shape), each.corner, done=each.dim)
    for index, future in on_host.items():
        shares[index] = future.result()
    return shares


def _words_of(local: torch.Tensor, offsets: Shape) -> tuple[torch.Tensor, list[int]]:
    """This rank's block as words, in at least one dimension, and where in the whole tensor it begins."""
    words = sharding.as_integers(local)
    if words.itemsize > 4:
        return words.unsqueeze(-1).view(torch.int32), [*offsets, 0]
    return (words, list(offsets)) if words.ndim else (words.unsqueeze(0), [0])


def _total_on_host(words: torch.Tensor, corner: Sequence[int]) -> int:
    # Not `words.numpy()`, which would forbid ever resizing the parameter's storage.
    array = np.frombuffer(sharding.memory_at(words.data_ptr(), words.nbytes), _NUMPY_WORDS[words.dtype])
    return _total(array.reshape(words.shape), corner)


def _weights(start: int, count: int, dim: int) -> npt.NDArray[np.int64]:
    """Odd pseudo-random numbers for the coordinates from `start`, drawn from no generator. Products wrap around."""
    x = np.arange(start + 1, start + count + 1, dtype=np.int64) + (dim << 48)
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
        x *= multiplier
        x ^= (x >> 32) & 0xFFFFFFFF
    return x | 1


def _total(words: npt.NDArray[Any], corner: Sequence[int], done: int | None = None) -> int:
    """Sum along every dimension but the one that is `done`.

    The first sum goes over all words. It is quickest along adjacent ones, so the last long dimension comes first.
    """
    dims = set(range(words.ndim)) - {done}
    for dim in sorted(dims, key=lambda dim: (min(words.shape[dim], _LONG), dim), reverse=True):
        rows = np.moveaxis(words, dim, 0)
        sums = np.zeros((1, *rows.shape[1:]), np.int64)
        for start in range(0, len(rows), _WEIGHTS_AT_ONCE):
            part = rows[start : start + _WEIGHTS_AT_ONCE]
            # `einsum` widens, multiplies and adds in one pass, with no temporary of the tensor's size.
            sums += np.einsum("i...,i->...", part, _weights(corner[dim] + start, len(part), dim))
        words = np.moveaxis(sums, 0, dim)
    return int(words.item()) % 2**64


def _weighted_sum_on_device(words: torch.Tensor, dim: int, first: int) -> torch.Tensor:
    """CUDA has no matrix product of integers. This takes a kernel for each buffer of products, and one to sum them."""
    length = words.shape[dim]
    at_once = max(1, min(_WEIGHTS_AT_ONCE, _PRODUCT_BYTES // (8 * (words.numel() // length))))
    along_dim = [-1 if axis == dim else 1 for axis in range(words.ndim)]

    def factors(start: int) -> tuple[torch.Tensor, torch.Tensor]:
        count = min(at_once, length - start)
        weights = torch.from_numpy(_weights(first + start, count, dim)).view(along_dim)
        return words.narrow(dim, start, count), weights.to(words.device, non_blocking=words.is_cuda)

    products = torch.mul(*factors(0))
    for start in range(at_once, length, at_once):
        part, weights = factors(start)
        products.narrow(dim, 0, part.shape[dim]).addcmul_(part, weights)
    return products.sum(dim, keepdim=True)
