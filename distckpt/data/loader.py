"""ResumableLoader: batches whose order and randomness follow from two counters, so that it resumes at once."""

import logging
import multiprocessing
import operator
from collections.abc import Generator, Iterable, Iterator, Mapping, Sized
from functools import partial
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate

from distckpt.data.order import Rest, Sample, digest
from distckpt.data.sampled import SampledOrder
from distckpt.data.skips import Skips
from distckpt.data.workers import Batches, start_worker, stop_signals_held
from distckpt.errors import CheckpointError, InvalidArgumentError, StateMismatchError
from distckpt.values.generators import global_generators_kept

logger = logging.getLogger("distckpt")
_KEYS = {"epoch", "position", "length", "shuffle", "seed"}
_SAMPLER_KEYS = {"rank", "layout", "sampler"}
_SKIP = "Pass the loader's entry in resume(skip=[...]) to start the data afresh."


class ResumableLoader:
    """A loader over a map-style data set that shards by rank, shuffles each epoch and knows where the loop is.

    `for batch in loader` finishes the current epoch, and `epoch` advances when that iterator is exhausted. `position`
    counts the samples of this epoch that all ranks together have been handed. `batch_size` is per rank. `rank` and
    `world_size` are the data-parallel ones, by default the default process group's. Other options go to `DataLoader`.

    A `sampler` or `batch_sampler` gives this rank's indices, as it would to a `DataLoader`, in place of the loader's
    own shuffling and sharding. `position` then counts this rank's batches.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        *,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        **dataloader_options: Any,
    ) -> None:
        _check_arguments(dataset, rank, world_size, dataloader_options)
        _check_batching(batch_size, sampler, batch_sampler, dataloader_options)
        self.dataset = dataset
        self.batch_size = None if batch_size is None else int(batch_size)
        self.shuffle = bool(shuffle)
        self.seed = operator.index(seed)
        self.drop_last = bool(dataloader_options.pop("drop_last", False))
        self.epoch = 0
        self.position = 0
        self._length = len(dataset)
        self._shard = None if rank is None or world_size is None else (int(rank), int(world_size))
        if sampler is not None and self.batch_size:
            batch_sampler = BatchSampler(sampler, self.batch_size, self.drop_last)
        self._sampled = None if batch_sampler is None else SampledOrder(batch_sampler, dataset)
        self._sampler = _Sampler()
        self._stream: Iterator[Any] | None = None
        self._resumed_shuffle: dict[int, bool] = {}  # by epoch: one that has begun must end in the same order
        self._used = False  # since it was made or loaded
        self._skips = Skips()
        self._has_left_epoch = False  # by a skip, since the last batch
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
        if self._sampled is None:
            return len(self._rest(0).starts())
        with global_generators_kept():  # some samplers count their batches by drawing them
            return len(cast(Sized, self._sampled.batch_sampler))

    def __iter__(self) -> Iterator[Any]:
        if self._used and self.position:  # Lightning takes `len(loader)` batches and never reaches the end
            self.roll_over()
        self._used = True
        try:
            while (rest := self._remaining()).has_more():
                if self._stream is None:
                    self._stream = self._open(rest)
                batch = next(self._stream)
                self.position, self._has_left_epoch = rest.consume(), False
                self._skips.count_batch()
                yield batch
                if self._has_left_epoch:
                    return
            self.roll_over()
        finally:
            self._stream = None

    def skip(self, batches: int) -> None:
        """Pass over the next batches without loading them, also into later epochs. Call it on every rank.

        A call between `resume` and the first batch counts once: after a restart, the same call does nothing.
        """
        if isinstance(batches, bool) or not isinstance(batches, int | np.integer) or batches < 0:
            raise InvalidArgumentError(f"skip takes a number of batches, 0 or more, not {batches!r}.")
        if not batches:
            return
        if not self._skips.is_due(int(batches)):
            if self._place()[0] == 0:
                logger.warning("Not skipping %d batches again: the run did so before this restart", batches)
            return
        if self._place()[0] == 0:
            logger.info("Skipping %d batches from position %d of epoch %d", batches, self.position, self.epoch)
        epoch, self._stream = self.epoch, None
        for _ in range(batches):
            self.roll_over()
            if not (rest := self._remaining()).has_more():
                raise CheckpointError(f"Epoch {self.epoch} has no batch to skip.")
            self.position = rest.consume()
        self._has_left_epoch |= self.epoch != epoch

    def was_rolled_back(self) -> None:
        """The manager calls this. The script's `skip` then counts anew."""
        self._skips.forget()

    def roll_over(self) -> None:
        """Go on to the next epoch, if the last batch of this one has been handed out."""
        if not self._remaining().has_more():
            self.epoch, self.position = self.epoch + 1, 0

    def state_dict(self) -> dict[str, Any]:
        """Without a sampler: plain values, the same on every rank and for every world size."""
        order = {"length": self._length, "shuffle": self._shuffles(), "seed": self.seed}
        state: dict[str, Any] = {"epoch": self.epoch, "position": self.position, **order}
        if self._sampled is not None:
            self._remaining()
            state |= {"rank": self._place()[0], "layout": self._layout(), "sampler": self._sampled.state_dict()}
        if skips := self._skips.state_dict():
            state["skips"] = skips
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if set(state) - {"skips"} not in (_KEYS, _KEYS | _SAMPLER_KEYS):
            raise StateMismatchError(f"The saved state, with keys {list(state)}, is not a ResumableLoader's. {_SKIP}")
        if ("sampler" in state) != (self._sampled is not None):
            then, now = ("a", "none") if self._sampled is None else ("no", "one")
            raise StateMismatchError(f"The loader had {then} sampler when it was saved and has {now} now. {_SKIP}")
        if state["length"] != self._length:
            raise StateMismatchError(
                f"The data set had {state['length']} samples when it was saved and has {self._length} now. {_SKIP}"
            )
        if self._skips.would_be_undone_by(state.get("skips", {})):
            raise StateMismatchError("The saved position would undo loader.skip(): call that after resume().")
        if self._sampled is not None:
            self._sampled.load_state_dict(self._own_sampler_state(state), state["epoch"], state["position"])
        self.epoch, self.position = state["epoch"], state["position"]
        self._resumed_shuffle = {self.epoch: bool(state["shuffle"])} if self.position else {}
        self.use_seed(state["seed"])
        self._skips.load_state_dict(state.get("skips", {}))
        self._has_left_epoch = False
        self._used, self._stream = False, None  # what was prefetched belongs to the old position

    def turn(self) -> int | None:
        """This rank's place among those that take turns at one shuffled order. None if it shares no such order."""
        rank, world_size = self._place()
        return rank if self._sampled is None and world_size > 1 and (self.shuffle or self._shuffles()) else None

    def use_seed(self, seed: int) -> None:
        """In place of the script's, which may be drawn anew at each start or for each rank."""
        if seed != self.seed:
            logger.info("The loader uses the run's seed %d, not %d", seed, self.seed)
            self.seed, self._stream = seed, None

    def _shuffles(self) -> bool:
        return self._resumed_shuffle.get(self.epoch, self.shuffle)

    def _own_sampler_state(self, state: Mapping[str, Any]) -> Any:
        """None if it is another rank's: after a change of world size, or where a framework saves only rank 0's."""
        saved, now = state["layout"], self._layout()
        if saved != now and state["position"]:
            changes = " and ".join(f"{key} was {saved[key]} and is {now[key]}" for key in now if saved[key] != now[key])
            raise StateMismatchError(
                f"A loader with a sampler can resume in mid-epoch only on the same layout, but {changes}. To begin the "
                f"epoch again, pass the loader's entry in resume(skip=[...]) and set loader.epoch = {state['epoch']}."
            )
        if (state["rank"], saved["world_size"]) == (self._place()[0], now["world_size"]):
            return state["sampler"]
        if names := list(state["sampler"]["attributes"]):
            logger.warning("The loader's saved state is another rank's, so %s of its sampler start afresh", names)
        return None

    def _place(self) -> tuple[int, int]:
        """The rank and the world size."""
        distributed = dist.is_available() and dist.is_initialized()  # a loader may be built before the process group
        return self._shard or ((dist.get_rank(), dist.get_world_size()) if distributed else (0, 1))

    def _layout(self) -> dict[str, int | None]:
        assert self._sampled is not None
        return {"world_size": self._place()[1], "batch_size": getattr(self._sampled.batch_sampler, "batch_size", None)}

    def _remaining(self) -> Rest | SampledOrder:
        if self._sampled is None:
            return self._rest(self.position)
        self._sampled.seek(self.epoch, self.position, digest(self.seed, self.epoch, self._place()[0]))
        return self._sampled

    def _rest(self, position: int) -> Rest:
        assert self.batch_size is not None
        key = digest(self.seed, self.epoch)
        return Rest(key, self._shuffles(), self._length, position, self.batch_size, self.drop_last, *self._place())

    def _open(self, rest: Iterable[list[Sample]]) -> Iterator[Any]:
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


