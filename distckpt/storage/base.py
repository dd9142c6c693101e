"""What distckpt needs from a place that holds files."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from typing import NamedTuple

# Direct I/O needs addresses, offsets and lengths that are multiples of this.
ALIGNMENT = 4096
_DUPLICATE_BYTES = 8 << 20


class Item(NamedTuple):
    """A file or folder in a listing."""

    is_folder: bool
    size: int
    stamp: str  # changes whenever the file is replaced


class Reader(ABC):
    """An open file. Several threads may read from it at once."""

    size: int

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill `buffer` from `offset`, or raise EOFError. Fastest when the offset and the address are aligned."""

    @abstractmethod
    def close(self) -> None: ...


class Storage(ABC):
    """A folder, on a disk or in an object store. Names are relative to it, with `/` between their parts.

    Failures are OSErrors. FileNotFoundError means that the storage answered and the file is not there, never that
    the storage could not be reached.
    """

    url: str  # for messages: an absolute path, or a URL without its secrets
    remote: bool  # reads cross a network, so each byte is worth reading only once

    def path(self, name: str) -> str:
        return f"{self.url.rstrip('/')}/{name}" if name else self.url

    @abstractmethod
    def identity(self) -> str:
        """Equal for two processes of one host exactly when they mean the same folder, which need not exist."""

    @abstractmethod
    def list(self, folder: str = "") -> dict[str, Item]:
        """What is directly inside `folder` now, by bare name; empty if there is no such folder."""

    def names(self) -> set[str]:
        """The names at the top level. Where a listing costs a call for each item, this does not."""
        return set(self.list())

    def is_link(self, name: str) -> bool:
        """Whether this is a symbolic link. What lies behind one can be read, but every change to it is refused."""
        return False

    @abstractmethod
    def open(self, name: str, *, cached: bool = False) -> Reader:
        """Open a file. `cached` says that other processes of this host are about to read the same bytes."""

    @abstractmethod
    def read(self, name: str, limit: int) -> bytes:
        """A whole small file; an OSError if it is longer than `limit`."""

    @abstractmethod
    def write(self, name: str, blocks: Iterable[bytes | memoryview], *, durable: bool = True) -> None:
        """Create or replace a file, and its folders, atomically: if this raises, or `blocks` does, nothing appears.

        A block may be overwritten once the next one is asked for. On return the file survives a power loss, if
        `durable`. A killed writer may leave a file named `<name>.<8 hex digits>.tmp`.
        """

    @abstractmethod
    def remove(self, name: str, *, durable: bool = False) -> bool:
        """Remove a file, and say whether it was there."""

    def remove_if_unchanged(self, name: str, stamp: str) -> None:
        """Remove a file durably, unless it has been replaced since a listing gave it this stamp."""
        folder, _, file = name.rpartition("/")
        item = self.list(folder).get(file)
        if item and item.stamp == stamp:
            self.remove(name, durable=True)

    def duplicate(self, name: str, new_name: str) -> None:
        """Give a file's contents a second name, durably."""

        def blocks(reader: Reader) -> Iterator[memoryview]:
            buffer = memoryview(bytearray(min(reader.size, _DUPLICATE_BYTES)))
            for offset in range(0, reader.size, _DUPLICATE_BYTES):
                block = buffer[: reader.size - offset]
                reader.read_into(offset, block)
                yield block

        with closing(self.open(name)) as reader:
            self.write(new_name, blocks(reader))

    @abstractmethod
    def remove_folder(self, folder: str) -> None:
        """Remove a folder if it is there and empty."""

    def lock(self, nonce: str, progress: Callable[[], None] = lambda: None) -> Callable[[], None]:
        """Take the writer's lock where the storage has locks, and return the function that releases it.

        Raises BlockingIOError, naming the holder, if a live process holds it under another nonce. To learn whether
        the holder lives may take up to 20 seconds, during which it calls `progress`.
        """
        return lambda: None

    def running_writer(self) -> str | None:
        """Name the live process that holds `lock`, without touching the lock. That takes up to two seconds."""
        return None

    def commit_lock(self, progress: Callable[[], None] = lambda: None) -> AbstractContextManager[None]:
        """Hold this from the listing that looks for another job's commit until the manifest is written.

        In a bucket it keeps other jobs from committing meanwhile, and calls `progress` while it waits for one. On a
        disk, where `lock` does that, it raises BlockingIOError if another job has taken that lock over.
        """
        return nullcontext()
