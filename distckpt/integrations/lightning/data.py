"""The place in the training data, for whatever loaders Lightning is given."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import islice
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities.data import sized_len
from torch.utils.data import ChainDataset, DataLoader, DistributedSampler, IterableDataset

from distckpt import ResumableLoader, StateMismatchError
from distckpt.extend import LoaderPosition
from distckpt.integrations import lightning_internals
from distckpt.integrations.lightning.generators import random_state, set_random_state

DATA = "data"  # the entry
# What a DataLoader needs, beside its data set and its batches, to load them as another does.
_LOADER_OPTIONS = (
    "collate_fn",
    "generator",
    "multiprocessing_context",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
)


class ReplayedLoader(LoaderPosition):
    """Stands in for a loader that has no state of its own, and leaves that loader as it is."""

    def __init__(self, loader: Any, replicas: int) -> None:
        super().__init__(loader)
        self._replicas = replicas

    def __iter__(self) -> Iterator[Any]:
        return self.begin_pass()

    def __len__(self) -> int:
        return len(self.loader)

    def state_dict(self) -> dict[str, Any]:
        seeds = {path: sampler.seed for path, sampler in self._distributed_samplers().items()}
        return super().state_dict() | {"seeds": seeds}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        for path, sampler in self._distributed_samplers().items():
            sampler.seed = state["seeds"].get(path, sampler.seed)

    @staticmethod
    def unwrap(loader: Any) -> Any:
        """Any other iterable counts as a stream."""
        return loader if isinstance(loader, DataLoader) else DataLoader(ChainDataset([]), batch_size=None)

    def batch_size(self) -> int | None:
        size = super().batch_size()
        if isinstance(self.unsharded()[0], IterableDataset):
            return size and size * self._replicas
        replicas = max((getattr(each, "num_replicas", 1) for each in self.samplers.values()), default=1)
        return (size or 1) * replicas

    def skipping(self, batches: int) -> Any:
        loader = self.loader
        if type(loader).__iter__ is not DataLoader.__iter__ or loader.batch_sampler is None:
            return None
        options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
        return DataLoader(loader.dataset, batch_sampler=_LaterBatches(loader.batch_sampler, batches), **options)

    def _distributed_samplers(self) -> dict[str, Any]:
        """Lightning gives them the seed of `seed_everything`, which a script may draw anew at each start."""
        return {path: each for path, each in self.samplers.items() if isinstance(each, DistributedSampler)}


class _LaterBatches:
    def __init__(self, batches: Iterable[list[Any]], skipped: int) -> None:
        self._batches, self._skipped = batches, skipped

    def __iter__(self) -> Iterator[list[Any]]:
        return islice(self._batches, self._skipped, None)


class _EndedPass:
    """For the iterator that Lightning makes at its start, where the saved run's had ended. It gives no batch."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __iter__(self) -> Iterator[Any]:
        if not isinstance(self._source, ReplayedLoader):
            iter(self._source)  # it takes up the loaded state, so that the next one begins a new pass
        return iter(())

    def __len__(self) -> int:
        return len(self._source)


