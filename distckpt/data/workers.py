"""What runs in a loader's workers: batches made under fixed seeds, by processes that outlast a stop signal."""

import multiprocessing
import multiprocessing.resource_tracker
import os
import random
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, get_worker_info

from distckpt.data.order import Sample
from distckpt.values.generators import global_generators_kept

_STOP_SIGNALS = {signal.SIGTERM, signal.SIGUSR1}


@dataclass(frozen=True, eq=False)
class Batches(Dataset[Any]):
    """Makes a batch under its samples' seeds, in whichever process, and leaves the global generators as they were."""

    dataset: Any
    collate: Callable[[Any], Any]

    def __getitem__(self, samples: list[Sample]) -> Any:
        with global_generators_kept():
            return self.collate(self._fetch(samples))

    def _fetch(self, samples: list[Sample]) -> Any:
        if getattr(self.dataset, "__getitems__", None):
            seed_generators(samples[0][1])
            return self.dataset.__getitems__([index for index, _ in samples])
        items = []
        for index, seed in samples:
            seed_generators(seed)
            items.append(self.dataset[index])
        return items


def seed_generators(seed: int) -> None:
    # Torch and NumPy get different halves: from one seed they would make the same stream.
    torch.default_generator.manual_seed(seed & 0xFFFFFFFF)
    np.random.seed(seed >> 32)
    random.seed(seed)


@contextmanager
def stop_signals_held(start_method: str | None) -> Iterator[None]:
    """Workers inherit the signal mask, so those started here are safe from their first instant."""
    if start_method == "spawn":
        multiprocessing.resource_tracker.ensure_running()  # starting it later would unblock SIGTERM
    # A fork server would hand the mask on to all of its children, not only ours.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, () if start_method == "forkserver" else _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def start_worker(worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    """For a loader over `Batches`."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)  # user code expects its own data set there
    start_shielded_worker(worker_init_fn, worker_id)


def start_shielded_worker(worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    """A launcher's SIGTERM would end the worker, and torch would then raise before the job has saved."""
    os.setpgrp()
    if hasattr(signal, "sigtimedwait"):
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        threading.Thread(target=_end_with_parent, daemon=True).start()
    else:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    if worker_init_fn is not None:
        worker_init_fn(worker_id)


def _end_with_parent() -> None:
    """Obey only the training process: SLURM signals every process of a job, whatever its process group."""
    parent: Any = multiprocessing.parent_process()
    started_by = os.getppid()
    # Forked siblings keep is_alive() true, and a fork server keeps getppid() the same.
    while parent.is_alive() and os.getppid() == started_by:
        received = signal.sigtimedwait({signal.SIGTERM}, 0.5)
        if received is not None and received.si_pid == parent.pid:
            break
    os._exit(0)
