"""The only parts of staging that are CUDA's own: page-locking, copying on a side stream, and timing its queue."""

import ctypes
import logging
import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import torch

# Page-locked by one call, which holds up the CUDA calls of all ranks on the node. Some kernels refuse over 2 GB.
LOCK_BYTES = 256 << 20
Marks = dict[torch.device, Any]  # an event on each GPU
_Parts = dict[int, tuple[int, torch.device]]  # by address: the bytes that are locked, and through which GPU


class PageLocks:
    """Page-locks the start of one mapping, in parts. For one thread at a time.

    The mapping stays until all is unlocked, which happens at the latest when this object is freed. Otherwise CUDA would
    send the copies for the next mapping at that address to the old pages.
    """

    def __init__(self, memory: memoryview) -> None:
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._parts: _Parts = {}
        self._was_refused = False
        weakref.finalize(self, _unlock_all, self._parts, memory, os.getpid()).atexit = False

    @property
    def nbytes(self) -> int:
        return sum(nbytes for nbytes, _ in self._parts.values())

    def resize(self, nbytes: int, device: torch.device | None) -> None:
        """Have exactly the first `nbytes` locked, or none without a GPU. `pin_memory` would round up."""
        wanted: _Parts = {}
        if device and device.type == "cuda":
            starts = range(0, nbytes, LOCK_BYTES)
            wanted = {self._address + start: (min(LOCK_BYTES, nbytes - start), device) for start in starts}
        for address in [address for address, part in self._parts.items() if wanted.get(address) != part]:
            _unlock(address, self._parts.pop(address)[1])
        for address, part in wanted.items():
            if address not in self._parts and not self._was_refused:
                self._was_refused = not _lock(address, *part)
                if not self._was_refused:
                    self._parts[address] = part


def _lock(address: int, nbytes: int, device: torch.device) -> bool:
    with _beside_graph_capture(), torch.cuda.device(device):  # or this thread would make a context on GPU 0
        status = int(torch.cuda.cudart().cudaHostRegister(address, nbytes, 1))  # 1: for every device
        if status:
            logging.getLogger("distckpt").warning("CUDA error %d in page-locking: saves will stall longer", status)
            # The runtime would report the failure again after the next kernel, which could be one of training's.
            with suppress(RuntimeError):
                torch.ones(1, device=device)
    return not status


def _unlock(address: int, device: torch.device) -> None:
    with _beside_graph_capture(), torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(address)


def _unlock_all(parts: _Parts, mapping: memoryview, owner: int) -> None:
    """It takes the mapping only to keep it until now. A forked child has neither the pages nor the use of CUDA."""
    for address, (_, device) in parts.items() if os.getpid() == owner else ():
        _unlock(address, device)


@contextmanager
def _beside_graph_capture() -> Iterator[None]:
    """Unless this thread's mode is relaxed, its calls spoil a CUDA graph that the training thread is capturing."""
    mode = ctypes.c_int(2)  # CU_STREAM_CAPTURE_MODE_RELAXED; each exchange leaves the former mode here
    with ExitStack() as stack:
        with suppress(OSError, AttributeError):  # ROCm
            exchange = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
            if not exchange(ctypes.byref(mode)):
                stack.callback(exchange, ctypes.byref(mode))
        yield


def mark(devices: Iterable[torch.device]) -> Marks:
    """The point that this thread's work has reached on each GPU."""
    return {device: torch.cuda.current_stream(device).record_event() for device in devices if device.type == "cuda"}


def has_reached(marks: Marks) -> bool:
    """Any thread may ask, and it does not wait. A GPU that has failed counts as done: training will raise that."""
    with suppress(RuntimeError):
        for device, event in marks.items():
            with _beside_graph_capture(), torch.cuda.device(device):
                if not event.query():
                    return False
    return True


def wait_for(marks: Marks) -> None:
    for event in marks.values():
        event.synchronize()


def is_capturing() -> bool:
    """Whether this thread is recording a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Queue the copies, with no Python between them."""
    with torch.no_grad():
        torch._foreach_copy_(targets, sources, non_blocking=True)


def let_others_copy(device: torch.device) -> None:
    """A GPU serves one stream's copies until a kernel interrupts them, and training's `.item()` would wait for all."""
    with suppress(torch.OutOfMemoryError):
        torch.zeros(1, device=device)


@contextmanager
def side_streams(marks: Marks) -> Iterator[None]:
    """Copies made inside begin after the marks, run beside whatever training does next, and have ended on leaving."""
    with ExitStack() as stack:
        if marks:
            stack.enter_context(_beside_graph_capture())
        for device, event in marks.items():
            stream = _stream(device, "copies")
            # The device first: `stream` alone would, on leaving, select GPU 0 and make a context there.
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(torch.cuda.stream(stream))
            stream.wait_event(event)
            stack.callback(stream.synchronize)
        yield


class QueuedWork:
    """Times the kernels that training has launched and the GPUs have not yet run. It never waits for them.

    Training runs ahead of its GPU. While a save waits for those kernels, the GPU is training, so that is no stall.
    """

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._spans: list[tuple[Any, Any]] = []
        for device in devices:
            now, done = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            now.record(_stream(device, "clock"))  # which has no work, so that this is reached at once
            done.record(torch.cuda.current_stream(device))
            self._spans.append((now, done))

    @property
    def is_running(self) -> bool:
        return not all(done.query() for _, done in self._spans)

    def seconds(self) -> float:
        """How long they went on running. 0 if they still are: then nothing has waited for them."""
        ended = [now.elapsed_time(done) / 1000 for now, done in self._spans if now.query() and done.query()]
        return float(max([0.0, *ended]))


@cache
def _stream(device: torch.device, purpose: str) -> Any:
    """One for each device and purpose. Its few kernels go ahead of training's, so that no copy waits for those."""
    return torch.cuda.Stream(device, priority=-1)
