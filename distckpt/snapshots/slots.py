"""One rank's slots: memfds that it writes snapshots into, and that its keeper holds too."""

import ctypes
import mmap
import os
import threading
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import torch

from distckpt.background import spawn
from distckpt.format import slot as slot_format
from distckpt.format.slot import Extent, read_contents
from distckpt.processes import ProcessId
from distckpt.save import cuda
from distckpt.save.memory import Region
from distckpt.snapshots.keeper import client
from distckpt.storage import Storage
from distckpt.storage.memory import map_in, shared_buffer

OWN, RECEIVED = "own", "received"  # what a slot is for: this rank's state, or the shards that lag behind it
Wanted = dict[str, tuple[int, int]]  # by purpose: how many slots, and the bytes of each
_PUNCH_HOLE_AND_KEEP_SIZE = 3


class Slot:
    """One thread at a time writes a snapshot into it: `begin`, fill the regions, then `add` and `publish` files.

    Another thread may close it meanwhile. Writing then raises OSError.
    """

    def __init__(self, purpose: str, descriptor: int | None = None) -> None:
        self.purpose = purpose
        self.descriptor = os.memfd_create("distckpt-slot") if descriptor is None else descriptor
        contents = read_contents(self.descriptor)
        self.snapshot = contents.note.id if contents else None
        self._memory = memoryview(b"")
        self._locks: cuda.PageLocks | None = None
        self._preparing: Future[None] | None = None  # in the background, until that is known to have succeeded
        self._stop = threading.Event()
        self._files: dict[str, Extent] = {}
        self._end = 0
        self._is_trimmed = False  # of what a larger snapshot has left
        self._writing = threading.Lock()  # so that nothing is written to a descriptor that has become another file's

    @property
    def nbytes(self) -> int:
        """Of memory, where the file's size may include holes."""
        return os.fstat(self.descriptor).st_blocks * 512

    def reserve(self, nbytes: int, device: torch.device | None) -> None:
        """Allocate, map and page-lock its memory: see `is_ready` if that is more than one part. The contents stay."""
        self._stop_preparing()
        if nbytes <= cuda.LOCK_BYTES:
            self._prepare(nbytes, device)
        else:
            self._preparing = spawn(partial(self._prepare, nbytes, device))

    def is_ready(self, *, wait: bool = False) -> bool:
        """Like `reserve`, it raises OSError for memory whose lack would be a SIGBUS later."""
        if self._preparing and (wait or self._preparing.done()):
            self._preparing.result()
            self._preparing = None
        return not self._preparing

    def clear(self) -> None:
        with self._writing:
            slot_format.clear(self.descriptor)
        self.snapshot = None

    def begin(self, snapshot: str) -> None:
        """Give up the snapshot that it holds."""
        self.clear()
        if not self._is_trimmed:
            self._free_from(len(self._memory))
        self.snapshot, self._files, self._end, self._is_trimmed = snapshot, {}, len(self._memory), True

    def regions(self, extents: Sequence[Extent]) -> list[Region]:
        """Memory for the shards, good until the next `reserve`."""
        return [Region(self._memory[offset : offset + size], offset) for offset, size in extents]

    def add(self, files: Mapping[str, Extent | bytes | memoryview]) -> None:
        """Each file is a region that has been filled, or small enough to be appended."""
        for name, file in files.items():
            if isinstance(file, Extent):
                self._files[name] = file
            else:
                with self._writing:
                    self._files[name] = slot_format.append(self.descriptor, self._end, file)
                self._end += len(file)

    def publish(self) -> None:
        """From here on, the files that have been added survive this process."""
        with self._writing:
            self._end += slot_format.publish(self.descriptor, self._end, self._files).size

    def close(self, *, free: bool) -> None:
        """With `free` the memory goes even though forked children, such as a DataLoader's workers, have the memfd."""
        self._stop_preparing()
        self._unmap()
        if free:
            self._free_from(0)
        with self._writing:
            os.close(self.descriptor)
            self.descriptor = -1

    def _prepare(self, nbytes: int, device: torch.device | None) -> None:
        if not self._locks or nbytes != len(self._memory):
            self._unmap()
            os.posix_fallocate(self.descriptor, nbytes - 1, 1)  # the file must be as long as its mapping
            self._memory, self._is_trimmed = shared_buffer(self.descriptor, nbytes), False
            self._locks = cuda.PageLocks(self._memory)
        for start in range(0, nbytes, cuda.LOCK_BYTES):
            if self._stop.is_set():
                return
            end = min(start + cuda.LOCK_BYTES, nbytes)
            os.posix_fallocate(self.descriptor, start, end - start)
            map_in(self._memory[start:end])
            self._locks.resize(max(end, self._locks.nbytes), device)

    def _stop_preparing(self) -> None:
        if self._preparing:
            self._stop.set()
            self._preparing.exception()
            self._stop.clear()
            self._preparing = None

    def _unmap(self) -> None:
        if self._locks:
            self._locks.resize(0, None)
        self._memory, self._locks = memoryview(b""), None

    def _free_from(self, offset: int) -> None:
        """By a hole: a shorter file would be a SIGBUS for an abandoned writer that still reads it."""
        offset += -offset % mmap.PAGESIZE
        with self._writing:
            if (size := os.fstat(self.descriptor).st_size) > offset:
                # Python has no call for it but on a mapping, for which `ulimit -v` may leave no room.
                hole = ctypes.c_int64(offset), ctypes.c_int64(size - offset)
                ctypes.CDLL(None).fallocate(self.descriptor, _PUNCH_HOLE_AND_KEEP_SIZE, *hole)


