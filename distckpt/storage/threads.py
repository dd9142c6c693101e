"""An event loop that goes on working after the main script has ended, when executors refuse new work."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import Any, TypeVar

from distckpt.background import spawn

T = TypeVar("T")


class _Spawner(ThreadPoolExecutor):
    """Runs each call on a thread of its own. asyncio takes only a subclass of this class as its executor."""

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return spawn(partial(function, *args, **kwargs))


def event_loop() -> asyncio.AbstractEventLoop:
    """This process's loop. fsspec's own looks host names up in an ordinary executor."""
    return _event_loop(os.getpid())


@cache
def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_Spawner())
    threading.Thread(target=loop.run_forever, name="distckpt-network", daemon=True).start()
    return loop
