"""The only parts of staging that are CUDA's own: page-locking, copying on a side stream, and timing its queue."""

import ctypes
import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import torch


def page_lock(address: int, nbytes: int, device: torch.device) -> bool:
    """Lock exactly these bytes, where `pin_memory` would round up to a power of two."""
    with _beside_graph_capture(), torch.cuda.device(device):  # or this thread would make a context on GPU 0
        status = int(torch.cuda.cudart().cudaHostRegister(address, nbytes, 1))  # 1: for every device
        if status:
            logging.getLogger("distckpt").warning("CUDA error %d in page-locking: saves will stall longer", status)
            # The runtime would report the failure again after the next kernel, which could be one of training's.
            with suppress(RuntimeError):
                torch.ones(1, device=device)
    return not status


def page_unlock(address: int, device: torch.device) -> None:
    with _beside_graph_capture(), torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(address)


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


def mark(devices: Iterable[torch.device]) -> dict[torch.device, Any]:
    """The point that training has reached on each GPU. Call it on the training thread."""
    return {device: torch.cuda.current_stream(device).record_event() for device in devices if device.type == "cuda"}


@contextmanager
def side_streams(marks: dict[torch.device, Any]) -> Iterator[None]:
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

    def seconds(self) -> float:
        """How long they went on running. 0 if they still are: then nothing has waited for them."""
        ended = [now.elapsed_time(done) / 1000 for now, done in self._spans if now.query() and done.query()]
        return float(max([0.0, *ended]))


@cache
def _stream(device: torch.device, purpose: str) -> Any:
    """One for each device and purpose."""
    return torch.cuda.Stream(device)
