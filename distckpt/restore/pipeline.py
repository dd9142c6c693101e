"""Move chunks from storage to the ranks that need them, with reading, sending and copying side by side."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial

from distckpt.background import Workers
from distckpt.comm import Group
from distckpt.comm.ranks import has, members
from distckpt.restore.chunks import ROOM_PER_BLOCK, ChunkReader
from distckpt.restore.plan import Transfer
from distckpt.restore.ring import Ring
from distckpt.storage import aligned_buffer

THREADS = 4
REMOTE_THREADS = 8  # a request to an object store spends most of its time waiting
STOP_SECONDS = 2.0  # for reads in flight after an interruption


class Pipeline:
    """The threads and buffers of one attempt at a read. It belongs to the caller's thread, which does all sending.

    `pass_along_chains` and `pass_around_ring` are collective. Leaving the context stops the threads.

    Args:
        blocks: The length of the longest transfer that it will be given.
    """

    def __init__(self, group: Group, chunks: ChunkReader, blocks: int, *, remote: bool) -> None:
        self._group, self._chunks = group, chunks
        self._buffer_bytes = blocks * ROOM_PER_BLOCK
        self._threads = REMOTE_THREADS if remote else THREADS
        self._readers = Workers("read", self._threads)
        self._copiers = Workers("copy", THREADS)  # apart, so that nothing that has arrived waits for a slow read
        self._free: list[memoryview] = []
        self._busy: deque[tuple[Future[None], memoryview]] = deque()

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *exception: object) -> None:
        self._chunks.stop()  # after an interruption, no thread may go on writing into the user's tensors
        # Nor may one be left inside torch, which would abort the process at exit, or reading a closed descriptor.
        for workers in (self._readers, self._copiers):
            workers.close()
            workers.join(STOP_SECONDS)
        self._chunks.close()

    def read_alone(self, transfers: Sequence[Transfer]) -> None:
        for transfer in transfers:
            self._submit(self._readers, partial(self._read_and_deliver, transfer), self._buffer())

    def pass_along_chains(self, transfers: Sequence[Transfer]) -> None:
        for transfer, buffer in self._fetch(transfers):
            if has(transfer.receivers, self._group.rank):
                self._deliver(transfer, buffer)
            else:
                self._free.append(buffer)

    def pass_around_ring(self, ring: Ring, all_gather: Callable[[memoryview], None]) -> None:
        """`all_gather` is given a buffer with a portion for each rank of the ring, and fills those of the others."""
        rank, portion_bytes = self._group.rank, ring.portion_blocks * ROOM_PER_BLOCK
        position = list(ring.shares).index(rank)
        fetches = ring.fetches(rank)
        due = deque(gather for gather, _ in fetches)
        fetched = self._fetch([transfer for _, transfer in fetches])
        held: deque[tuple[Transfer, memoryview]] = deque()  # of this rank's share, until it has all been in a portion
        # One buffer is checked and copied from while the other is filled.
        buffers = [aligned_buffer(len(ring.shares) * portion_bytes) for _ in range(2)]
        copying: list[list[Future[None]]] = [[], []]

        for number, portions in enumerate(ring.gathers()):
            while due and due[0] <= number:
                due.popleft()
                transfer, buffer = next(fetched)
                if has(transfer.receivers, rank):
                    held.append((transfer, buffer))
                else:
                    self._free.append(buffer)
            gathered = buffers[number % 2]
            for future in copying[number % 2]:
                self._group.wait(future)
            for part, message in _messages(portions[position], gathered[position * portion_bytes :]):
                self._chunks.copy_part(*held[0], part, message)
                if part.stop == held[0][0].stop:
                    self._deliver(*held.popleft())
            all_gather(gathered)
            arrived = [
                each
                for other, portion in enumerate(portions)
                if other != position
                for each in _messages(portion, gathered[other * portion_bytes :])
            ]
            copying[number % 2] = [
                self._copiers.submit(partial(self._deliver_all, arrived[first::THREADS]))
                for first in range(min(THREADS, len(arrived)))
            ]
        for future in (*copying[0], *copying[1]):
            self._group.wait(future)

    def finish(self) -> None:
        """Wait until the sink has had everything."""
        self._drain(0)

    def _fetch(self, transfers: Sequence[Transfer]) -> Iterator[tuple[Transfer, memoryview]]:
        """Each transfer with its message, once this rank has read or received that and has passed it on."""
        group = self._group
        to_read = (transfer for transfer in transfers if transfer.reader == group.rank)
        ahead: deque[tuple[Future[None], memoryview]] = deque()
        for transfer in transfers:
            while len(ahead) < self._threads and (upcoming := next(to_read, None)):
                buffer = self._buffer()
                ahead.append((self._readers.submit(partial(self._chunks.read, upcoming, buffer)), buffer))
            if transfer.reader == group.rank:
                future, buffer = ahead.popleft()
                group.wait(future)
            else:
                buffer = self._buffer()
            if transfer.receivers != 1 << transfer.reader:
                group.broadcast(self._chunks.message(transfer, buffer), transfer.reader, members(transfer.receivers))
            yield transfer, buffer

    def _deliver(self, transfer: Transfer, buffer: memoryview) -> None:
        checked = transfer.reader == self._group.rank
        self._submit(self._copiers, partial(self._chunks.deliver, transfer, checked=checked), buffer)

    def _deliver_all(self, messages: Sequence[tuple[Transfer, memoryview]]) -> None:
        for transfer, message in messages:
            self._chunks.deliver(transfer, message, checked=False)

    def _read_and_deliver(self, transfer: Transfer, buffer: memoryview) -> None:
        self._chunks.read(transfer, buffer)
        self._chunks.deliver(transfer, buffer, checked=True)

    def _buffer(self) -> memoryview:
        self._drain(self._threads)
        return self._free.pop() if self._free else aligned_buffer(self._buffer_bytes)

    def _submit(self, workers: Workers, job: Callable[[memoryview], None], buffer: memoryview) -> None:
        self._busy.append((workers.submit(partial(job, buffer)), buffer))

    def _drain(self, leave: int) -> None:
        while len(self._busy) > leave or (self._busy and self._busy[0][0].done()):
            future, buffer = self._busy.popleft()
            self._group.wait(future)
            self._free.append(buffer)


def _messages(parts: Sequence[Transfer], portion: memoryview) -> Iterator[tuple[Transfer, memoryview]]:
    """Each part, with the memory from where its message begins."""
    for part in parts:
        yield part, portion
        portion = portion[(part.stop - part.start) * ROOM_PER_BLOCK :]
