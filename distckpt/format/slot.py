"""A slot: one memfd that holds one rank's files of one snapshot.

    head (4096 bytes) | shards, each aligned for direct I/O | small files and indexes, appended

An index lists the files. The head says where the current index is, or is zero. It is changed by one small write, so a
kill leaves a slot empty or with an index whose files are all whole.
"""

import errno
import os
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from distckpt.format.schema import parse
from distckpt.format.seal import NewerFormatError, seal, unseal
from distckpt.format.snapshot import NOTE, SNAPSHOTS, SnapshotNote, parse_note
from distckpt.storage import ALIGNMENT, Item, Reader, Storage

HEAD_BYTES = ALIGNMENT
_HEAD = struct.Struct("<QQ")  # the index's offset and size
_KIND = "distckpt-slot"


class Extent(NamedTuple):
    offset: int
    size: int


@dataclass(frozen=True)
class Contents:
    """What a slot holds."""

    descriptor: int
    note: SnapshotNote
    files: dict[str, Extent]  # by name within the snapshot's folder


def clear(descriptor: int) -> None:
    """Call it before any other byte of the slot changes."""
    os.pwrite(descriptor, bytes(_HEAD.size), 0)


def append(descriptor: int, end: int, data: bytes | memoryview) -> Extent:
    view = memoryview(data)
    written = 0
    while written < len(view):
        written += os.pwrite(descriptor, view[written:], end + written)
    return Extent(end, written)


def publish(descriptor: int, end: int, files: dict[str, Extent]) -> Extent:
    """Append an index, and make it the current one."""
    index = append(descriptor, end, seal(_KIND, {"files": files}))
    os.pwrite(descriptor, _HEAD.pack(*index), 0)
    return index


def read_contents(descriptor: int) -> Contents | None:
    """None if the slot is empty or damaged. A snapshot is never owed, so that is no error."""
    size = os.fstat(descriptor).st_size

    def read(extent: Extent) -> bytes:
        if extent.offset + extent.size > size:
            raise ValueError("it is cut short")
        return os.pread(descriptor, extent.size, extent.offset)

    try:
        index = Extent(*_HEAD.unpack(read(Extent(0, _HEAD.size))))
        files = parse(dict[str, Extent], unseal(_KIND, read(index)).get("files"))
        return Contents(descriptor, parse_note(read(files[NOTE])), files)
    except (ValueError, NewerFormatError):
        return None


class SlotStorage(Storage):
    """Shows slots as the run folder would show them once written. It only reads, and closes no descriptor."""

    remote = False

    def __init__(self, url: str, slots: Iterable[Contents]) -> None:
        self.url = url
        self._folders: dict[str, dict[str, _File]] = {}
        for slot in slots:
            files = self._folders.setdefault(slot.note.folder, {})
            files.update({name: _File(slot.descriptor, extent) for name, extent in slot.files.items()})

    def identity(self) -> str:
        return self.url

    def list(self, folder: str = "") -> dict[str, Item]:
        if folder == SNAPSHOTS:
            return {name.rpartition("/")[2]: Item(True, 0, "") for name in self._folders}
        return {name: Item(False, file.size, "") for name, file in self._folders.get(folder, {}).items()}

    def open(self, name: str, *, cached: bool = False) -> Reader:
        folder, _, file = name.rpartition("/")
        if file not in self._folders.get(folder, {}):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.path(name))
        return self._folders[folder][file]

    def read(self, name: str, limit: int) -> bytes:
        file = self.open(name)
        if file.size > limit:
            raise OSError(errno.EFBIG, f"Expected at most {limit} bytes, found {file.size}", self.path(name))
        data = bytearray(file.size)
        file.read_into(0, memoryview(data))
        return bytes(data)

    def write(self, name: str, blocks: Iterable[bytes | memoryview], *, durable: bool = True) -> None:
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), self.path(name))

    def remove(self, name: str, *, durable: bool = False) -> bool:
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), self.path(name))

    def remove_folder(self, folder: str) -> None:
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), self.path(folder))


class _File(Reader):
    def __init__(self, descriptor: int, extent: Extent) -> None:
        self._descriptor = descriptor
        self._offset, self.size = extent

    def read_into(self, offset: int, buffer: memoryview) -> None:
        wanted = buffer.nbytes
        if offset + wanted > self.size or os.preadv(self._descriptor, [buffer], self._offset + offset) != wanted:
            raise EOFError(f"a file in a slot ends before byte {offset + wanted}")

    def close(self) -> None:
        pass