class TrainingData:
    """Follows the training loaders of one `fit`. The methods that take `own` wrap the Trainer's stage of their name."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self._sources: list[Any] = []  # for each loader: itself if it has a state, else its ReplayedLoader
        self._saved: dict[str, Any] = {}  # until the loaders are made
        self._is_mid_epoch = False
        self._before_fetch: dict[str, Any] = {}
        self._making_iterator = ExitStack()

    def state_dict(self) -> dict[str, Any]:
        """Where Lightning has a batch in hand, it is the state from before that batch was fetched."""
        return self._before_fetch or self._state()

    def continue_from(self, saved: dict[str, Any], *, is_mid_epoch: bool) -> None:
        self._saved, self._is_mid_epoch = saved, is_mid_epoch

    def end_epoch(self) -> None:
        self._before_fetch = {}
        for source in self._sources:
            if isinstance(source, ReplayedLoader):
                source.end_pass()

    def set_up_data(self, own: Callable[[], None]) -> None:
        with self._making_iterator:
            own()
        saved, self._saved = self._saved, {}
        if saved and self._is_mid_epoch and self._sources:
            cycled = lightning_internals.cycled_loaders(self._trainer)
            cycled[:] = [now or then for now, then in zip(cycled, saved["cycled"], strict=False)] or cycled
            self._count_batches_anew(saved)

    def load_loaders(self, own: Callable[[], None]) -> None:
        own()
        loaders = lightning_internals.train_loaders(self._trainer)
        known = {id(each.loader): each for each in self._sources if isinstance(each, ReplayedLoader)}
        self._sources = [known[id(each)] if id(each) in known else self._source_for(each) for each in loaders]
        stand_ins = self._sources
        if self._saved:
            self._load(loaders, self._saved)
            stand_ins = [each if self._continues_pass(each) else _EndedPass(each) for each in self._sources]
        self._making_iterator.enter_context(lightning_internals.iterating_over(self._trainer, stand_ins))

    def begin_batches(self, own: Callable[[Any], None], fetcher: Any) -> None:
        with lightning_internals.iterating_over(self._trainer, self._sources):
            own(fetcher)

    def fetch(self, own: Callable[[], None]) -> None:
        if lightning_internals.fetches_ahead(self._trainer):
            self._before_fetch = copy.deepcopy(self._state()) | {"generators": random_state(self._trainer)}
        own()

    def set_up_validation(self, own: Callable[[], None]) -> None:
        own()
        for loader in lightning_internals.validation_loaders(self._trainer):
            LoaderPosition.prepare_workers(loader)

    def _source_for(self, loader: Any) -> Any:
        LoaderPosition.prepare_workers(loader)
        has_state = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        return loader if has_state else ReplayedLoader(loader, self._replicas())

    def _continues_pass(self, source: Any) -> bool:
        """In mid-epoch, one of several loaders may have run out."""
        return self._is_mid_epoch and (not isinstance(source, ReplayedLoader) or source.is_in_pass)

    def _replicas(self) -> int:
        """The number of ranks that read different data."""
        replicas: int = (self._trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
        return replicas

    def _state(self) -> dict[str, Any]:
        return {
            "replicas": self._replicas(),
            "lengths": list(map(sized_len, self._sources)),
            "kinds": list(map(_kind_of, self._sources)),
            "states": [source.state_dict() for source in self._sources],
            "cycled": list(lightning_internals.cycled_loaders(self._trainer)) if self._sources else [],
        }

    def _load(self, loaders: list[Any], saved: Mapping[str, Any]) -> None:
        kinds = list(map(_kind_of, self._sources))
        if kinds != saved["kinds"]:
            self._refuse_in_mid_epoch(f"the loaders were {saved['kinds']}, and now they are {kinds}")
            return
        for loader, source, state in zip(loaders, self._sources, saved["states"], strict=True):
            if _kind_of(source) == "StatefulDataLoader" and saved["replicas"] != self._replicas():
                self._refuse_in_mid_epoch(f"a StatefulDataLoader needs the {saved['replicas']} ranks that saved it")
                continue
            source.load_state_dict(state)
            if self._is_mid_epoch:
                lightning_internals.set_sampler_epoch(loader, self._trainer.current_epoch)
        if "generators" in saved:
            set_random_state(self._trainer, saved["generators"])

    def _refuse_in_mid_epoch(self, reason: str) -> None:
        if self._is_mid_epoch:
            raise StateMismatchError(
                f"The checkpoint is from mid-epoch, and {reason}. To start the data afresh, give DistckptCheckpoint "
                f"skip=[{DATA!r}] for one start"
            )

    def _count_batches_anew(self, saved: Mapping[str, Any]) -> None:
        """Lightning ends an epoch by its own count, which must follow another number of ranks or batch size."""
        trainer, lengths = self._trainer, list(map(sized_len, self._sources))
        counter = trainer.fit_loop.epoch_loop.batch_progress.current
        done = counter.completed
        if lengths != saved["lengths"] and None not in lengths:
            # The longest of several loaders decides, unless they were combined to end with the shortest.
            source = min(self._sources, key=lambda each: abs(len(each) - trainer.num_training_batches))
            if isinstance(source, ReplayedLoader):
                done = source.state_dict()["consumed"]
            elif isinstance(source, ResumableLoader) and source.batch_size:
                done = len(source) - _batches_left(source, source.batch_size * self._replicas())
        counter.reset()
        counter.increment_by(int(max(0, min(done, trainer.num_training_batches - 1))))


def _kind_of(source: object) -> str:
    return "DataLoader" if isinstance(source, ReplayedLoader) else type(source).__name__


def _batches_left(loader: ResumableLoader, samples_per_batch: int) -> int:
    whole, rest = divmod(len(loader.dataset) - loader.position, samples_per_batch)
    return whole + bool(rest and not loader.drop_last)
