"""Find out whether a loader's workers draw random numbers."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from distckpt.data.data_state import DataState
from distckpt.values.generators import global_generators_kept


def workers_draw_random_numbers(loader: DataLoader[Any]) -> bool:
    """Asked in a worker, since some data sets must not be touched before the fork."""
    probe = DataLoader(
        _RandomnessProbe(loader.dataset, loader.collate_fn, loader.batch_sampler is not None),
        batch_size=None,
        sampler=[0],
        num_workers=1,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )
    return any(list(probe))


@dataclass(frozen=True, eq=False)
class _RandomnessProbe(Dataset[bool]):
    """Its item says whether loading a sample has moved a global generator, or one of the data set's own."""

    dataset: Any
    collate: Any
    is_batched: bool

    def __getitem__(self, index: int) -> bool:
        with global_generators_kept():
            expected = _next_random_numbers()
        data = DataState(self.dataset, self.collate)
        own = data.generators_as_text()
        self.collate([self.dataset[index]] if self.is_batched else self.dataset[index])
        return _next_random_numbers() != expected or data.generators_as_text() != own


def _next_random_numbers() -> tuple[float, ...]:
    return torch.rand((), dtype=torch.float64).item(), np.random.random(), random.random()
