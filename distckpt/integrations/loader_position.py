"""Where a loop is in a DataLoader that accelerate has prepared."""

from collections.abc import Mapping
from typing import Any

from accelerate import skip_first_batches
from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, IterableDatasetShard, SeedableRandomSampler

from distckpt.extend import LoaderPosition


class PreparedPosition(LoaderPosition):
    """For a prepared loader, which wraps torch's, shards it and counts the epochs. A plain one will do too."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        if getattr(self.unwrap(loader), "_initial_iter_for_state_dict", False):
            # torchdata holds an iterator ready for the first pass, with seeds that no resume could repeat.
            iter(self.unwrap(loader))

    def state_dict(self) -> dict[str, Any]:
        seeds = {path: sampler.initial_seed for path, sampler in self._seedable_samplers().items()}
        return super().state_dict() | {"seeds": seeds}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        for path, sampler in self._seedable_samplers().items():
            sampler.initial_seed = state["seeds"].get(path, sampler.initial_seed)

    @staticmethod
    def unwrap(loader: Any) -> Any:
        return getattr(loader, "base_dataloader", loader)

    def unsharded(self) -> tuple[Any, Any]:
        batches = self.unwrap(self.loader).batch_sampler
        return dataset_of(self.loader), batches.batch_sampler if isinstance(batches, BatchSamplerShard) else batches

    def batch_size(self) -> int | None:
        size, batches = super().batch_size(), self.unwrap(self.loader).batch_sampler
        if size and isinstance(batches, BatchSamplerShard) and not batches.split_batches:
            size *= batches.num_processes
        elif size and isinstance(self.loader, DataLoaderDispatcher) and not self.loader.split_batches:
            size *= self.loader.state.num_processes
        return size

    def epoch(self) -> int | None:
        return getattr(self.loader, "iteration", None)

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)

    def count_pass(self) -> None:
        self.loader.iteration += 1

    def skipping(self, batches: int) -> Any:
        return None if isinstance(self.loader, DataLoaderDispatcher) else skip_first_batches(self.loader, batches)

    def _seedable_samplers(self) -> dict[str, Any]:
        """Their seed is torch's when the loader was prepared, so in an unseeded script it differs at each start."""
        return {path: each for path, each in self.samplers.items() if isinstance(each, SeedableRandomSampler)}


def dataset_of(loader: Any) -> Any:
    """The data set that the loader was made with, or None."""
    dataset = getattr(PreparedPosition.unwrap(loader), "dataset", None)
    return dataset.dataset if isinstance(dataset, IterableDatasetShard) else dataset
