"""Carry out the read plan: read, pass on, check, and try other copies of whatever was damaged."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import Any

from distckpt.background import Workers
from distckpt.comm.ranks import Ranks, has, members
from distckpt.errors import CheckpointError, CorruptCheckpointError, UnreachableError
from distckpt.format.shard import BLOCK, SUM, checksums, parse_header, read_header
from distckpt.restore.plan import Needs, Transfer, own_reads, plan_transfers, united
from distckpt.run.folder import is_damage
from distckpt.run.stored import StoredCheckpoint
from distckpt.storage import Reader, aligned_buffer

THREADS = 4
REMOTE_THREADS = 8  # a request to an object store spends most of its time waiting
OPEN_FILES = 64
STOP_SECONDS = 2.0  # for reads in flight after an interruption
Sink = Callable[[int, int, memoryview], None]  # shard, offset in its data, checked bytes


@dataclass(frozen=True)
class _Fault:
    shard: int
    place: int
    is_damage: bool  # or else the place could not be reached
    message: str


@dataclass(frozen=True)
class _Lacking:
    shard: int


@dataclass(frozen=True)
class _Wants:
    spans: Any  # a list of (shard, Spans)


class Shards:
    """Reads the shards of one checkpoint, wherever they are. It belongs to one thread, and `read` is collective."""

    def __init__(self, stored: StoredCheckpoint) -> None:
        self.stored = stored
        self.run = stored.run
        self.group = stored.run.group
        self.manifest = stored.manifest
        self._sums: dict[tuple[int, int], bytes] = {}

    def read(self, needs: Sequence[Needs], sink: Sink) -> None:
        """Gives `sink` every needed block, or raises on all ranks. Damaged copies are noted in `stored`."""
        holders, damaged = self.stored.holders, self.stored.damaged
        sources = [self._in_fastest_tier(places) for places in holders]
        untried: dict[int, list[int]] = {}
        unreached: dict[int, str] = {}
        while True:
            with _Pass(self, sources, sink) as this:
                this.run(needs)
            reports = self.group.all_gather("what was read", this.report)
            for fault in reports.distinct(_Fault):
                if fault.is_damage:
                    damaged[fault.shard, fault.place] = fault.message
                else:
                    unreached[fault.shard] = fault.message
            lacking = sorted(each.shard for each in reports.distinct(_Lacking))
            if not lacking:
                return
            # One copy at a time from here on: two that are damaged in different blocks still make a whole.
            for shard in lacking:
                left = untried.setdefault(shard, sorted(holders[shard], key=lambda p: (shard, p) in damaged))
                left[:] = [place for place in left if [place] != sources[shard]]
                if not left and shard in unreached:
                    raise UnreachableError(unreached[shard])
                if not left:
                    reasons = [why for (number, _), why in sorted(damaged.items()) if number == shard]
                    raise CorruptCheckpointError("; ".join(reasons) or self.stored.describe_missing([shard]))
                sources[shard] = left[:1]
            needs = [{shard: united(spans) for shard, spans in this.missing.items()}]

    def _in_fastest_tier(self, places: list[int]) -> list[int]:
        fastest = min((self.run.places[place].tier for place in places), default=0)
        return [place for place in places if self.run.places[place].tier == fastest]

    def open(self, shard: int, place: int, cached: bool) -> tuple[Reader, bytes]:
        storage = self.run.folders[place].storage
        reader = storage.open(self.stored.shard_name(shard), cached=cached)
        try:
            if (shard, place) not in self._sums:
                record, path = self.manifest.shards[shard], storage.path(self.stored.shard_name(shard))
                self._sums[shard, place] = parse_header(read_header(reader, record, path), record, path)
        except BaseException:
            reader.close()
            raise
        return reader, self._sums[shard, place]


class _Pass:
    """One attempt at every needed block. It never stops short, since other ranks wait for what it is to send."""

    def __init__(self, shards: Shards, sources: list[list[int]], sink: Sink) -> None:
        self.shards, self.group, self.sink = shards, shards.group, sink
        self.missing: Needs = {}
        self._places = places = shards.run.places
        self._mine: list[int | None] = [
            next((place for place in found if place in shards.run.folders), None) for found in sources
        ]
        self._holders: list[Ranks] = [_union(places[place].ranks for place in found) for found in sources]
        self._faults: dict[tuple[int, int], _Fault] = {}  # by (shard, place)
        self._failure: BaseException | None = None
        self._cached = False
        self._blocks = 0  # in the largest transfer
        self._open: dict[int, tuple[Reader, bytes]] = {}
        self._given_up: set[int] = set()
        self._locks = [threading.Lock() for _ in sources]
        remote = any(place is not None and places[place].shared for place in set(self._mine))
        self._threads = REMOTE_THREADS if remote else THREADS
        self._workers = Workers("read", self._threads)
        self._free: list[memoryview] = []
        self._busy: deque[tuple[Future[None], memoryview]] = deque()
        self._stopped = False

    def __enter__(self) -> "_Pass":
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped = True  # after an interruption, no thread may go on writing into the user's tensors
        self._workers.close()
        # Nor may one be left inside torch, which would abort the process at exit, or reading a closed descriptor.
        self._workers.join(STOP_SECONDS)
        for reader, _ in list(self._open.values()):
            reader.close()

    def run(self, needs: Sequence[Needs]) -> None:
        # A shard that every rank has on its own host needs no plan. Any other is read once, for all who need it.
        near = {
            shard
            for shard, place in enumerate(self._mine)
            if place is not None and not self._places[place].shared and self._holders[shard] == self.group.everyone
        }
        far = [{shard: spans for shard, spans in part.items() if shard not in near} for part in needs]
        gathered = self.group.all_gather("what is needed", lambda: [_Wants(sorted(p.items())) for p in far if p])
        own: Needs = {}
        for part in needs:
            own |= {shard: united([*own.get(shard, ()), *spans]) for shard, spans in part.items() if shard in near}
        # When many ranks of a host read the same bytes, the page cache serves all but the first.
        self._cached = any(self._places[place].ranks.bit_count() > 2 for place in self.shards.run.folders)
        sizes = [sum(stop - start for spans in part.values() for start, stop in spans) for part in needs]
        self._cached &= 2 * sizes[0] > sum(sizes)

        for shard, spans in ((shard, spans) for part in far for shard, spans in part.items()):
            if not self._holders[shard]:
                self.missing[shard] = spans
        wants = [
            ({shard: spans for shard, spans in each.spans if self._holders[shard]}, ranks)
            for each, ranks in gathered.with_ranks(_Wants)
        ]
        shared, alone = plan_transfers(wants, self._holders, self.group.rank), own_reads(own, self.group.rank)
        self._blocks = max((transfer.stop - transfer.start for transfer in (*shared, *alone)), default=0)
        self._exchange(shared)
        for transfer in alone:
            self._submit(partial(self._read_and_deliver, transfer), self._buffer())
        self._drain(0)

    def report(self) -> list[object]:
        if self._failure:
            raise self._failure
        return [*self._faults.values(), *map(_Lacking, self.missing)]

    def _exchange(self, transfers: list[Transfer]) -> None:
        rank = self.group.rank
        to_read = (transfer for transfer in transfers if transfer.reader == rank)
        ahead: deque[tuple[Future[None], memoryview]] = deque()
        for transfer in transfers:
            while len(ahead) < self._threads and (upcoming := next(to_read, None)):
                buffer = self._buffer()
                ahead.append((self._workers.submit(partial(self._read, upcoming, buffer)), buffer))
            if transfer.reader == rank:
                future, buffer = ahead.popleft()
                self.group.wait(future)
            else:
                buffer = self._buffer()
            if transfer.receivers != 1 << transfer.reader:
                self.group.broadcast(self._message(transfer, buffer), transfer.reader, members(transfer.receivers))
            if has(transfer.receivers, rank):
                self._submit(partial(self._deliver, transfer, checked=transfer.reader == rank), buffer)
            else:
                self._free.append(buffer)

    def _buffer(self) -> memoryview:
        self._drain(self._threads)
        return self._free.pop() if self._free else aligned_buffer(self._blocks * (BLOCK + SUM) + 1)

    def _submit(self, job: Callable[[memoryview], None], buffer: memoryview) -> None:
        self._busy.append((self._workers.submit(partial(job, buffer)), buffer))

    def _drain(self, leave: int) -> None:
        while len(self._busy) > leave or (self._busy and self._busy[0][0].done()):
            future, buffer = self._busy.popleft()
            self.group.wait(future)
            self._free.append(buffer)

    def _size(self, transfer: Transfer) -> int:
        return (
            min(transfer.stop * BLOCK, self.shards.manifest.shards[transfer.shard].data_size) - transfer.start * BLOCK
        )

    def _message(self, transfer: Transfer, buffer: memoryview) -> memoryview:
        """The data, the checksums that its blocks should have, and a byte: whether the reader found them so."""
        return buffer[: self._size(transfer) + (transfer.stop - transfer.start) * SUM + 1]

    def _read(self, transfer: Transfer, buffer: memoryview) -> None:
        shard, size, message = transfer.shard, self._size(transfer), self._message(transfer, buffer)
        place = self._mine[shard]
        assert place is not None
        path = self.shards.run.folders[place].storage.path(self.shards.stored.shard_name(shard))
        message[size:] = bytes(len(message) - size)
        if self._stopped or shard in self._given_up:
            return
        try:
            with self._file(shard, place) as (reader, sums):
                reader.read_into(
                    self.shards.manifest.shards[shard].header_size + transfer.start * BLOCK, message[:size]
                )
            message[size:-1] = sums[transfer.start * SUM : transfer.stop * SUM]
            message[-1] = checksums(message[:size]) == message[size:-1]
            if not message[-1]:
                why = f"{path} is damaged: its data does not match its checksums"
                self._faults[shard, place] = _Fault(shard, place, True, why)
        except (CorruptCheckpointError, OSError, EOFError) as error:
            why = str(error) if path in str(error) else f"cannot read {path}: {error}"
            self._faults[shard, place] = _Fault(shard, place, is_damage(error, self._places[place].shared), why)
            self._given_up.add(shard)
        self.group.report_progress()

    def _deliver(self, transfer: Transfer, buffer: memoryview, *, checked: bool) -> None:
        size, message = self._size(transfer), self._message(transfer, buffer)
        data, expected = message[:size], bytes(message[size:-1])
        found = expected if checked and message[-1] else checksums(data)
        if message[-1] and found != expected:
            self._failure = CheckpointError(
                f"{self.shards.stored.shard_name(transfer.shard)} was damaged on its way from rank {transfer.reader}"
            )
        blocks = range(transfer.stop - transfer.start)
        good = [i for i in blocks if found[i * SUM : (i + 1) * SUM] == expected[i * SUM : (i + 1) * SUM]]
        for block in set(blocks).difference(good):
            self.missing.setdefault(transfer.shard, []).append((transfer.start + block, transfer.start + block + 1))
        try:
            for start, stop in () if self._stopped else united((block, block + 1) for block in good):
                self.sink(transfer.shard, (transfer.start + start) * BLOCK, data[start * BLOCK : stop * BLOCK])
        except Exception as error:
            self._failure = error

    def _read_and_deliver(self, transfer: Transfer, buffer: memoryview) -> None:
        self._read(transfer, buffer)
        self._deliver(transfer, buffer, checked=True)

    @contextmanager
    def _file(self, shard: int, place: int) -> Iterator[tuple[Reader, bytes]]:
        with self._locks[shard]:
            opened = self._open.get(shard) or self.shards.open(shard, place, self._cached)
            if len(self._open) < OPEN_FILES:
                self._open[shard] = opened
        try:
            yield opened
        finally:
            if self._open.get(shard) is not opened:
                opened[0].close()


def _union(masks: Iterable[Ranks]) -> Ranks:
    return reduce(or_, masks, 0)
