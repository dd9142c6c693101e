"""Where a loop is in a DataLoader that someone else has built, such as one that accelerate has prepared."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

import xxhash
from torch.utils.data import DataLoader, IterableDataset

from distckpt.data.data_state import DataState
from distckpt.data.probe import workers_draw_random_numbers
from distckpt.data.sampler_state import SamplerState
from distckpt.data.workers import start_shielded_worker
from distckpt.errors import StateMismatchError
from distckpt.tensors.internals import has_started_workers
from distckpt.values.generators import GlobalRandomState, global_generators_kept

T = TypeVar("T", bound="LoaderPosition")
log = logging.getLogger("distckpt")
_POSITION = "_distckpt_position"  # the loader's attribute


@dataclass
class _Iteration:
    """One iteration over the loader."""

    epoch: int | None  # by the loader's count, if it keeps one
    sampler: dict[str, Any]  # as the pass began
    at_start: GlobalRandomState
    before_last: GlobalRandomState  # before the last batch was asked for
    had_workers: bool  # persistent ones, from an earlier pass
    data_at_start: dict[str, Any]
    orders: dict[str, Any]  # of a stream's lists, as the pass began
    data_before_last: dict[str, Any]
    consumed: int = 0
    was_moved: bool = False  # `consumed` is not what it was saved as
    before_first: GlobalRandomState | None = None  # a loop may draw between making the iterator and using it


class LoaderPosition:
    """A state entry for one loader. It belongs to the thread that iterates over the loader.

    A pass draws its order from the sampler's generator or from the global ones, and a wrapper may load one batch ahead
    of the loop. So a resume replays the pass: it begins from the generators' saved states, passes over the batches
    that were used, and asks for the last of them again under the random state that held then. The data set's own state
    is treated as the generators are. That is collective where iterating over the loader is.
    """

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.is_placed_by_loop = False  # on another layout, the loop will call `begin_at`
        self._base = base = self.unwrap(loader)
        self._iterate = type(loader).__iter__
        self._dataset, batches = self.unsharded()
        self._is_stream = isinstance(self._dataset, IterableDataset)
        holder = SimpleNamespace(generator=base.generator, sampler=base.sampler, batch_sampler=batches)
        self._sampler = SamplerState(holder, base.dataset)
        self.samplers = self._sampler.samplers
        self._data = DataState(self._dataset, base.collate_fn)
        self._pass: _Iteration | None = None
        self._must_replay = False
        # Persistent ones, in this process or in the saved run.
        self._has_workers: bool = base.persistent_workers and not _lacks_persistent_workers(base)

    @classmethod
    def of(cls: type[T], loader: Any) -> T:
        """The loader's one position. From the first call on, every `for batch in loader` is followed."""
        if _POSITION not in vars(loader):
            vars(loader)[_POSITION] = cls(loader)
            cls.prepare_workers(loader)
            followed = type(type(loader).__name__, (type(loader),), {"__iter__": _follow})
            vars(object)["__class__"].__set__(loader, followed)  # a wrapper may hide `__class__` behind a property
        position: T = vars(loader)[_POSITION]
        return position

    @classmethod
    def prepare_workers(cls, loader: Any, *, was_used: bool = False) -> None:
        """Have a loader's workers outlast a SIGTERM for the whole job, so that the job can still save.

        If the saved run had used the loader, persistent workers start now: only a first pass draws a seed for them.
        """
        base = cls.unwrap(loader)
        if isinstance(base, DataLoader) and getattr(base.worker_init_fn, "func", None) is not start_shielded_worker:
            base.worker_init_fn = partial(start_shielded_worker, base.worker_init_fn)
        if was_used and _lacks_persistent_workers(base):
            with global_generators_kept():
                iter(base)

    # What a subclass overrides for a framework's wrapper

    @staticmethod
    def unwrap(loader: Any) -> Any:
        """The torch DataLoader inside."""
        return loader

    def unsharded(self) -> tuple[Any, Any]:
        """The data set and the batch sampler, as they were before the wrapper divided them among the ranks."""
        return self._base.dataset, self._base.batch_sampler

    def batch_size(self) -> int | None:
        """The samples by which one batch moves the position in the sampler's order."""
        return getattr(self._base.batch_sampler, "batch_size", None)

    def epoch(self) -> int | None:
        """The wrapper's count of passes. If it has none, `set_epoch` and `count_pass` are not called."""
        return None

    def set_epoch(self, epoch: int) -> None:
        raise NotImplementedError

    def count_pass(self) -> None:
        """For a pass that a loader from `skipping` has finished."""
        raise NotImplementedError

    def skipping(self, batches: int) -> Any:
        """A loader that passes over that many batches without loading them, or None."""
        return None

    # The position

    @property
    def is_in_pass(self) -> bool:
        return self._pass is not None

    def data_seeds(self) -> str:
        """A digest of the states of the data set's and the collator's own generators."""
        return xxhash.xxh3_64_hexdigest(self._data.generators_as_text().encode())

    def begin_at(self, epoch: int, consumed: int) -> None:
        """For a position that was not saved, or on another layout: the next pass skips that many batches."""
        self._set_epoch(epoch)
        loaded = self._pass if self._pass and self._pass.epoch == self.epoch() else None
        self._pass, self._must_replay = replace(loaded or self._new_pass(), consumed=consumed), True
        self._pass.was_moved = True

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
            "at_start": current.at_start.as_values(),
            "before_first": (current.before_first or current.at_start).as_values(),
            "before_last": current.before_last.as_values(),
            "data": {
                "at_start": current.data_at_start,
                "orders": current.orders,
                "before_last": current.data_before_last,
                "now": self._data.get(),
            },
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        consumed = state["consumed"] if self.is_placed_by_loop else self._converted(state["consumed"], state["layout"])
        data = state.get("data") or defaultdict(dict)
        self._data.set(data["now"])
        self._data.set_orders(data["orders"])
        self._sampler.set(state["sampler"])
        if state["epoch"] is not None:
            self._set_epoch(state["epoch"])
        self._has_workers = state["had_workers"]
        self.end_pass()
        if consumed:
            at_start, before_last = (GlobalRandomState.from_values(state[key]) for key in ("at_start", "before_last"))
            self._pass = replace(
                self._new_pass(),
                at_start=at_start,
                before_first=GlobalRandomState.from_values(state["before_first"]) if "before_first" in state else None,
                before_last=before_last,
                data_at_start=data["at_start"],
                data_before_last=data["before_last"],
                consumed=consumed,
                was_moved=state["layout"] != self._layout(),
            )
            self._must_replay = True

    def batches(self) -> Iterator[Any]:
        yield from self.begin_pass()

    def begin_pass(self) -> Iterator[Any]:
        """In place of `iter(loader)`, for a loop that does not go through `of`."""
        if self._must_replay and self._pass and self._pass.epoch != self.epoch():  # the loop has called `set_epoch`
            self.end_pass()
        self._start_persistent_workers(self._base)
        if self._must_replay and self._pass:
            current, self._must_replay = self._pass, False
            iterator = self._replay(current)
        else:
            current = self._pass = self._new_pass()
            iterator = self._iterate(self.loader)
        self._has_workers = self._base.persistent_workers
        return self._counted(current, iterator)

    def _counted(self, current: _Iteration, iterator: Iterator[Any]) -> Iterator[Any]:
        try:
            before = GlobalRandomState.current()
            if current.consumed == 0:
                current.before_first = before
            data = self._data.get()
            for batch in iterator:
                current.before_last, current.data_before_last = before, data
                current.consumed += 1
                yield batch
                before = GlobalRandomState.current()
                if not self._base.num_workers:  # which have their own copies of the data set
                    data = self._data.get()
            if current.epoch is not None and self.epoch() == current.epoch:  # a stand-in has finished the pass
                self.count_pass()
        finally:
            if self._pass is current:
                self._pass = None

    def _replay(self, saved: _Iteration) -> Iterator[Any]:
        """An iterator in the state in which the saved one was. Generators are left as they are."""
        data_now = self._data.get()
        # In the middle of a stream, the state of another place would change the order.
        sets_data = not (self._is_stream and saved.was_moved)
        with global_generators_kept():
            skipped = saved.consumed - 2
            stand_in = self.skipping(skipped) if self._can_skip_unloaded(saved) and skipped > 0 else None
            if stand_in is not None:
                self._start_persistent_workers(self.unwrap(stand_in))
            saved.at_start.restore()
            self._data.set(saved.data_at_start)
            iterator: Iterator[Any] = self._iterate(self.loader) if stand_in is None else iter(stand_in)
            saved.before_first = saved.before_first or GlobalRandomState.current()
            saved.before_first.restore()
            for number in range(0 if stand_in is None else skipped, saved.consumed):
                if 0 < number == saved.consumed - 1:
                    saved.before_last.restore()
                    if sets_data:
                        self._data.set(saved.data_before_last)
                next(iterator, None)
        if sets_data:
            self._data.set(data_now)
        return iterator

    def _can_skip_unloaded(self, saved: _Iteration) -> bool:
        """A worker's random numbers run on from batch to batch, so only loading the used ones again gets them back."""
        if self._is_stream:
            return False
        if not self._base.num_workers or not workers_draw_random_numbers(self._base):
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
            passes = self.epoch() if self._is_stream else None  # a worker's copy of a stream may count them
            with global_generators_kept():
                for _ in range(passes or 1):
                    iter(base)
            self._sampler.set(sampler)
            if (epoch := self.epoch()) is not None:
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
        return {"samples": None if self._is_stream else len(self._dataset), "batch_size": self.batch_size()}

    def _new_pass(self) -> _Iteration:
        now, data, orders = GlobalRandomState.current(), self._data.get(), self._data.get_orders()
        return _Iteration(self.epoch(), self._sampler.get(), now, now, self._has_workers, data, orders, data)

    def _set_epoch(self, epoch: int) -> None:
        if self.epoch() is not None:
            self.set_epoch(epoch)


def _lacks_persistent_workers(base: Any) -> bool:
    return isinstance(base, DataLoader) and base.persistent_workers and not has_started_workers(base)


def _follow(loader: Any) -> Iterator[Any]:
    return LoaderPosition.of(loader).batches()
