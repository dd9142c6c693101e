"""Numbers that tell whether two tensors are equal without moving either."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from xxhash import xxh3_64_intdigest

from distckpt.format.geometry import boxes_of_range
from distckpt.state import tensors
from distckpt.state.tensors import MEMORY, as_integers, ranges_of

WHOLE_BELOW = 16 << 10  # bytes; a sample would save nothing
SAMPLES = 128
WORDS = 1 << 20  # at once on a device, which bounds the memory used there to a few times 8 MB


def fingerprints(values: Sequence[torch.Tensor], sampled: Sequence[bool]) -> list[int]:
    """64 bits for each tensor, computed on its device. Comparable between ranks that hold it in the same way."""
    result = [0] * len(values)
    on_devices: dict[tuple[torch.device, torch.dtype], list[tuple[int, torch.Tensor]]] = {}
    for index, (tensor, sample) in enumerate(zip(values, sampled, strict=True)):
        if not (nbytes := tensor.nbytes):
            continue
        if not tensors.is_host_memory(tensor):
            summary = _sample(tensor) if sample else _sums(tensor)
            on_devices.setdefault((summary.device, summary.dtype), []).append((index, summary))
            continue
        start = tensor.data_ptr() - 1
        data = MEMORY[start : start + nbytes]
        # An odd stride visits every byte position of an element.
        result[index] = xxh3_64_intdigest(
            data[:: nbytes // SAMPLES | 1].tobytes() if sample and nbytes > WHOLE_BELOW else data
        )
    for summaries in on_devices.values():
        host = torch.cat([summary for _, summary in summaries]).cpu().numpy()  # the one wait for the device
        offset = 0
        for index, summary in summaries:
            result[index] = xxh3_64_intdigest(host[offset : offset + len(summary)].tobytes())
            offset += len(summary)
    return result


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    reach = tensor.numel()
    if not tensor.is_contiguous():  # an expanded tensor has more elements than memory
        reach = min(reach, 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)))
    count = min(reach, SAMPLES)
    return as_integers(tensor).as_strided((count,), (reach // count,))


def _sums(tensor: torch.Tensor) -> torch.Tensor:
    """Sums of words times odd 64-bit weights. Words have 32 bits at most, so that changes in two cannot well cancel."""
    tensor, sums = as_integers(tensor), []
    per_element = max(tensor.itemsize // 4, 1)
    for start in range(0, tensor.numel(), WORDS // per_element):
        parts = [
            part.reshape(-1) for part in ranges_of(tensor, start, min(start + WORDS // per_element, tensor.numel()))
        ]
        words = parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)
        words = words.unsqueeze(1).view(torch.int32).view(-1) if per_element > 1 else words
        sums.append((words * _word_weights(words.device)[: len(words)]).sum())
    return torch.stack(sums)


@lru_cache(maxsize=4)
def _word_weights(device: torch.device) -> torch.Tensor:
    return _weights(0, WORDS, 0, device)


def _weights(start: int, count: int, salt: int, device: torch.device) -> torch.Tensor:
    """Odd pseudo-random numbers for the positions from `start`, drawn from no generator. Products wrap around."""
    x = torch.arange(start + 1, start + count + 1, dtype=torch.int64, device=device) + (salt << 48)
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
        x = x * multiplier
        x = x ^ ((x >> 32) & 0xFFFFFFFF)
    return x | 1


def share_of_fingerprint(tensor: torch.Tensor) -> int:
    """This rank's term of a sum, modulo 2**64, that is the same however the tensor is sharded and wherever it lives.

    Each 32-bit word counts with the product of one weight for each of its coordinates in the whole tensor.
    """
    local, offsets = tensors.local_part(tensor)
    words, total = as_integers(local), torch.zeros((), dtype=torch.int64, device=local.device)
    for start in range(0, words.numel(), WORDS):
        for box in boxes_of_range(tuple(words.shape), start, min(start + WORDS, words.numel())):
            part = words[box.slices()].unsqueeze(-1)
            part = part.contiguous().view(torch.int32) if part.itemsize > 4 else part
            corner = [*(a + b for a, b in zip(offsets, box.offsets, strict=True)), 0]
            if part.shape[-1] == 1 and part.ndim > 1:
                part = part.squeeze(-1)
            for dim in reversed(range(part.ndim)):
                part = (part * _weights(corner[dim], part.shape[dim], dim, part.device)).sum(-1)
            total += part
    return int(total) % 2**64
