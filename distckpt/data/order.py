"""Which samples a rank gets, and with which seeds: a pure function of the seed, the epoch and the position."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import xxhash

_SHUFFLE_ROUNDS = 40
_SHUFFLE_CHUNK = 4096  # samples shuffled at a time, to spread NumPy's cost per call

Sample = tuple[Any, int]  # its index in the data set, and the seed of its augmentation


@dataclass(frozen=True)
class Rest:
    """One rank's batches in the rest of an epoch. The ranks take turns at one order that no layout affects."""

    key: int
    shuffle: bool
    length: int
    position: int
    batch_size: int
    drop_last: bool
    rank: int
    world_size: int

    def starts(self) -> range:
        """The position at which each remaining step begins."""
        step = self.batch_size * self.world_size
        return range(self.position, self.length - (step - 1 if self.drop_last else 0), step)

    def has_more(self) -> bool:
        return bool(self.starts())

    def consume(self) -> int:
        """The position after the first batch."""
        return min(self.position + self.batch_size * self.world_size, self.length)

    def __iter__(self) -> Iterator[list[Sample]]:
        # Every rank gets as many places as rank 0. Those past the end are padding, and wrap around.
        count = min(len(self.starts()) * self.batch_size, len(range(self.position, self.length, self.world_size)))
        mine = range(self.position + self.rank, self.length + self.world_size, self.world_size)[:count]
        chunk = self.batch_size * max(1, _SHUFFLE_CHUNK // self.batch_size)
        for offset in range(0, count, chunk):
            places = np.array(mine[offset : offset + chunk], dtype=np.uint64)
            indices = places % np.uint64(self.length)
            if self.shuffle:
                indices = _shuffled(indices, self.length, self.key)
            samples = list(zip(indices.tolist(), augmentation_seeds(places, self.key), strict=True))
            for first in range(0, len(samples), self.batch_size):
                yield samples[first : first + self.batch_size]


def digest(*numbers: int) -> int:
    return xxhash.xxh3_64_intdigest(" ".join(map(str, numbers)).encode())


def augmentation_seeds(places: npt.NDArray[np.uint64], key: int) -> list[int]:
    seeds: list[int] = _mixed(places ^ np.uint64(key)).tolist()
    return seeds


def _mixed(values: npt.NDArray[np.uint64]) -> npt.NDArray[np.uint64]:
    """SplitMix64's finaliser."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def _shuffled(places: npt.NDArray[np.uint64], length: int, key: int) -> npt.NDArray[np.uint64]:
    """Look up places in a permutation of range(length) without building it: the swap-or-not shuffle.

    Each round pairs all places by a reflection, and a coin that both members of a pair see alike swaps them or not.
    No library's generator is involved, so a run keeps its order when torch or NumPy is upgraded.
    """
    for round_ in range(_SHUFFLE_ROUNDS):
        salt = digest(key, round_)
        partners = (np.uint64(salt % length + length) - places) % np.uint64(length)
        coins = _mixed(np.maximum(places, partners) ^ np.uint64(salt)) >> np.uint64(63)
        places = np.where(coins, partners, places)
    return places
