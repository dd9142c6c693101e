"""The order that a user's sampler gives. A resume draws the epoch's indices again, and loads none that were used."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count, islice
from typing import Any

import numpy as np
import torch
import xxhash

from distckpt.data.order import Sample, augmentation_seeds, digest
from distckpt.data.sampler_state import SamplerState
from distckpt.data.workers import seed_generators
from distckpt.errors import StateMismatchError
from distckpt.values.generators import GlobalRandomState, global_generators_kept


class SampledOrder:
    """One rank's batches of indices, from a batch sampler. It belongs to the thread that iterates over the loader.

    The workers prefetch, so the sampler runs ahead of the loop. What is saved is therefore the sampler's state as the
    epoch began, with a checksum of the indices that the loop has consumed since.
    """

    def __init__(self, batch_sampler: Iterable[Iterable[Any]], dataset: object) -> None:
        self.batch_sampler = batch_sampler
        self._state = SamplerState(batch_sampler, dataset)
        self._epoch = self._key = 0
        self._at_start: dict[str, Any] | None = None  # the sampler's state; None until the epoch has begun
        self._consumed = 0  # batches
        self._checksum: int | None = 0  # of those; None if they are unknown
        self._iterator: Iterator[Iterable[Any]] | None = None
        self._random: GlobalRandomState | None = None  # the global generators, as the sampler left them
        self._drawn: deque[list[Any]] = deque()  # and not yet consumed

    def seek(self, epoch: int, position: int, key: int) -> None:
        """Go to the batch at `position`. `key` seeds this rank's epoch."""
        if (epoch, position) != (self._epoch, self._consumed):
            self._restart(epoch, position, self._at_start if epoch == self._epoch else None, None)
        self._key = key

    def has_more(self) -> bool:
        return bool(self._drawn) or self._draw()

    def consume(self) -> int:
        """Count the first batch as used, and return the position after it."""
        self._checksum = _extended(self._checksum or 0, self._drawn.popleft())
        self._consumed += 1
        return self._consumed

    def __iter__(self) -> Iterator[list[Sample]]:
        for number in count(self._consumed):
            if number - self._consumed == len(self._drawn) and not self._draw():
                return
            indices = self._drawn[number - self._consumed]
            seeds = augmentation_seeds(np.arange(len(indices), dtype=np.uint64), digest(self._key, number))
            yield list(zip(indices, seeds, strict=True))

    def state_dict(self) -> dict[str, Any]:
        attributes = self._state.get() if self._at_start is None else self._at_start
        return {"attributes": attributes, "checksum": self._checksum}

    def load_state_dict(self, state: Mapping[str, Any] | None, epoch: int, position: int) -> None:
        """Without a `state`, the sampler is taken as it is."""
        if state is None:
            self._restart(epoch, position, None, None)
        else:
            self._state.set(state["attributes"])
            self._restart(epoch, position, state["attributes"] if position else None, state["checksum"])

    def _restart(self, epoch: int, position: int, at_start: dict[str, Any] | None, checksum: int | None) -> None:
        self._epoch, self._consumed, self._at_start = epoch, position, at_start
        self._checksum = checksum if position else 0
        self._iterator = self._random = None
        self._drawn.clear()

    def _draw(self) -> bool:
        """Take one more batch from the sampler, if it has one."""
        with self._own_global_generators():
            # An iterator that has raised may look exhausted, so it is kept only after a success.
            iterator, self._iterator = self._iterator, None
            if iterator is None:
                iterator = self._replay()
            batch = next(iterator, None)
            if batch is not None:
                self._drawn.append(list(batch))
            self._iterator = iter(()) if batch is None else iterator
        return batch is not None

    def _replay(self) -> Iterator[Iterable[Any]]:
        """Begin the epoch, and pass over the batches that have been drawn before."""
        if self._at_start is None:
            self._at_start = self._state.get()
        else:
            self._state.set(self._at_start)
        seed_generators(self._key)
        for sampler in self._state.samplers.values():
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self._epoch)
        iterator, checksum = iter(self.batch_sampler), 0
        for batch in islice(iterator, self._consumed):
            checksum = _extended(checksum, batch)
        if self._checksum not in (None, checksum) and not self._draws_with_replacement():
            raise StateMismatchError(
                f"The sampler does not repeat the first {self._consumed} batches of epoch {self._epoch}, so the rest "
                "of the epoch would miss samples. Its settings have changed, or it draws from a generator that is "
                "neither global nor one of its attributes. To begin the epoch again, set loader.position = 0 after "
                "resume()."
            )
        self._checksum = checksum
        deque(islice(iterator, len(self._drawn)), maxlen=0)
        return iterator

    def _draws_with_replacement(self) -> bool:
        """Then no sample is owed to the epoch, and any continuation is as good as another."""
        return any(getattr(sampler, "replacement", None) is True for sampler in self._state.samplers.values())

    @contextmanager
    def _own_global_generators(self) -> Iterator[None]:
        """A sampler that draws from the global generators neither sees the training loop's numbers nor moves them."""
        with global_generators_kept():
            if self._random:
                self._random.restore()
            yield
            self._random = GlobalRandomState.current()


def _extended(checksum: int, batch: Iterable[Any]) -> int:
    return xxhash.xxh32_intdigest(repr(list(map(_plain, batch))).encode(), seed=checksum)


def _plain(index: Any) -> Any:
    """An index as a value whose text is the same in every process. Some are tuples, such as (index, image size)."""
    if isinstance(index, int | str):
        return index
    if isinstance(index, np.generic | np.ndarray | torch.Tensor):
        return index.tolist()
    return list(map(_plain, index)) if isinstance(index, list | tuple) else None