class KeeperLink:
    """One manager's dealings with its keeper. For the caller's thread; nothing here is collective."""

    def __init__(self, owner: ProcessId, holder: str, storage: Storage, location: str, timeout: float) -> None:
        """`owner` is the process whose life the keeper shares, and `location` how the keeper can open `storage`."""
        self.name = client.keeper_name(owner)
        self.folder = storage.identity()
        self._owner = owner
        self._holder = holder
        self._location = location
        self._timeout = timeout
        self._process: ProcessId | None = None

    @property
    def has_died(self) -> bool:
        return self._process is not None and not self._process.is_running()

    def fetch(self) -> list[tuple[int, Slot]]:
        """The slots that earlier ranks have left, each with the rank that had it. The caller closes them."""
        try:
            found, _ = client.request(
                self.name, self._timeout, "fetch", folder=self.folder, reader=ProcessId.of(os.getpid())
            )
        except (ConnectionError, PermissionError):  # no keeper of ours is listening
            return []
        return [(rank, Slot(purpose, descriptor)) for (rank, purpose), descriptor in found]

    def hold(self, rank: int, slots: Collection[Slot]) -> None:
        """Have the keeper hold these, and no others of this manager's. Starts a keeper if none runs."""
        _, process = client.request_or_start(
            self._owner,
            self._timeout,
            "hold",
            [slot.descriptor for slot in slots],
            holder=self._holder,
            process=ProcessId.of(os.getpid()),
            folder=self.folder,
            location=self._location,
            labels=[(rank, slot.purpose) for slot in slots],
        )
        self._process = ProcessId(*process)

    def let_go(self) -> None:
        self._tell("let_go", holder=self._holder)

    def free(self) -> None:
        """Have it drop this run folder's slots, of managers that have let go or died."""
        self._tell("free", folder=self.folder)

    def finish_others(self) -> None:
        """Have it write and drop the slots of run folders that no running process has asked for."""
        self._tell("finish_unwanted")

    def write(self) -> None:
        self._tell("write", folder=self.folder)

    def _tell(self, kind: str, **fields: object) -> None:
        with suppress(ConnectionError, TimeoutError, PermissionError):  # no keeper of ours is listening
            client.request(self.name, self._timeout, kind, (), **fields)


