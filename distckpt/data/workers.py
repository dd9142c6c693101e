"""What runs in a loader's workers: batches made under fixed seeds, by processes that outlast a stop signal."""

import multiprocessing
import multiprocessing.resource_tracker
import os
import random
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, get_worker_info

from distckpt.data.order import Sample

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


@dataclass(frozen=True, eq=False)
class GlobalRandomState:
    of_torch: torch.Tensor
    of_numpy: Any
    of_python: Any

    @staticmethod
    def current() -> "GlobalRandomState":
        return GlobalRandomState(torch.get_rng_state(), np.random.get_state(legacy=False), random.getstate())

    @staticmethod
    def from_values(values: Mapping[str, Any]) -> "GlobalRandomState":
        version, words, gauss = values["python"]
        return GlobalRandomState(values["torch"], values["numpy"], (version, tuple(words.tolist()), gauss))

    def as_values(self) -> dict[str, Any]:
        """For a checkpoint. Python's 625 numbers go as an array, or each rank would add them to the text."""
        version, words, gauss = self.of_python
        of_python = version, np.array(words, dtype=np.uint32), gauss
        return {"torch": self.of_torch, "numpy": self.of_numpy, "python": of_python}

    def restore(self) -> None:
        torch.set_rng_state(self.of_torch)
        np.random.set_state(self.of_numpy)
        random.setstate(self.of_python)


@contextmanager
def global_generators_kept() -> Iterator[None]:
    before = GlobalRandomState.current()
    try:
        yield
    finally:
        before.restore()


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
