"""What S3, Azure and GCS share: a file goes up in parts under its final name, and appears when the last has arrived."""

import errno
import os
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, ExitStack
from functools import cache, partial
from io import BytesIO
from itertools import chain
from queue import LifoQueue
from typing import TypeVar

from distckpt.background import spawn
from distckpt.storage.commit_lock import held
from distckpt.storage.memory import as_bytes
from distckpt.storage.remote import FsspecStorage

T = TypeVar("T")

PART_BYTES = 8 << 20
PARTS_IN_FLIGHT = 12  # for the whole process, which bounds its memory


class BucketStorage(FsspecStorage):
    """An object store to which distckpt makes its own requests, through the connection of the store's fsspec library.

    The libraries' own file methods publish a truncated object after a failure, and retry in ways that draw from the
    user's `random` generator or wait for minutes.
    """

    @abstractmethod
    def _put(self, name: str, data: BytesIO, *, exclusive: bool = False) -> None:
        """Write a file in one request. If `exclusive`, raise FileExistsError rather than replace one."""

    @abstractmethod
    def _put_parts(self, name: str, parts: Iterator[BytesIO]) -> None:
        """Write a file of several parts, of which the last is short, and may be empty. Recycle each that is taken."""

    @abstractmethod
    def _delete(self, name: str, stamp: str | None = None) -> None:
        """Remove a file in one request. If it is not there, this may raise FileNotFoundError.

        With a listing's `stamp`, raise FileExistsError rather than remove another version.
        """

    def remove_if_unchanged(self, name: str, stamp: str) -> None:
        # The listing is for servers that ignore the condition.
        folder, _, file = name.rpartition("/")
        item = self.list(folder).get(file)
        if not item or item.stamp != stamp:
            return
        try:
            self._delete(name, stamp)
        except (FileNotFoundError, FileExistsError):
            pass
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
            self.remove(name)

    def write(self, name: str, blocks: Iterable[bytes | memoryview], *, durable: bool = True) -> None:
        parts = _parts(blocks)
        first = next(parts)
        with ExitStack() as holding:
            holding.callback(recycle, first)
            if first.tell() < PART_BYTES:
                return self._put(name, first)

            def hand_over() -> Iterator[BytesIO]:
                holding.pop_all()
                yield first

            self._put_parts(name, chain(hand_over(), parts))

    def create(self, name: str, data: bytes) -> None:
        """Write a small file, or raise FileExistsError. A server may ignore the condition, or raise ENOTSUP."""
        self._put(name, BytesIO(data), exclusive=True)

    def commit_lock(self, progress: Callable[[], None] = lambda: None) -> AbstractContextManager[None]:
        return held(self, self.create, self._delete, progress)


def send_side_by_side(parts: Iterator[BytesIO], send: Callable[[int, BytesIO], T]) -> list[T]:
    """Call `send` with each part and its number from 1. None is still on its way when this ends, however it does."""
    failed = threading.Event()

    def send_one(number: int, part: BytesIO) -> T:
        try:
            return send(number, part)
        except BaseException:
            failed.set()
            raise
        finally:
            recycle(part)

    futures: list[Future[T]] = []
    try:
        for number, part in enumerate(parts, 1):
            if failed.is_set() or not part.tell():
                recycle(part)
                break
            futures.append(spawn(partial(send_one, number, part)))
    finally:
        wait(futures)
    return [future.result() for future in futures]


@cache
def _buffers(pid: int) -> LifoQueue[BytesIO]:
    """Reused, since fresh ones fragment the heap. They are BytesIO because the HTTP client copies anything else."""
    buffers = LifoQueue[BytesIO]()
    for _ in range(PARTS_IN_FLIGHT):
        buffers.put(BytesIO())
    return buffers


def recycle(part: BytesIO) -> None:
    part.seek(0)
    _buffers(os.getpid()).put(part)


def _parts(blocks: Iterable[bytes | memoryview]) -> Iterator[BytesIO]:
    """Full parts and then a short one, positioned at their ends, for the caller to recycle.

    They are copies, because a block may be overwritten while its part is sent.
    """
    blocks, view, full = iter(blocks), memoryview(b""), True
    while full:
        part = _buffers(os.getpid()).get()
        try:
            while part.tell() < PART_BYTES:
                if view:
                    view = view[part.write(view[: PART_BYTES - part.tell()]) :]
                elif (block := next(blocks, None)) is not None:
                    view = as_bytes(block)
                else:
                    break
            full = part.truncate() == PART_BYTES
        except BaseException:
            recycle(part)
            raise
        yield part
