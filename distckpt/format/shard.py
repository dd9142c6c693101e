"""A shard: a safetensors file whose header holds a checksum for every block of its data."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing

import xxhash

from distckpt.errors import CorruptCheckpointError
from distckpt.format.geometry import Shape
from distckpt.format.manifest import Shard
from distckpt.format.nodes import Node
from distckpt.format.safetensors import MAX_HEADER_BYTES, PORTABLE_DTYPE_CODES, encode_header
from distckpt.format.schema import to_json
from distckpt.storage import ALIGNMENT, Reader, Storage, aligned_buffer

BLOCK = 256 << 10  # what one checksum covers, so the least that can be read and checked
CHUNK = 8 << 20  # what is read, written or sent at once
WINDOW = 4 << 20  # what is still in the processor's cache once it has been hashed
SUM = 8  # bytes of one checksum

# How every header starts, up to the checksums.
_OPENING = b'{"__metadata__":{"format":"pt","xxh3":"'


def blocks_in(nbytes: int) -> int:
    return -(-nbytes // BLOCK)


def checksums(data: memoryview) -> bytes:
    return b"".join([xxhash.xxh3_64_digest(data[at : at + BLOCK]) for at in range(0, len(data), BLOCK)])


def chunks(data: memoryview) -> Iterator[memoryview]:
    return (data[at : at + CHUNK] for at in range(0, len(data), CHUNK))


def blank_header(contents: Iterable[tuple[str, str, Shape, int]]) -> bytes:
    """The header for these (key, dtype, shape, bytes), with room for its checksums, padded to align the data."""
    tensors, size = [], 0
    for key, dtype, shape, nbytes in contents:
        name = key if key.isascii() else key.encode(errors="backslashreplace").decode()
        if dtype in PORTABLE_DTYPE_CODES:
            tensors.append((name, dtype, shape, nbytes))
        else:  # stored as its bytes
            tensors.append((name, "uint8", (nbytes,), nbytes))
        size += nbytes
    return encode_header({"format": "pt", "xxh3": "0" * (2 * SUM * blocks_in(size))}, tensors, ALIGNMENT)


def fill_header(file: memoryview, header_size: int, look: Callable[[int, memoryview], None] | None = None) -> str:
    """Put the data's checksums into the blank header at the start of `file`, and return the header's own.

    `look` is given each window of the data, and where that begins, right after it has been hashed.
    """
    data, parts = file[header_size:], []
    for at in range(0, len(data), WINDOW):
        parts.append(checksums(data[at : at + WINDOW]))
        if look:
            look(at, data[at : at + WINDOW])
    sums = b"".join(parts).hex().encode()
    file[8 + len(_OPENING) : 8 + len(_OPENING) + len(sums)] = sums
    return xxhash.xxh3_64_hexdigest(file[:header_size])


def values_file(trees: dict[str, Node]) -> tuple[memoryview, int]:
    """A whole shard that holds one rank's own trees, and the size of its header."""
    data = to_json(trees).encode()
    header = blank_header([("values", "uint8", (len(data),), len(data))])
    return memoryview(bytearray(header + data)), len(header)


def parse_header(header: bytes | memoryview, shard: Shard, path: str) -> bytes:
    """The checksums of the shard's blocks."""
    if xxhash.xxh3_64_hexdigest(header) != shard.checksum:
        raise CorruptCheckpointError(f"{path} is damaged: its header does not match its checksum")
    # The manifest says where the tensors are, so the header's table of them is left unparsed.
    found = re.search(rb'"xxh3":\s*"([0-9a-f]+)"', header)
    if not found or len(found[1]) != 2 * SUM * blocks_in(shard.data_size):
        raise CorruptCheckpointError(f"{path} is damaged: its header lacks the checksums")
    return bytes.fromhex(found[1].decode())


def read_header(reader: Reader, shard: Shard, path: str) -> memoryview:
    if reader.size != shard.size:
        raise CorruptCheckpointError(f"{path} is damaged: expected {shard.size:,} bytes, found {reader.size:,}")
    if not 8 < shard.header_size <= MAX_HEADER_BYTES:
        raise CorruptCheckpointError(f"{path} cannot have a header of {shard.header_size:,} bytes")
    header = aligned_buffer(shard.header_size)
    reader.read_into(0, header)
    return header


def verified(parts: Iterable[memoryview], shard: Shard, path: str) -> Iterator[memoryview]:
    """Pass on a shard's header and then its chunks, each once it has been checked."""
    sums, at = b"", 0
    for part in parts:
        if not sums:
            sums = parse_header(part, shard, path)
        elif checksums(part) == sums[at // BLOCK * SUM : blocks_in(at + len(part)) * SUM]:
            at += len(part)
        else:
            raise CorruptCheckpointError(f"{path} is damaged: bytes {at:,} to {at + len(part):,} fail their checksum")
        yield part


def read_shard(storage: Storage, name: str, shard: Shard) -> Iterator[memoryview]:
    """A shard's header and then its chunks, checked, in one reused buffer: what `Storage.write` takes."""

    def parts() -> Iterator[memoryview]:
        buffer = aligned_buffer(CHUNK)
        try:
            with closing(storage.open(name)) as reader:
                yield read_header(reader, shard, storage.path(name))
                for offset in range(shard.header_size, shard.size, CHUNK):
                    chunk = buffer[: min(CHUNK, shard.size - offset)]
                    reader.read_into(offset, chunk)
                    yield chunk
        except (FileNotFoundError, EOFError):
            raise CorruptCheckpointError(f"{storage.path(name)} is missing or cut short") from None

    return verified(parts(), shard, storage.path(name))
