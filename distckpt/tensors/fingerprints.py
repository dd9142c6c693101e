"""Numbers that tell whether two tensors are equal without moving either. They are compared, and never stored.

Host memory is hashed. A device has no hash, so it makes a short summary, which the host hashes: see `_column_sums`.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import lru_cache, partial
from math import gcd, isqrt

import torch
from xxhash import xxh3_64, xxh3_64_intdigest

from distckpt.background import Workers
from distckpt.tensors import sharding
from distckpt.tensors.readback import Readback
from distckpt.tensors.sharding import as_integers, memory_at, ranges_of

SAMPLES = 128
_SAMPLED_ABOVE = 16 << 10  # bytes; below, a sample would save nothing
_SUMMED_ABOVE = 128 << 10  # bytes; below, moving a tensor to the host costs less than launching kernels for it
_THREADED_ABOVE = 8 << 20  # bytes; below, hashing takes little longer than handing the work to a thread
_COPY_BYTES = 32 << 20  # at once, of a tensor that must be made contiguous on its device


def fingerprints(values: Sequence[torch.Tensor], sampled: Sequence[bool]) -> list[int]:
    """64 bits for each tensor, comparable between ranks that hold it in the same way. It waits once for each device.

    Of a tensor that is `sampled`, only some elements may count, spread over its rows and columns.
    """
    result = [0] * len(values)
    readback = Readback()
    summaries: dict[int, list[int]] = {}
    hashing: dict[int, Future[int]] = {}
    threads = torch.get_num_threads()
    with closing(Workers("fingerprint", threads)) as workers:
        for index, (tensor, sample) in enumerate(zip(values, sampled, strict=True)):
            if not (nbytes := tensor.nbytes):
                continue
            sample = sample and nbytes > _SAMPLED_ABOVE
            if not sharding.is_host_memory(tensor):
                summaries[index] = [readback.add(part) for part in _summary(as_integers(tensor), sample)]
            elif sample or nbytes <= _THREADED_ABOVE or threads == 1:
                data = memory_at(tensor.data_ptr(), nbytes)
                result[index] = xxh3_64_intdigest(data[:: _sample_step(nbytes)].tobytes() if sample else data)
            else:
                hashing[index] = workers.submit(partial(_hash_of, tensor))
    arrays = readback.arrays()
    for index, future in hashing.items():
        result[index] = future.result()
    for index, numbers in summaries.items():
        result[index] = xxh3_64_intdigest(b"".join(arrays[number].tobytes() for number in numbers))
    return result


def _hash_of(tensor: torch.Tensor) -> int:
    """It takes the tensor and not its memory, to keep that alive if the caller is interrupted."""
    return xxh3_64(memory_at(tensor.data_ptr(), tensor.nbytes)).intdigest()


@lru_cache(maxsize=1024)
def _sample_step(length: int) -> int:
    """It shares no factor with the length, and so none with a row's: the samples fall into different columns."""
    return next(step for step in range(length // SAMPLES, 0, -1) if gcd(step, length) == 1)


def _summary(tensor: torch.Tensor, sample: bool) -> Iterator[torch.Tensor]:
    """Short one-dimensional tensors on the same device, which change when `tensor` does."""
    if sample and _is_dense(tensor):
        step = _sample_step(tensor.numel())
        yield tensor.as_strided((-(-tensor.numel() // step),), (step,))
    elif tensor.nbytes <= _SUMMED_ABOVE:
        yield tensor.reshape(-1)
    elif tensor.is_contiguous() and tensor.data_ptr() % 8 == tensor.storage_offset() * tensor.itemsize % 8 == 0:
        yield from _column_sums(tensor.view(-1))
    else:
        pieces = -(-tensor.nbytes // _COPY_BYTES)
        for piece in range(pieces):
            start, stop = (tensor.numel() * end // pieces for end in (piece, piece + 1))
            yield from _column_sums_of_copy(tensor, start, stop)


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill one stretch of memory, in whatever order."""
    if tensor.is_contiguous():
        return True
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()


def _column_sums_of_copy(tensor: torch.Tensor, start: int, stop: int) -> list[torch.Tensor]:
    copy, used = tensor.new_empty(stop - start), 0
    for part in ranges_of(tensor, start, stop):
        copy[used : used + part.numel()].view(part.shape).copy_(part)
        used += part.numel()
    sums, *rest = _column_sums(copy)
    return [sums, *(view.clone() for view in rest)]  # a view would keep the whole copy alive


def _column_sums(flat: torch.Tensor) -> list[torch.Tensor]:
    """Three kernels and no temporary, whatever the size: the sums, and the last bytes if they fill no word.

    The 64-bit words are laid out in rows of three different lengths, and each column is summed, modulo 2**64. No two
    words share a column in more than one layout. So a change is missed only if it cancels exactly in three different
    sets of columns, which takes at least five words: a flipped bit and one or two swaps always show. The numbers of
    rows have no common factor, so a change that repeats through the tensor, such as all signs flipped, shows too.
    """
    data = flat.view(torch.uint8)
    whole = len(data) // 8
    words, rest = data[: 8 * whole].view(torch.int64), data[8 * whole :]
    layouts = _layouts(whole)
    # The rows overlap by the words that are left over, so that the last one ends with the tensor.
    widths = [step + whole % step for step in layouts]
    sums = words.new_empty(sum(widths))
    for step, width, out in zip(layouts, widths, sums.split(widths), strict=True):
        torch.sum(words.as_strided((whole // step, width), (step, 1)), dim=0, out=out)
    return [sums, rest] if len(rest) else [sums]


@lru_cache(maxsize=1024)
def _layouts(words: int) -> tuple[int, ...]:
    """Three prime lengths of a row, any two of which multiply to over twice `words`, and that leave little over."""
    steps: list[int] = []
    for step in range(isqrt(2 * words) + 1, words + 1):
        fits = words % step <= step // 4 and all(gcd(words // step, words // other) == 1 for other in steps)
        if fits and all(step % factor for factor in range(2, isqrt(step) + 1)):
            steps.append(step)
        if len(steps) == 3:
            return tuple(steps)
    raise AssertionError("from a few dozen words on, the primes just below their number fit")
