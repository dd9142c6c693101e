"""Sets of ranks as bit masks, which stay small and quick to merge at any world size."""

from collections.abc import Iterable
from itertools import groupby

Ranks = int


def mask_of(ranks: Iterable[int]) -> Ranks:
    return sum({1 << rank for rank in ranks})


def members(mask: Ranks) -> list[int]:
    if mask & (mask - 1) == 0:
        return [mask.bit_length() - 1] if mask else []
    return [rank for rank, bit in enumerate(bin(mask)[:1:-1]) if bit == "1"]


def lowest(mask: Ranks) -> int:
    return (mask & -mask).bit_length() - 1


def has(mask: Ranks, rank: int) -> bool:
    return bool(mask >> rank & 1)


def describe(mask: Ranks) -> str:
    """For messages: "rank 3", or "ranks 0, 1, 4-7"."""
    ranks, spans = members(mask), []
    for _, group in groupby(enumerate(ranks), key=lambda pair: pair[1] - pair[0]):
        span = [str(rank) for _, rank in group]
        spans += span if len(span) < 4 else [f"{span[0]}-{span[-1]}"]
    return f"rank{'s' * (len(ranks) != 1)} {', '.join(spans)}"
