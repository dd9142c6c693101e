"""Background work on daemon threads: unlike an executor's, they start during exit and never hold it up."""

import queue
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


def _settle(future: "Future[T]", function: Callable[[], T]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)


def spawn(function: Callable[[], T]) -> "Future[T]":
    """Call `function` on a thread of its own."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()  # too late to cancel, which asyncio would otherwise do
    threading.Thread(target=_settle, args=(future, function), name="distckpt-task", daemon=True).start()
    return future


class Workers:
    """Up to `count` threads, started as jobs arrive, that take them in the order given."""

    def __init__(self, name: str, count: int = 1) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._name, self._most = name, count
        self._threads: list[threading.Thread] = []
        self.last: Future[Any] = Future()
        self.last.set_result(None)

    def submit(self, function: Callable[[], T]) -> "Future[T]":
        self.last = future = Future[T]()
        self._jobs.put((future, function))
        if len(self._threads) < self._most:
            thread = threading.Thread(target=self._serve, name=f"distckpt-{self._name}", daemon=True)
            self._threads.append(thread)
            thread.start()
        return future

    def close(self) -> None:
        """The threads end once they have done the jobs already given."""
        for _ in self._threads:
            self._jobs.put(None)

    def join(self, seconds: float) -> None:
        """After `close`, wait up to `seconds` for the threads to end."""
        deadline = time.monotonic() + seconds
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join(max(0, deadline - time.monotonic()))

    def _serve(self) -> None:
        while job := self._jobs.get():
            _settle(*job)
            del job  # an idle thread must not keep a job's tensors alive


def for_each(function: Callable[[T], object], items: Sequence[T], threads: int) -> None:
    """On up to `threads` threads, begun in order. It returns, or raises the first failure, only when all have ended."""
    if min(threads, len(items)) <= 1:
        for item in items:
            function(item)
        return
    with closing(Workers("each", threads)) as workers:
        futures = [workers.submit(partial(function, item)) for item in items]
    for failure in filter(None, [future.exception() for future in futures]):
        raise failure


def one_ahead(items: Iterator[T]) -> Generator[T, None, None]:
    """The items, each made on another thread while the one before it is in use. Closing it waits for that thread."""
    with closing(Workers("ahead")) as thread:
        make_next = partial(next, items, None)
        following = thread.submit(make_next)
        try:
            while (item := following.result()) is not None:
                following = thread.submit(make_next)
                yield item
        finally:
            following.exception()
