"""A few samples of the training data, summed up so that a later start can tell whether it has the same data."""

import ctypes
import gc
import itertools
import json
import math
import mmap
import os
import random
import select
import signal
import stat
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import psutil
import torch
import xxhash
from torch.utils.data import IterableDataset

# Two of k folds differ in at least a k-th of their places, which so many even steps cannot miss.
_SAMPLES = 32
_SECONDS = 30
_MAX_DEPTH = 8
_MAX_COUNTER_BYTES = 1 << 20  # a larger block of shared memory holds samples
_MAP_FIXED = 0x10

# For each column: a digest of all but its floats, and for each sample the sum of those.
DataSample = dict[str, Any]


def sample_data(dataset: Any) -> DataSample:
    """The columns that are the same in two reads. It is empty for data that is random, too slow or unreadable here.

    A forked child does the reading, so that no generator, counter or file position of the data set moves.
    """
    reader, writer = os.pipe()
    try:
        child = os.fork()
    except OSError:  # a host that does not overcommit memory may refuse
        os.close(reader)
        os.close(writer)
        return {}
    if child == 0:
        try:
            gc.freeze()  # the parent's garbage is not the child's to free: it may hold CUDA tensors
            _detach_descriptors(but=writer)
            if sys.platform == "linux":
                _detach_shared_memory()
            torch.set_num_threads(1)
            first, second = _read(dataset), _read(dataset)
            steady = {name: column for name, column in first.items() if not _differ(column, second.get(name), 0)}
            with open(writer, "w") as pipe:
                pipe.write(json.dumps(steady) + "\n")
        finally:
            os._exit(0)  # a real fault of the data will be raised by the loader
    os.close(writer)
    try:
        line = _receive_line(reader)
    finally:
        os.close(reader)
        with suppress(ProcessLookupError, ChildProcessError):  # where SIGCHLD is ignored, it has left no zombie
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    return json.loads(line) if line else {}


def is_other_data(saved: DataSample, now: DataSample) -> bool:
    """Floats may differ a little: they may have been computed on other hardware."""
    return any(_differ(saved[name], now[name], 0.01) for name in saved.keys() & now.keys())


def _differ(first: Any, second: Any, tolerance: float) -> bool:
    if second is None or first["digest"] != second["digest"]:
        return True
    scale = max((abs(each) for each in first["sums"] if math.isfinite(each)), default=0)
    return not np.allclose(first["sums"], second["sums"], rtol=0, atol=tolerance * scale, equal_nan=True)


def _receive_line(reader: int) -> bytes | None:
    received, deadline = b"", time.monotonic() + _SECONDS
    poller = select.poll()
    poller.register(reader, select.POLLIN)
    while not received.endswith(b"\n"):
        if not poller.poll(max(0, deadline - time.monotonic()) * 1000) or not (more := os.read(reader, 65536)):
            return None
        received += more
    return received


def _detach_descriptors(but: int) -> None:
    """A child shares its parent's positions in files, and what it reads from a pipe or a socket is gone."""
    paths = {file.fd: file.path for file in psutil.Process().open_files()}
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - {1, 2, but}:
        with suppress(OSError):  # such as the listing's own, which is closed by now
            mode = os.fstat(descriptor).st_mode
            if not stat.S_ISDIR(mode):
                own = os.open(paths.get(descriptor, os.devnull), os.O_RDONLY)
                if descriptor in paths:
                    os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, descriptor)
                os.close(own)


def _detach_shared_memory() -> None:
    """A data set keeps there what its workers must agree on, such as the epoch. The child takes a copy of its own."""
    remap = ctypes.CDLL(None).mmap
    remap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    remap.restype = ctypes.c_void_p
    with open("/proc/self/maps", "rb") as maps:
        blocks = [line.split() for line in maps]
    for span, permissions, *_, path in (block[:6] for block in blocks):
        start, end = (int(address, 16) for address in span.split(b"-"))
        is_device = path.startswith(b"/dev/") and not path.startswith((b"/dev/shm/", b"/dev/zero"))
        if permissions == b"rw-s" and path.startswith(b"/") and not is_device and end - start <= _MAX_COUNTER_BYTES:
            content = ctypes.string_at(start, end - start)
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
            if remap(start, len(content), mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0) != start:
                raise MemoryError
            ctypes.memmove(start, content, len(content))


def _read(dataset: Any) -> DataSample:
    """Under fixed seeds, so that augmentation repeats, and as in the first epoch, which a second `train()` is past."""
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(0)
    torch.default_generator.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    if isinstance(dataset, IterableDataset):
        samples: Iterator[Any] = itertools.islice(dataset, _SAMPLES)
    else:
        places = np.linspace(0, len(dataset) - 1, min(len(dataset), _SAMPLES))
        samples = (dataset[round(place)] for place in places.tolist())
    digests: dict[str, Any] = defaultdict(xxhash.xxh3_64)
    sums: dict[str, list[float]] = defaultdict(list)
    for sample in samples:
        for name, value in _columns(sample).items():
            sums[name].append(_absorb(value, digests[name], 0))
            digests[name].update(b"|")
    return {name: {"digest": digests[name].hexdigest(), "sums": sums[name]} for name in sums}


def _columns(sample: Any) -> dict[str, Any]:
    if isinstance(sample, Mapping):  # webdataset's `__url__` says only where the data lies
        return {str(name): value for name, value in sample.items() if not str(name).startswith("__")}
    return {str(number): part for number, part in enumerate(sample)} if isinstance(sample, tuple) else {"": sample}


def _absorb(value: Any, digest: Any, depth: int) -> float:
    """Add what is exact to the digest, and return the sum of the floats."""
    if isinstance(value, torch.Tensor):
        value = (value.double() if value.is_floating_point() else value).to_dense().numpy(force=True)
    if hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        digest.update(repr(array.shape).encode())
        if array.dtype.kind == "f":
            return float(array.sum(dtype=np.float64))
        if array.dtype.kind in "biuSU":
            digest.update(array.tobytes())
    elif isinstance(value, float):
        return value
    elif isinstance(value, str | bytes | int):
        if isinstance(value, str) and os.path.isabs(value):  # each job may copy its data to another folder
            value = os.path.basename(value)
        digest.update(repr(value).encode(errors="replace") + b",")
    elif depth < _MAX_DEPTH and isinstance(value, Mapping | list | tuple):
        parts = [value[key] for key in sorted(value, key=str)] if isinstance(value, Mapping) else value
        return sum((_absorb(part, digest, depth + 1) for part in parts), 0.0)
    elif depth == 0 and hasattr(value, "__dict__"):  # a sample of the user's own class
        return _absorb(vars(value), digest, depth + 1)
    return 0.0
