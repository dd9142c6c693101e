"""Threads and an event loop that go on working after the main script has ended, when executors refuse new work."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


def spawn(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
    """Run one call on a thread of its own."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="distckpt-transfer", daemon=True).start()
    return future


class _Spawner(ThreadPoolExecutor):
    submit = staticmethod(spawn)


def event_loop() -> asyncio.AbstractEventLoop:
    """This process's loop. fsspec's own looks host names up in an ordinary executor."""
    return _event_loop(os.getpid())


@cache
def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_Spawner())
    threading.Thread(target=loop.run_forever, name="distckpt-network", daemon=True).start()
    return loop
