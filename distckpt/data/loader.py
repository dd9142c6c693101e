"""ResumableLoader: batches whose order and randomness follow from two counters, so that it resumes at once."""

import logging
import multiprocessing
import operator
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, default_collate

from distckpt.data.order import Rest, Sample, digest
from distckpt.data.workers import Batches, start_worker, stop_signals_held
from distckpt.errors import CheckpointError, StateMismatchError

logger = logging.getLogger("distckpt")


class ResumableLoader:
    """A loader over a map-style data set that shards by rank, shuffles each epoch and knows where the loop is.

    `for batch in loader` finishes the current epoch, and `epoch` advances when that iterator is exhausted. `position`
    counts the samples of this epoch that all ranks together have been handed. `batch_size` is per rank. `rank` and
    `world_size` are the data-parallel ones, by default the default process group's. Other options go to `DataLoader`.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        **dataloader_options: Any,
    ) -> None:
        _check_arguments(dataset, batch_size, rank, world_size, dataloader_options)
        self.dataset = dataset
        self.batch_size = int(batch_size)
        self.shuffle = bool(shuffle)
        self.seed = operator.index(seed)
        self.drop_last = bool(dataloader_options.pop("drop_last", False))
        self.epoch = 0
        self.position = 0
        self._length = len(dataset)
        self._shard = None if rank is None or world_size is None else (int(rank), int(world_size))
        self._sampler = _Sampler()
        self._stream: Iterator[Any] | None = None
        self._used = False  # since it was made or loaded
        batches = Batches(dataset, dataloader_options.pop("collate_fn", None) or default_collate)
        worker_init_fn = partial(start_worker, dataloader_options.pop("worker_init_fn", None))
        self._loader = DataLoader(
            batches,
            batch_size=None,
            sampler=self._sampler,
            collate_fn=_unchanged,
            worker_init_fn=worker_init_fn,
            generator=torch.Generator(),  # without one, each iterator draws from the global generator
            **dataloader_options,
        )

    def __len__(self) -> int:
        """The number of batches in a whole epoch."""
        return len(self._rest(0).starts())

    def __iter__(self) -> Iterator[Any]:
        if self._used and self.position:  # Lightning takes `len(loader)` batches and never reaches the end
            self._roll_over()
        self._used = True
        try:
            while starts := (rest := self._rest(self.position)).starts():
                if self._stream is None:
                    self._stream = self._open(rest)
                batch = next(self._stream)
                self.position = min(self.position + starts.step, self._length)
                yield batch
            self._roll_over()
        finally:
            self._stream = None

    def _roll_over(self) -> None:
        if not self._rest(self.position).starts():
            self.epoch, self.position = self.epoch + 1, 0

    def state_dict(self) -> dict[str, int]:
        """Plain values, the same on every rank and for every world size."""
        order = {"length": self._length, "shuffle": self.shuffle, "seed": self.seed}
        return {"epoch": self.epoch, "position": self.position, **order}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        skip = "Pass the loader's entry in resume(skip=[...]) to start the data afresh."
        if set(state) != set(self.state_dict()):
            raise StateMismatchError(f"The saved state, with keys {list(state)}, is not a ResumableLoader's. {skip}")
        if state["length"] != self._length:
            raise StateMismatchError(
                f"The data set had {state['length']} samples when it was saved and has {self._length} now. {skip}"
            )
        for name in ("shuffle", "seed"):
            if state[name] != getattr(self, name):
                logger.warning("The loader keeps its saved %s=%s, not %s", name, state[name], getattr(self, name))
        self.epoch, self.position = state["epoch"], state["position"]
        self.shuffle, self.seed = bool(state["shuffle"]), state["seed"]
        self._used, self._stream = False, None  # what was prefetched belongs to the old position

    def _rest(self, position: int) -> Rest:
        distributed = dist.is_available() and dist.is_initialized()  # a loader may be built before the process group
        rank, world_size = self._shard or ((dist.get_rank(), dist.get_world_size()) if distributed else (0, 1))
        key = digest(self.seed, self.epoch)
        return Rest(key, self.shuffle, self._length, position, self.batch_size, self.drop_last, rank, world_size)

    def _open(self, rest: Rest) -> Iterator[Any]:
        if len(self.dataset) != self._length:
            raise CheckpointError(
                f"The data set had {self._length} samples when the loader was made and has {len(self.dataset)} now. "
                "Make a new ResumableLoader for the new data."
            )
        self._sampler.rest = rest
        if not self._loader.num_workers:
            return iter(self._loader)
        with stop_signals_held((self._loader.multiprocessing_context or multiprocessing).get_start_method()):
            return iter(self._loader)


def _check_arguments(
    dataset: Any, batch_size: int, rank: int | None, world_size: int | None, options: Mapping[str, Any]
) -> None:
    instead = "For an order of your own, put torchdata's StatefulDataLoader in distckpt.PerRank."
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise CheckpointError(f"ResumableLoader needs a map-style data set, not a {type(dataset).__name__}. {instead}")
    if refused := [name for name in ("sampler", "batch_sampler", "generator") if name in options]:
        raise CheckpointError(f"ResumableLoader orders the samples by `seed` and takes no {refused[0]}. {instead}")
    if not options.get("in_order", True):
        raise CheckpointError("With in_order=False the position in the epoch is unknown. Leave it out.")
    if not isinstance(batch_size, int | np.integer) or batch_size < 1:
        raise CheckpointError(f"batch_size must be a positive integer, not {batch_size!r}.")
    if len(dataset) == 0:
        raise CheckpointError("The data set is empty: ResumableLoader needs at least one sample.")
    if (rank, world_size) != (None, None) and (rank is None or world_size is None or not 0 <= rank < world_size):
        raise CheckpointError(f"Give both rank and world_size, with 0 <= rank < world_size: {rank=}, {world_size=}.")


class _Sampler:
    """A DataLoader keeps one sampler for life; this one is pointed at each epoch in turn."""

    rest: Rest

    def __iter__(self) -> Iterator[list[Sample]]:
        return iter(self.rest)


def _unchanged(batch: Any) -> Any:
    return batch
