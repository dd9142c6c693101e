"""The progress bar of long transfers."""

import random
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from functools import cache
from importlib import import_module

from distckpt.background import spawn

DELAY_SECONDS = 3.0  # before a bar is shown for work that is usually short
_POLL_SECONDS = 0.1
_open_bars: list[str] = []  # their labels


@contextmanager
def progress_bar(label: str, *, counts_bytes: bool = True) -> Iterator[Callable[[int, int | None], None]]:
    """A bar on stderr, if that is a terminal. Yields a function of the bytes done and the bytes in all, if known."""
    if not _on_terminal():
        yield lambda done, total: None
        return
    _import_rich()
    from rich import progress
    from rich.console import Console

    # The label may be a file's name, which must not pass for markup or for a terminal's escape.
    columns = [progress.TextColumn("{task.description}", markup=False), progress.BarColumn()]
    if counts_bytes:
        columns += [progress.DownloadColumn(), progress.TransferSpeedColumn(), progress.TimeRemainingColumn()]
    _open_bars.append(label)
    try:
        with progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("".join(filter(str.isprintable, label)), total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
    finally:
        _open_bars.remove(label)


class Meter:
    """How far one kind of transfer is. One thread begins and ends it, any may add to it, and any may read it."""

    def __init__(self) -> None:
        self.label: str | None = None  # None between transfers
        self.done = 0
        self.total: int | None = None
        self._lock = threading.Lock()

    @contextmanager
    def measuring(self, label: str, total: int | None) -> Iterator[None]:
        self.done, self.total, self.label = 0, total, label
        try:
            yield
        finally:
            self.label = None

    def add(self, nbytes: int) -> None:
        with self._lock:
            self.done += nbytes


@contextmanager
def progress_if_slow(label: str, *meters: Meter) -> Iterator[None]:
    """If the block takes long, show the first of `meters` that is running, or else only `label`.

    It gives way to any bar that the block opens itself. A block on another thread than the main one keeps nobody
    waiting, and shows nothing.
    """
    if not _on_terminal() or threading.current_thread() is not threading.main_thread():
        yield
        return
    ended, idle = threading.Event(), Meter()

    def running() -> tuple[str, Meter]:
        return next(((name, meter) for meter in meters if (name := meter.label)), (label, idle))

    def show() -> None:
        ended.wait(DELAY_SECONDS)
        while not ended.is_set():
            shown, meter = running()
            if _open_bars:
                ended.wait(_POLL_SECONDS)
                continue
            with progress_bar(shown, counts_bytes=meter is not idle) as update:
                while not ended.is_set() and running()[0] == shown and len(_open_bars) < 2:
                    update(meter.done, meter.total)
                    ended.wait(_POLL_SECONDS)

    _import_rich()  # not on the other thread, where it could undo what the block does to the generator
    showing = spawn(show)
    try:
        yield
    finally:
        ended.set()
        wait([showing], 1)  # so that the bar is gone before the program prints again


def _on_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # a stand-in that only writes, None, or a stream that is closed
        return False


@cache
def _import_rich() -> None:
    """Its import draws from Python's global generator, which is part of the user's state."""
    state = random.getstate()
    import_module("rich.progress")
    random.setstate(state)
