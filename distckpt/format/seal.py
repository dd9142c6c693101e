"""The envelope of manifests and labels: a first line with the format's version and a checksum of all other lines."""

import errno
import json
import re
from contextlib import closing
from typing import Any

import xxhash

from distckpt.errors import CheckpointError
from distckpt.format.schema import to_json
from distckpt.storage import Storage

VERSION = 3  # the newest that can be read
_AT_ONCE = 16 << 20  # bytes; a larger file is checked in blocks before it is held in memory


class NewerFormatError(CheckpointError):
    """The checkpoint may be perfectly good, so this is never a reason to pass over it or to delete it."""


def seal(kind: str, fields: dict[str, Any], version: int = 1) -> bytes:
    """One JSON object, a field to a line, whose first line holds the checksum of the others."""
    body = (",\n".join(f'"{name}":{to_json(value)}' for name, value in fields.items()) + "}\n").encode()
    checksum = xxhash.xxh3_64_hexdigest(body, _seed(version))
    return f'{{"format":"{kind}","version":{version},"checksum":"{checksum}",\n'.encode() + body


def unseal(kind: str, raw: bytes, without: tuple[str, ...] = ()) -> dict[str, Any]:
    """The fields of a sealed object, less those not worth parsing. Raises ValueError if it is damaged."""
    check = _Check(kind, raw)
    check.finish()
    if without:
        unwanted = tuple(f'"{name}":'.encode() for name in without)
        raw = b"\n".join(line for line in raw.split(b"\n") if not line.startswith(unwanted))
    return dict(parse_json(raw))


def parse_json(text: bytes | bytearray) -> Any:
    """Raises ValueError if it is not JSON."""
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read_sealed(storage: Storage, name: str, kind: str, limit: int) -> bytes:
    """A sealed file, for `unseal`. Raises ValueError, in little memory, if damage has made it huge."""
    try:
        return storage.read(name, min(limit, _AT_ONCE))
    except OSError as error:
        if error.errno != errno.EFBIG:
            raise
    with closing(storage.open(name, cached=True)) as reader:
        end, check = min(reader.size, limit), None
        for offset in range(0, end, _AT_ONCE):
            block = bytearray(min(_AT_ONCE, end - offset))
            try:
                reader.read_into(offset, memoryview(block))
            except EOFError:
                raise OSError(errno.EIO, "The file shrank while it was read", storage.path(name)) from None
            if check is None:
                check = _Check(kind, block)
            else:
                check.update(block)
        if check is not None:
            check.finish()
        if reader.size > limit:
            raise ValueError(f"it has {reader.size:,} bytes, and may have at most {limit:,}")
    return storage.read(name, limit)


def _seed(version: int) -> int:
    """Each version has its own, so the checksum shows which version wrote the file."""
    return version - 1


class _Check:
    """Tells a whole file from a damaged one and from a newer one. It is given the file in consecutive blocks."""

    def __init__(self, kind: str, first_block: bytes | bytearray) -> None:
        head = re.match(rb'\s*\{\s*"format":\s*"%b",\s*"version":\s*([1-9]\d{0,8})\b' % kind.encode(), first_block)
        if not head:
            raise ValueError("it does not match its checksum" if first_block else "it is empty")
        self._version = int(head[1])
        rest = re.compile(rb',"checksum":"([0-9a-f]{16})",\n').match(first_block, head.end())
        self._checksum = rest[1].decode() if rest else None
        # A damaged digit can pass for a newer version. Then the checksum is right for another digit.
        versions = range(1, 10) if VERSION < self._version < 10 else [self._version]
        self._hashes = {version: xxhash.xxh3_64(seed=_seed(version)) for version in versions}
        self.update(first_block, rest.end() if rest else 0)

    def update(self, block: bytes | bytearray, start: int = 0) -> None:
        if self._version <= VERSION and b"\0" in block:
            raise ValueError("it does not match its checksum, or is not JSON: it holds zero bytes")
        for running in self._hashes.values():
            running.update(memoryview(block)[start:])

    def finish(self) -> None:
        """Raises ValueError for a damaged file and NewerFormatError for a newer one."""
        written_as = [version for version, running in self._hashes.items() if running.hexdigest() == self._checksum]
        if written_as and self._version not in written_as:
            raise ValueError(f"its version is damaged: it says {self._version}, and its checksum says {written_as[0]}")
        if self._version > VERSION:
            raise NewerFormatError(
                f"it has format version {self._version}, and this distckpt reads up to version {VERSION}: "
                "upgrade distckpt"
            )
        if not written_as:
            raise ValueError("it does not match its checksum")
