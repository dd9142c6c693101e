"""Read chunks of shards into messages, and check messages before their blocks go anywhere.

A *message* is how some blocks of a shard travel between ranks: their data, the checksums that they should have, and a
*label*. The label says which blocks these are, and whether the reader found them intact. Without it, a buffer that a
failed transfer has left as it was would pass for the next message, since its data and its checksums still agree.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from xxhash import xxh3_64_digest

from distckpt.errors import CheckpointError, CorruptCheckpointError
from distckpt.format.shard import BLOCK, SUM, checksums, parse_header, read_header
from distckpt.restore.plan import Needs, Transfer, united
from distckpt.run.folder import is_damage
from distckpt.run.stored import StoredCheckpoint
from distckpt.storage import Reader

OPEN_FILES = 64
ROOM_PER_BLOCK = BLOCK + 64  # in a message. A message that follows it in a buffer is aligned for any dtype.
Sink = Callable[[int, int, memoryview], None]  # shard, offset in its data, checked bytes
Sums = dict[tuple[int, int], bytes]  # (shard, place) -> the checksums in that copy's header


@dataclass(frozen=True)
class Fault:
    shard: int
    place: int
    is_damage: bool  # or else the place could not be reached
    message: str


class ChunkReader:
    """One rank's files and findings in one attempt at a read. Several threads may call `read` and `deliver` at once.

    Neither raises for what is wrong with a file, since other ranks wait for what this one is to send. They note it in
    `faults`, `missing` and `failure`.

    Args:
        places: For each shard, where this rank is to read it, if anywhere.
        sums: The headers that have been read so far. It is added to.
        cached: Read through the page cache.
    """

    def __init__(
        self, stored: StoredCheckpoint, places: Sequence[int | None], sums: Sums, sink: Sink, *, cached: bool
    ) -> None:
        self.faults: dict[tuple[int, int], Fault] = {}  # by (shard, place)
        self.missing: Needs = {}  # blocks that failed their checksums, in any order
        self.failure: Exception | None = None
        self._stored, self._places, self._sums, self._sink, self._cached = stored, places, sums, sink, cached
        self._open: dict[int, Reader] = {}
        self._given_up: set[int] = set()
        self._locks = [threading.Lock() for _ in places]
        self._stopped = False

    def stop(self) -> None:
        """From now on, read nothing and give nothing to the sink."""
        self._stopped = True

    def close(self) -> None:
        for reader in list(self._open.values()):
            reader.close()

    def message(self, transfer: Transfer, buffer: memoryview) -> memoryview:
        return buffer[: self._size(transfer) + (transfer.stop - transfer.start + 1) * SUM]

    def copy_part(self, whole: Transfer, source: memoryview, part: Transfer, target: memoryview) -> None:
        """Make the message for `part` in `target`, from that for `whole` in `source`."""
        source, target = self.message(whole, source), self.message(part, target)
        first, stop, size = part.start - whole.start, part.stop - whole.start, self._size(part)
        target[:size] = source[first * BLOCK :][:size]
        target[size:-SUM] = source[self._size(whole) :][first * SUM : stop * SUM]
        if (intact := self._verdict(whole, source)) is None:
            target[-SUM:] = bytes(SUM)
        else:
            target[-SUM:] = self._label(part, intact)

    def read(self, transfer: Transfer, buffer: memoryview) -> None:
        """Make the message for `transfer` in `buffer`, from storage."""
        run, shard, place = self._stored.run, transfer.shard, self._places[transfer.shard]
        assert place is not None
        size, message = self._size(transfer), self.message(transfer, buffer)
        path = run.folders[place].storage.path(self._stored.shard_name(shard))
        message[size:] = bytes(len(message) - size - SUM) + self._label(transfer, False)
        if self._stopped or shard in self._given_up:
            return
        offset = self._stored.manifest.shards[shard].header_size + transfer.start * BLOCK
        try:
            with self._file(shard, place, path) as reader:
                reader.read_into(offset, message[:size])
            message[size:-SUM] = self._sums[shard, place][transfer.start * SUM : transfer.stop * SUM]
            if checksums(message[:size]) == message[size:-SUM]:
                message[-SUM:] = self._label(transfer, True)
            else:
                why = f"{path} is damaged: its data does not match its checksums"
                self.faults[shard, place] = Fault(shard, place, True, why)
        except (CorruptCheckpointError, OSError, EOFError) as error:
            why = str(error) if path in str(error) else f"cannot read {path}: {error}"
            self.faults[shard, place] = Fault(shard, place, is_damage(error, run.places[place].shared), why)
            self._given_up.add(shard)
        run.group.report_progress()

    def deliver(self, transfer: Transfer, buffer: memoryview, *, checked: bool) -> None:
        """Give the sink the message's good blocks. `checked` says that `read` has made this very message."""
        size, message = self._size(transfer), self.message(transfer, buffer)
        data, expected, intact = message[:size], bytes(message[size:-SUM]), self._verdict(transfer, message)
        found = expected if checked and intact else checksums(data)
        if intact is None or (intact and found != expected):
            name = self._stored.shard_name(transfer.shard)
            self.failure = CheckpointError(f"{name} was damaged on its way from rank {transfer.reader}")
            return
        good = [(0, transfer.stop - transfer.start)] if intact else self._sort_out(transfer, found, expected)
        try:
            for start, stop in good:
                if not self._stopped:
                    self._sink(transfer.shard, (transfer.start + start) * BLOCK, data[start * BLOCK : stop * BLOCK])
        except Exception as error:
            self.failure = error

    def _sort_out(self, transfer: Transfer, found: bytes, expected: bytes) -> list[tuple[int, int]]:
        """Note the bad blocks as missing. Returns the spans of good ones, counted from the transfer's start."""
        good = []
        for index, block in enumerate(range(transfer.start, transfer.stop)):
            if found[index * SUM : (index + 1) * SUM] == expected[index * SUM : (index + 1) * SUM]:
                good.append((index, index + 1))
            else:
                self.missing.setdefault(transfer.shard, []).append((block, block + 1))
        return united(good)

    def _label(self, transfer: Transfer, intact: bool) -> bytes:
        shard = self._stored.manifest.shards[transfer.shard]
        return xxh3_64_digest(f"{shard.checksum} {transfer.start} {transfer.stop} {intact}".encode())

    def _verdict(self, transfer: Transfer, message: memoryview) -> bool | None:
        """Whether the reader found the blocks intact. None if this is not their message."""
        return next((intact for intact in (True, False) if message[-SUM:] == self._label(transfer, intact)), None)

    def _size(self, transfer: Transfer) -> int:
        end = min(transfer.stop * BLOCK, self._stored.manifest.shards[transfer.shard].data_size)
        return end - transfer.start * BLOCK

    @contextmanager
    def _file(self, shard: int, place: int, path: str) -> Iterator[Reader]:
        with self._locks[shard]:
            reader = self._open.get(shard) or self._open_with_header(shard, place, path)
            if len(self._open) < OPEN_FILES:
                self._open[shard] = reader
        try:
            yield reader
        finally:
            if self._open.get(shard) is not reader:
                reader.close()

    def _open_with_header(self, shard: int, place: int, path: str) -> Reader:
        storage = self._stored.run.folders[place].storage
        reader = storage.open(self._stored.shard_name(shard), cached=self._cached)
        try:
            if (shard, place) not in self._sums:
                record = self._stored.manifest.shards[shard]
                self._sums[shard, place] = parse_header(read_header(reader, record, path), record, path)
        except BaseException:
            reader.close()
            raise
        return reader
