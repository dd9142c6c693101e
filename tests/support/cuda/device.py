"""The Python half of the stand-in: `torch.cuda`, and the counters that tests read."""

import ctypes
from contextlib import contextmanager
from dataclasses import dataclass, fields
from types import SimpleNamespace

import torch

DEVICES = 2
CLOCK_HERTZ = 1e9  # for `torch.cuda._sleep`


class _Counters(ctypes.Structure):
    """`Counters` in streams.h."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("kernels", "transfers", "pageable_transfers", "synchronizations"),
            *("allocated", "peak", "limit", "contexts"),
        )
    )


_counters = None  # once installed


@dataclass
class Counts:
    kernels: int = 0  # launches on the device, copies within it included
    transfers: int = 0  # copies between host and device
    pageable_transfers: int = 0  # those of them whose host memory was not page-locked
    synchronizations: int = 0  # times that a thread waited for the device


@contextmanager
def counted():
    """Gives `Counts` that, after the block, hold what all threads did during it."""
    counts = Counts()
    before = {field.name: getattr(_counters, field.name) for field in fields(Counts)}
    yield counts
    for name, value in before.items():
        setattr(counts, name, getattr(_counters, name) - value)


@contextmanager
def memory_limit(spare_bytes):
    """Inside, the device has room for only so much more than it holds now."""
    before, _counters.limit = _counters.limit, _counters.allocated + spare_bytes
    try:
        yield
    finally:
        _counters.limit = before


def install(path):
    """Give this process a `cuda` device, for the rest of its life. It must not have run `backward()` yet."""
    global _counters
    library = ctypes.CDLL(str(path))
    library.stand_in_install.restype = ctypes.POINTER(_Counters)
    _counters = library.stand_in_install().contents
    for functions in (_devices(), _streams(library), _memory(library), _generators(library)):
        vars(torch.cuda).update(functions)
    torch._C._cuda_hasPrimaryContext = lambda index: bool(_counters.contexts >> index & 1)
    _allow_resizing_storages(library)


def _index(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return torch.accelerator.current_device_index() if index is None else index


def _devices():
    class Device(torch.accelerator.device_index):  # in here, since a torch that is too old for the stand-in lacks it
        def __init__(self, device):
            super().__init__(_index(device))

    return {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "is_initialized": lambda: bool(_counters.contexts),
        "is_bf16_supported": lambda including_emulation=True: True,
        "device_count": lambda: DEVICES,
        "current_device": _index,
        "set_device": lambda device: torch.accelerator.set_device_index(_index(device)),
        "device": Device,
    }


@contextmanager
def _on_stream(stream):
    """Like torch's own, it ends by selecting the device that was current, which makes a context there."""
    here, there = torch.cuda.current_stream(), torch.cuda.current_stream(stream.device)
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(there)
        torch.accelerator.set_stream(here)
        _counters.contexts |= 1 << here.device_index


def _streams(library):
    return {
        "Stream": lambda device=None, priority=0: torch.Stream(torch.device("cuda", _index(device))),
        "Event": lambda **options: torch.Event("cuda", **options),
        "stream": _on_stream,
        "current_stream": lambda device=None: torch.accelerator.current_stream(_index(device)),
        "set_stream": torch.accelerator.set_stream,
        "synchronize": lambda device=None: torch.accelerator.synchronize(_index(device)),
        "is_current_stream_capturing": lambda: False,
        "_sleep": lambda cycles: library.stand_in_sleep(ctypes.c_double(cycles / CLOCK_HERTZ)),
    }


def _memory(library):
    def reset_peak(device=None):
        _counters.peak = _counters.allocated

    def register(address, nbytes, flags):
        return library.stand_in_lock_pages(ctypes.c_void_p(address), ctypes.c_size_t(nbytes))

    def unregister(address):
        return library.stand_in_unlock_pages(ctypes.c_void_p(address))

    return {
        "memory_allocated": lambda device=None: _counters.allocated,
        "max_memory_allocated": lambda device=None: _counters.peak,
        "reset_peak_memory_stats": reset_peak,
        "empty_cache": lambda: None,
        "cudart": lambda: SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=unregister),
    }


def _generators(library):
    generators = [torch.Generator() for _ in range(DEVICES)]
    for index, generator in enumerate(generators):
        library.stand_in_set_generator(index, ctypes.c_void_p(generator._cdata))

    def seed_all(seed):
        for generator in generators:
            generator.manual_seed(seed)

    return {
        "manual_seed": lambda seed: generators[_index()].manual_seed(seed),
        "manual_seed_all": seed_all,
        "get_rng_state": lambda device=None: generators[_index(device)].get_state(),
        "set_rng_state": lambda state, device=None: generators[_index(device)].set_state(state),
    }


def _allow_resizing_storages(library):
    """A CPU-only torch refuses this for a CUDA storage, before any dispatch."""
    resize_elsewhere = torch.UntypedStorage.resize_

    def resize_(storage, nbytes):
        if storage.device.type != "cuda":
            return resize_elsewhere(storage, nbytes)
        library.stand_in_resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(nbytes))
        return storage

    torch.UntypedStorage.resize_ = resize_
