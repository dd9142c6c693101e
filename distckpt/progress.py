"""The progress bar of long transfers."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int | None], None]]:
    """A bar on stderr, if that is a terminal. Yields a function of the bytes done and the bytes in all, if known."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn

    # The label may be a file's name, which must not pass for markup or for a terminal's escape.
    description = TextColumn("{task.description}", markup=False)
    columns = description, BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("".join(filter(str.isprintable, label)), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
