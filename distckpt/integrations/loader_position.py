"""Where a loop is in a DataLoader that someone else has built, such as one that accelerate has prepared."""

import logging
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from accelerate import skip_first_batches
from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, SeedableRandomSampler
from torch.utils.data import DataLoader, Dataset, IterableDataset

from distckpt.data.sampler_state import SamplerState
from distckpt.data.workers import GlobalRandomState, global_generators_kept, start_shielded_worker
from distckpt.errors import StateMismatchError

log = logging.getLogger("distckpt")
_POSITION = "_distckpt_position"  # the loader's attribute


@dataclass
class _Pass:
    """One iteration over the loader."""

    epoch: int | None  # by accelerate's count; None for a plain DataLoader
    sampler: dict[str, Any]  # as the pass began
    at_start: GlobalRandomState
    before_last: GlobalRandomState  # before the last batch was asked for
    had_workers: bool  # persistent ones, from an earlier pass
    consumed: int = 0


class LoaderPosition:
    """A state entry for one loader. It belongs to the thread that iterates over the loader.

    A pass draws its order from the sampler's generator or from the global ones, and accelerate loads one batch ahead
    of the loop. So a resume replays the pass: it begins from the generators' saved states, passes over the batches
    that were used, and asks for the last of them again under the random state that held then. That is collective
    where iterating over the loader is.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._base = base = _base_of(loader)
        self._iterate = type(loader).__iter__
        batches = base.batch_sampler
        if isinstance(batches, BatchSamplerShard):  # which a run on one process lacks
            batches = batches.batch_sampler
        holder = SimpleNamespace(generator=base.generator, sampler=base.sampler, batch_sampler=batches)
        self._sampler = SamplerState(holder, base.dataset)
        self._pass: _Pass | None = None
        self._must_replay = False
        # Persistent ones, in this process or in the saved run.
        self._has_workers: bool = base.persistent_workers and not _lacks_persistent_workers(base)
        if getattr(base, "_initial_iter_for_state_dict", False):
            iter(base)  # torchdata holds an iterator ready for the first pass, with seeds that no resume could repeat

    @staticmethod
    def of(loader: Any) -> "LoaderPosition":
        """The loader's one position. From the first call on, every `for batch in loader` is followed."""
        if _POSITION not in vars(loader):
            vars(loader)[_POSITION] = LoaderPosition(loader)
            shield_workers(loader)
            followed = type(type(loader).__name__, (type(loader),), {"__iter__": _follow})
            vars(object)["__class__"].__set__(loader, followed)  # accelerate hides `__class__` behind a property
        position: LoaderPosition = vars(loader)[_POSITION]
        return position

    @property
    def is_in_pass(self) -> bool:
        return self._pass is not None

    def begin_at(self, epoch: int, consumed: int) -> None:
        """For a position that was not saved: the next pass skips that many batches."""
        self._set_epoch(epoch)
        self._pass, self._must_replay = replace(self._new_pass(), consumed=consumed), True

    def end_pass(self) -> None:
        """For a loop that has left its iterator unfinished."""
        self._pass, self._must_replay = None, False

    def state_dict(self) -> dict[str, Any]:
        current = self._pass or self._new_pass()
        return {
            "epoch": current.epoch,
            "consumed": current.consumed,
            "layout": self._layout(),
            "had_workers": current.had_workers,
            "sampler": current.sampler,
            "seeds": {path: sampler.initial_seed for path, sampler in self._seedable_samplers().items()},
            "at_start": current.at_start.as_values(),
            "before_last": current.before_last.as_values(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        consumed = self._converted(state["consumed"], state["layout"])
        self._sampler.set(state["sampler"])
        for path, sampler in self._seedable_samplers().items():
            sampler.initial_seed = state["seeds"].get(path, sampler.initial_seed)
        if state["epoch"] is not None:
            self._set_epoch(state["epoch"])
        self._has_workers = state["had_workers"]
        self.end_pass()
        if consumed:
            at_start, before_last = (GlobalRandomState.from_values(state[key]) for key in ("at_start", "before_last"))
            self._pass = replace(self._new_pass(), at_start=at_start, before_last=before_last, consumed=consumed)
            self._must_replay = True

    def batches(self) -> Iterator[Any]:
        if self._must_replay and self._pass and self._pass.epoch != self._epoch():  # the loop has called `set_epoch`
            self.end_pass()
        self._start_persistent_workers(self._base)
        if self._must_replay and self._pass:
            current, self._must_replay = self._pass, False
            iterator = self._replay(current)
        else:
            current = self._pass = self._new_pass()
            iterator = self._iterate(self._loader)
        self._has_workers = self._base.persistent_workers
        try:
            before = current.at_start if current.consumed == 0 else GlobalRandomState.current()
            for batch in iterator:
                current.before_last, current.consumed = before, current.consumed + 1
                yield batch
                before = GlobalRandomState.current()
            if current.epoch is not None and self._epoch() == current.epoch:  # a stand-in has finished the pass
                self._loader.iteration += 1
        finally:
            if self._pass is current:
                self._pass = None

    def _replay(self, saved: _Pass) -> Iterator[Any]:
        """An iterator in the state in which the saved one was. The global generators are left as they are."""
        with global_generators_kept():
            skipped = max(0, saved.consumed - 2) if self._can_skip_unloaded(saved) else 0
            if skipped:
                stand_in = skip_first_batches(self._loader, skipped)
                self._start_persistent_workers(_base_of(stand_in))
            saved.at_start.restore()
            iterator: Iterator[Any] = iter(stand_in) if skipped else self._iterate(self._loader)
            for number in range(skipped, saved.consumed):
                if 0 < number == saved.consumed - 1:
                    saved.before_last.restore()
                next(iterator, None)
        return iterator

    def _can_skip_unloaded(self, saved: _Pass) -> bool:
        """A worker's random numbers run on from batch to batch, so only loading the used ones again gets them back."""
        if isinstance(self._base.dataset, IterableDataset) or isinstance(self._loader, DataLoaderDispatcher):
            return False
        if not self._base.num_workers or not _workers_draw_random_numbers(self._base):
            return True
        if saved.had_workers:
            log.warning("The loader's persistent workers draw random numbers, which will differ from the saved run's")
            return True
        log.warning(
            "The loader's workers draw random numbers. To continue exactly, it loads %d batches again", saved.consumed
        )
        return False

    def _start_persistent_workers(self, base: Any) -> None:
        """Workers fetch ahead as soon as they start, which must not count as a use of the sampler."""
        if self._has_workers and _lacks_persistent_workers(base):
            sampler = self._sampler.get()
            start_persistent_workers(base)
            self._sampler.set(sampler)
            if (epoch := self._epoch()) is not None:
                self._set_epoch(epoch)

    def _converted(self, consumed: int, saved: Mapping[str, int | None]) -> int:
        """The position on this layout that is nearest to the saved one, and skips no sample."""
        now = self._layout()
        if not consumed or saved == now:
            return consumed
        old_size, size = saved["batch_size"], now["batch_size"]
        if saved["samples"] != now["samples"] or not old_size or not size:
            raise StateMismatchError(
                f"The loader was saved in mid-epoch with {dict(saved)}, and now has {now}. "
                "Pass its entry in resume(skip=[...]) to start the data afresh."
            )
        log.warning("A batch of all ranks had %d samples and now has %d: a few samples may come twice", old_size, size)
        return consumed * old_size // size

    def _layout(self) -> dict[str, int | None]:
        base = self._base
        size = getattr(base.batch_sampler, "batch_size", None)
        if size and isinstance(base.batch_sampler, BatchSamplerShard) and not base.batch_sampler.split_batches:
            size *= base.batch_sampler.num_processes
        elif size and isinstance(self._loader, DataLoaderDispatcher) and not self._loader.split_batches:
            size *= self._loader.state.num_processes
        return {"samples": None if isinstance(base.dataset, IterableDataset) else len(base.dataset), "batch_size": size}

    def _new_pass(self) -> _Pass:
        now = GlobalRandomState.current()
        return _Pass(self._epoch(), self._sampler.get(), now, now, self._has_workers)

    def _epoch(self) -> int | None:
        return getattr(self._loader, "iteration", None)

    def _set_epoch(self, epoch: int) -> None:
        if self._epoch() is not None:
            self._loader.set_epoch(epoch)

    def _seedable_samplers(self) -> dict[str, Any]:
        """Their seed is torch's when the loader was prepared, so in an unseeded script it differs at each start."""
        samplers = self._sampler.samplers
        return {path: sampler for path, sampler in samplers.items() if isinstance(sampler, SeedableRandomSampler)}


def shield_workers(loader: Any) -> None:
    """Have the loader's workers outlast a SIGTERM for the whole job, so that the job can still save."""
    base = _base_of(loader)
    if isinstance(base, DataLoader) and getattr(base.worker_init_fn, "func", None) is not start_shielded_worker:
        base.worker_init_fn = partial(start_shielded_worker, base.worker_init_fn)


def start_persistent_workers(loader: Any) -> None:
    """For a loader that the saved run had used: only its first pass draws a seed for the workers."""
    if _lacks_persistent_workers(base := _base_of(loader)):
        with global_generators_kept():
            iter(base)


def _lacks_persistent_workers(base: Any) -> bool:
    return isinstance(base, DataLoader) and base.persistent_workers and base._iterator is None


def _base_of(loader: Any) -> Any:
    """The torch DataLoader inside a prepared one."""
    return getattr(loader, "base_dataloader", loader)


def _follow(loader: Any) -> Iterator[Any]:
    return LoaderPosition.of(loader).batches()


def _workers_draw_random_numbers(base: Any) -> bool:
    """Asked in a worker, since some data sets must not be touched before the fork."""
    probe = DataLoader(
        _RandomnessProbe(base.dataset, base.collate_fn, base.batch_sampler is not None),
        batch_size=None,
        sampler=[0],
        num_workers=1,
        worker_init_fn=base.worker_init_fn,
        multiprocessing_context=base.multiprocessing_context,
    )
    return any(list(probe))


@dataclass(frozen=True, eq=False)
class _RandomnessProbe(Dataset[bool]):
    """Its item says whether loading a sample has moved a global generator."""

    dataset: Any
    collate: Any
    is_batched: bool

    def __getitem__(self, index: int) -> bool:
        with global_generators_kept():
            expected = _next_random_numbers()
        self.collate([self.dataset[index]] if self.is_batched else self.dataset[index])
        return _next_random_numbers() != expected


def _next_random_numbers() -> tuple[float, ...]:
    return torch.rand((), dtype=torch.float64).item(), np.random.random(), random.random()