class Slots:
    """The slots of one rank. It belongs to the caller's thread, and nothing in it is collective."""

    def __init__(self, keeper: KeeperLink, rank: int) -> None:
        self._keeper = keeper
        self._rank = rank
        self._slots: list[Slot] = []
        self._extra: Slot | None = None  # that `add_one` is preparing
        self._own_bytes = 0
        self._device: torch.device | None = None

    def adopt(self, slots: Collection[Slot], retained: Collection[str]) -> None:
        """Use slots that have survived, which saves their memory and their page faults."""
        self._slots += slots
        for slot in slots:
            if slot.snapshot not in retained:
                slot.clear()

    def clear(self) -> None:
        for slot in self._slots:
            slot.clear()

    def lacking_bytes(self, wanted: Wanted, retained: Collection[str]) -> int:
        """What `reserve` would allocate."""
        needed = sum(self._count(purpose, count, retained) * size for purpose, (count, size) in wanted.items())
        return max(0, needed - sum(slot.nbytes for slot in self._slots if slot.purpose in wanted))

    def reserve(self, wanted: Wanted, retained: Collection[str], device: torch.device | None) -> None:
        """For each purpose, have this many slots of this size, and no more. Raises OSError if memory is short."""
        self._own_bytes, self._device = wanted[OWN][1], device
        self._drop_extra()
        try:
            for purpose in (OWN, RECEIVED):
                count, size = wanted.get(purpose, (0, 0))
                count = self._count(purpose, count, retained)
                slots = sorted(self._of(purpose), key=lambda slot: slot.snapshot not in retained)
                if len(slots) > count:  # the keeper drops an inherited slot only once that has been this manager's
                    self._keeper.hold(self._rank, self._slots)
                for slot in slots[count:]:
                    self._slots.remove(slot)
                    slot.close(free=True)
                self._slots += [Slot(purpose) for _ in range(count - len(slots))]
                for slot in self._of(purpose) if size else ():
                    slot.reserve(size, device if purpose == OWN else None)
        finally:
            self._keeper.hold(self._rank, self._slots)

    def are_ready(self, *, wait: bool) -> bool:
        """After `reserve`. Raises OSError if memory is short."""
        return all(slot.is_ready(wait=wait) for slot in self._slots)

    @property
    def is_adding(self) -> bool:
        return self._extra is not None

    def add_one(self) -> bool:
        """One more slot for this rank's state, if the kernel gives the memory. Call it again while `is_adding`."""
        try:
            if not self._extra:
                self._extra = Slot(OWN)
                self._extra.reserve(self._own_bytes, self._device)
            if not self._extra.is_ready():
                return False
            self._keeper.hold(self._rank, [*self._slots, self._extra])
        except OSError:
            self._drop_extra()
            return False
        self._slots.append(self._extra)
        self._extra = None
        return True

    def free_slot(self, purpose: str, retained: Collection[str]) -> Slot | None:
        return next((slot for slot in self._of(purpose) if slot.snapshot not in retained), None)

    def replace_dead_keeper(self) -> None:
        if self._keeper.has_died:
            with suppress(OSError):  # the next snapshot tries again
                self._keeper.hold(self._rank, self._slots)

    def close(self, *, free: bool) -> None:
        """Without `free` the keeper goes on holding them."""
        self._drop_extra()
        slots, self._slots = self._slots, []
        for slot in slots:
            slot.close(free=free)
        self._keeper.let_go()
        if free:
            self._keeper.free()

    def _drop_extra(self) -> None:
        extra, self._extra = self._extra, None
        if extra:
            extra.close(free=True)

    def _of(self, purpose: str) -> list[Slot]:
        return [slot for slot in self._slots if slot.purpose == purpose]

    def _count(self, purpose: str, count: int, retained: Collection[str]) -> int:
        """At least one is free. After a restart with fewer ranks, one rank may have several slots of one snapshot."""
        held = [slot.snapshot for slot in self._of(purpose) if slot.snapshot in retained]
        return max(count, len(set(held)) + bool(count)) + len(held) - len(set(held))
