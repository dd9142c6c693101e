"""The staging buffer: how much of it fits, and having it ready before the first save."""

import ctypes
import mmap
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import cast

import psutil
import torch

from distckpt.background import spawn
from distckpt.errors import CheckpointError
from distckpt.save import cuda
from distckpt.storage import aligned_buffer

SHARD_BYTES = 256 << 20
_SLAB_BYTES = SHARD_BYTES + (32 << 20)  # with the header; only the pages in use cost memory
_TOUCH_BYTES = 16 << 20
_CGROUP_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_", "mapped_file"
_CGROUP_V2 = "memory.max", "memory.current", "", "file_mapped"


def available_memory() -> int:
    """What the host can give, within the limits of this process's cgroup and those above it."""
    return min(psutil.virtual_memory().available, *_cgroup_headroom(), 2**62)


def _cgroup_headroom(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> Iterator[int]:
    with suppress(OSError):
        for _, controllers, path in (line.split(":", 2) for line in membership.read_text().splitlines()):
            if controllers and "memory" not in controllers.split(","):
                continue
            limit, usage, prefix, mapped = _CGROUP_V1 if controllers else _CGROUP_V2
            for level in (Path(path), *Path(path).parents):
                folder = root / ("memory" if controllers else "") / level.relative_to("/")
                with suppress(OSError, ValueError):  # no such level here, or a limit of "max"
                    stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                    idle, active, in_use = (
                        int(stat.get(prefix + name, 0)) for name in ("inactive_file", "active_file", mapped)
                    )
                    # A data set that is read again and again fills the limit with active pages, which also give way.
                    cache = idle + max(active - in_use, 0)
                    yield int((folder / limit).read_text()) - int((folder / usage).read_text()) + cache


def fits(needed: int, available: int) -> bool:
    """A quarter is left for training, which may not have reached its peak."""
    return needed <= 0.75 * available


def bounded_shard_bytes(available: int, ranks: int) -> int:
    """The size of the two shards that each of a host's `ranks` may hold, if all their shards do not fit."""
    return max(1 << 20, min(64 << 20, available // (8 * ranks)))


class Region:
    """Memory for one shard, laid out as its file will be."""

    def __init__(self, memory: memoryview, offset: int = 0) -> None:
        self.memory = memory
        self.offset = offset  # in its mapping
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(memory))


class Slab(Region):
    """A region of the staging buffer. Only its first `size` bytes cost memory."""

    def __init__(self) -> None:
        super().__init__(aligned_buffer(_SLAB_BYTES))
        self.size = 0  # in use
        self._locks = cuda.PageLocks(self.memory)

    def resize(self, size: int, device: torch.device | None) -> None:
        if size > _SLAB_BYTES:
            raise CheckpointError(f"a shard of {size} bytes does not fit its buffer: shorten the tensors' names")
        size += -size % mmap.PAGESIZE
        if size and device and 0 <= self._locks.nbytes - size <= 2 * _TOUCH_BYTES:
            return  # locking again would cost more than the spare bytes do
        self._locks.resize(size, device)
        if size < self.size:
            cast(mmap.mmap, self.memory.obj).madvise(mmap.MADV_DONTNEED, size, self.size - size)
        self.size = size

    def unlock(self) -> None:
        self._locks.resize(0, None)


class Buffer:
    """Slabs that are used again at every save, so that no save but the first pays for page faults."""

    def __init__(self) -> None:
        self.slabs: list[Slab] = []
        self._stop = threading.Event()
        self._preparing = spawn(lambda: None)

    @property
    def nbytes(self) -> int:
        return sum(slab.size for slab in self.slabs)

    def resize(self, sizes: Sequence[int], device: torch.device | None = None) -> None:
        self.slabs += [Slab() for _ in sizes[len(self.slabs) :]]
        for index, slab in enumerate(self.slabs):
            slab.resize(sizes[index] if index < len(sizes) else 0, device)
        del self.slabs[len(sizes) :]

    def close(self) -> None:
        """Each slab is freed with its last view, and not emptied: an abandoned writer may still be reading it."""
        self.stop_preparing()
        while self.slabs:
            self.slabs.pop().unlock()

    def prepare(self, nbytes: int, device: torch.device | None, ranks_here: int) -> None:
        """In the background, fault in this much, if the host has room for all its ranks to do so."""

        def run() -> None:
            if (2 * nbytes - self.nbytes) * ranks_here > available_memory():
                self.resize([])
            else:
                self._grow(nbytes, device)

        self.stop_preparing()
        self._stop.clear()
        self._preparing = spawn(run)

    def _grow(self, nbytes: int, device: torch.device | None) -> None:
        for index, at in enumerate(range(0, nbytes, SHARD_BYTES)):
            if index == len(self.slabs):
                self.slabs.append(Slab())
            slab, size = self.slabs[index], min(SHARD_BYTES, nbytes - at) + (1 << 20)
            while slab.size < size and not self._stop.is_set():
                ctypes.memset(slab.address + slab.size, 0, count := min(_TOUCH_BYTES, size - slab.size))
                slab.size += count
            if self._stop.is_set():
                return
            slab.resize(size, device)

    def stop_preparing(self) -> None:
        self._stop.set()
        self._preparing.exception()  # it is only a head start, so a failure changes nothing
