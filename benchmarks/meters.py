"""Time, CPU and memory of this rank with its child processes, and control of the page cache. Linux only."""

import gc
import mmap
import os
import time
from multiprocessing import active_children
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.distributed as dist


def now(device: torch.device) -> float:
    """The time at which the training stream has done all that it was asked to."""
    if device.type == "cuda":
        torch.cuda.current_stream().synchronize()
    return time.perf_counter()


def start_together(device: torch.device) -> float:
    now(device)
    dist.all_reduce(torch.zeros(1))
    return time.perf_counter()


def cpu_seconds() -> float:
    return time.process_time() + sum(sum(psutil.Process(child.pid).cpu_times()[:2]) for child in active_children())


def _status(pid: int, field: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:")), 0)


def wait_until_idle() -> None:
    """Let this process's background work end, as it would in the minutes before a real run's first save."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.1)
        if time.process_time() - before < 0.01:
            break


class Memory:
    """The peak since construction, from the kernel's high-water mark, so that no short spike is missed."""

    def __init__(self, device: torch.device) -> None:
        gc.collect()
        self.device = device
        self._forget_peak()
        self.start = self.peak = self._peak()
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            self.device_start = torch.cuda.memory_allocated()

    def warm(self, size: int) -> None:
        """Touch and free `size` bytes that a contender is about to allocate, without counting them.

        A virtual machine may hand its free pages back to its host, which makes their next use up to a hundred times
        slower. That would be charged, at random, to whichever contender allocates the most.
        """
        size = min(size, psutil.virtual_memory().available // (2 * int(os.environ["LOCAL_WORLD_SIZE"])))
        if size:
            self.peak = max(self.peak, self._peak())
            with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as memory:
                memory.madvise(mmap.MADV_HUGEPAGE)
                np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE] = 1
            self._forget_peak()

    def extra(self, name: str, optimizer_bytes: int) -> dict[str, list[float]]:
        """The growth beyond the optimizer's state."""
        host = max(self.peak, self._peak()) - self.start
        host += sum(_status(child.pid, "RssAnon") for child in active_children())
        if self.device.type != "cuda":
            return {f"{name}_memory": [host - optimizer_bytes]}
        on_device = torch.cuda.max_memory_allocated() - self.device_start - optimizer_bytes
        return {f"{name}_memory": [host], f"{name}_device_memory": [on_device]}

    def _peak(self) -> int:
        return _status(os.getpid(), "VmHWM") - _status(os.getpid(), "RssFile")  # less the shared libraries

    def _forget_peak(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")


def files(folder: str) -> list[Path]:
    return [path for path in Path(folder).rglob("*") if path.is_file()]


def evict(folder: str) -> None:
    """Drop the folder's files from the page cache."""
    os.sync()
    for path in files(folder):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
