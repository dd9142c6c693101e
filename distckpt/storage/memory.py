"""Memory that direct I/O can use and that a fork does not copy."""

import ctypes
import mmap
import os
from contextlib import suppress

from distckpt.storage.base import ALIGNMENT

_MADV_POPULATE_READ = 22


class _Pages(mmap.mmap):
    """A mapping that only the process that made it, its `owner`, unmaps."""

    owner = 0

    # On the class, so that both are still there while the interpreter shuts down.
    _getpid = staticmethod(os.getpid)
    _leak = staticmethod(ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi)))

    def __del__(self) -> None:
        # A forked child has a hole here that something else may have filled, so it must never unmap the range.
        if self._getpid() != self.owner:
            self._leak(self)


def aligned_buffer(nbytes: int) -> memoryview:
    """Zeroed, page-aligned memory, freed with its last view. A forked child must not touch it."""
    return _for_this_process(_Pages(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))[:nbytes]


def shared_buffer(descriptor: int, nbytes: int) -> memoryview:
    """Like `aligned_buffer`, but the first bytes of a memfd."""
    return _for_this_process(_Pages(descriptor, nbytes, flags=mmap.MAP_SHARED))


def map_in(view: memoryview) -> None:
    """Take the page faults for a part of a `shared_buffer` now, without the GIL. Before Linux 5.14 it does nothing."""
    address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(view)))
    ctypes.CDLL(None).madvise(address, ctypes.c_size_t(len(view)), _MADV_POPULATE_READ)


def _for_this_process(pages: _Pages) -> memoryview:
    pages.owner = os.getpid()
    for advice in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
        with suppress(AttributeError, OSError):
            pages.madvise(getattr(mmap, advice))
    return memoryview(pages)


def aligned_length(offset: int, view: memoryview) -> int:
    """How many of the first bytes of `view` direct I/O can move at this offset of a file."""
    if offset % ALIGNMENT or len(view) < ALIGNMENT or view.readonly:  # ctypes has no address for read-only memory
        return 0
    address = ctypes.addressof(ctypes.c_char.from_buffer(view))
    return 0 if address % ALIGNMENT else len(view) - len(view) % ALIGNMENT


def as_bytes(block: bytes | memoryview) -> memoryview:
    """A flat view whose length counts bytes."""
    view = memoryview(block)
    return view.cast("B") if view.nbytes else memoryview(b"")
