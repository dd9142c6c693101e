"""Pausing Python's garbage collector."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_gc_pauses: set[object] = set()


@contextmanager
def gc_paused() -> Iterator[None]:
    """A walk over many tensors sets off full collections, which free nothing and take longer than the walk."""
    if not gc.isenabled():
        yield
        return
    pause = object()
    _gc_pauses.add(pause)
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        _gc_pauses.discard(pause)


def _after_fork_in_child() -> None:
    """A child that is forked inside a pause never leaves it."""
    if _gc_pauses:
        gc.enable()
        _gc_pauses.clear()


os.register_at_fork(after_in_child=_after_fork_in_child)