def _check_batching(batch_size: object, sampler: object, batch_sampler: object, options: Mapping[str, Any]) -> None:
    if batch_sampler is None:
        if not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise CheckpointError(f"batch_size must be a positive integer, not {batch_size!r}.")
    elif batch_size not in (None, 1) or sampler is not None or options.get("drop_last"):
        raise CheckpointError("A batch_sampler makes the batches: give no batch_size, sampler or drop_last with it.")
    for given in (sampler, batch_sampler):
        if given is not None and (isinstance(given, Generator) or not isinstance(given, Iterable)):
            raise CheckpointError(
                f"A sampler is iterated anew in each epoch, which a {type(given).__name__} cannot be."
            )


def _check_arguments(dataset: Any, rank: int | None, world_size: int | None, options: Mapping[str, Any]) -> None:
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise CheckpointError(
            f"ResumableLoader needs a map-style data set, not a {type(dataset).__name__}. "
            "For a stream, use torchdata's StatefulDataLoader."
        )
    if "generator" in options:
        raise CheckpointError("ResumableLoader takes no generator: give a `seed`, or a sampler with that generator.")
    if not options.get("in_order", True):
        raise CheckpointError("With in_order=False the position in the epoch is unknown. Leave it out.")
    if len(dataset) == 0:
        raise CheckpointError("The data set is empty: ResumableLoader needs at least one sample.")
    if (rank, world_size) != (None, None) and (rank is None or world_size is None or not 0 <= rank < world_size):
        raise CheckpointError(f"Give both rank and world_size, with 0 <= rank < world_size: {rank=}, {world_size=}.")


class _Sampler:
    """A DataLoader keeps one sampler for life; this one is pointed at each epoch in turn."""

    rest: Iterable[list[Sample]]

    def __iter__(self) -> Iterator[list[Sample]]:
        return iter(self.rest)


def _unchanged(batch: Any) -> Any:
    return batch
