"""The physical limit: a bare copy, hash and direct write of 1/N of the bytes, with no format, agreement or commit."""

import bisect
import ctypes
import errno
import itertools
import json
import mmap
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from xxhash import xxh3_64_intdigest as xxh3

from benchmarks.contenders.base import Contender
from benchmarks.states import State, local

BLOCK = 8 << 20
PAGE = 4096
THREADS = 4


def allocate(size: int, pinned: bool = False) -> Tensor:
    memory = mmap.mmap(-1, max(size, PAGE), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    memory.madvise(mmap.MADV_DONTFORK)
    buffer = torch.frombuffer(memory, dtype=torch.uint8)
    if pinned:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), len(buffer), 0))
    return buffer


def open_direct(path: str, flags: int) -> int:
    try:
        return os.open(path, flags | os.O_DIRECT, 0o666)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return os.open(path, flags, 0o666)


class Stream:
    """This rank's tensors as one run of bytes. Each rank owns 1/N of it, or all of it when they are shards."""

    def __init__(self, state: State) -> None:
        tensors = state.tensors().values()
        self.parts = [local(tensor).view(-1).view(torch.uint8) for tensor in tensors]
        self.starts = [0, *itertools.accumulate(len(part) for part in self.parts)]
        self.owners = range(dist.get_world_size())
        if any(isinstance(tensor, DTensor) for tensor in tensors):
            self.owners = [dist.get_rank()]
        self.share = -(-self.starts[-1] // (len(self.owners) * PAGE)) * PAGE
        self.blocks = range(0, self.share, BLOCK)

    def copy(self, owner: int, offset: int, buffer: Tensor, *, restore: bool = False) -> None:
        """Copy between `buffer` and the tensors, from `offset` in the owner's share."""
        start = self.owners.index(owner) * self.share + offset
        for index in range(bisect.bisect(self.starts, start) - 1, len(self.parts)):
            at = self.starts[index] - start
            if at >= len(buffer):
                break
            live = self.parts[index][max(-at, 0) : len(buffer) - at]
            staged = buffer[max(at, 0) :][: len(live)]
            target, source = (live, staged) if restore else (staged, live)
            if live.is_cuda:
                target.copy_(source, non_blocking=True)
            else:
                ctypes.memmove(target.data_ptr(), source.data_ptr(), len(live))
        if self.parts[0].is_cuda:
            torch.cuda.current_stream(self.parts[0].device).synchronize()


class Floor(Contender):
    """With `copies=2` each rank also sends its share to the next, which hashes and writes it."""

    def __init__(self, state: State, folder: str, *, copies: int = 1) -> None:
        super().__init__(state, folder)
        self.pinned = state.device.type == "cuda"
        self.writer, self.pool = ThreadPoolExecutor(1), ThreadPoolExecutor(THREADS)
        self.group = dist.new_group(backend="gloo") if copies > 1 else None
        self.scratch: dict[int, Tensor] = {}
        self.buffer = None

    def save(self, step):
        if self.buffer is None:
            self.stream = Stream(self.state)
            self.buffer = allocate(self.stream.share, self.pinned)
        self.stream.copy(self.rank, 0, self.buffer)
        return self.writer.submit(self._write, step)

    def allocates(self, step):
        return self.state.nbytes() // self.world if step == 1 else 0

    def resume(self, step):
        self._allocate_optimizer()
        for owner in self.stream.owners:
            self._read(f"{self.path(step)}/{owner}{'-copy' if self.group else ''}", owner)
        for parameter in self.state.frozen():  # nothing else shows that this is the base that was trained on
            xxh3(local(parameter.detach()).cpu().numpy())

    def _allocate_optimizer(self) -> None:
        """On huge pages, which are much quicker to touch for the first time."""
        sizes = [local(parameter).nbytes for parameter in self.state.trained().values() for _ in range(2)]
        pieces = iter(allocate(sum(sizes))[: sum(sizes)].split(sizes))

        def empty_like(like: Tensor) -> Tensor:
            piece = next(pieces).view(like.dtype).view(local(like).shape)
            if isinstance(like, DTensor):
                return DTensor.from_local(
                    piece, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
                )
            return piece

        self.state.allocate_optimizer(torch.empty_like if self.pinned else empty_like)
        self.stream = Stream(self.state)

    def _staged(self, offset: int) -> Tensor:
        return self.buffer[offset : offset + BLOCK]

    def _scratch(self, offset: int) -> Tensor:
        if (thread := threading.get_ident()) not in self.scratch:
            if self.pinned:
                torch.cuda.set_device(self.state.device)  # each thread starts on device 0
            self.scratch[thread] = allocate(BLOCK, self.pinned)
        return self.scratch[thread][: self.stream.share - offset]

    def _write(self, step: int) -> None:
        os.makedirs(self.path(step), exist_ok=True)
        if self.group is None:
            return self._write_file(f"{self.path(step)}/{self.rank}", self._staged, self.pool.map)
        after, before = (self.rank + 1) % self.world, (self.rank - 1) % self.world
        sends = [self.group.send([self._staged(offset)], after, offset // BLOCK) for offset in self.stream.blocks]

        def receive(offset: int) -> Tensor:
            self.group.recv([block := self._scratch(offset)], before, offset // BLOCK).wait()
            return block

        with ThreadPoolExecutor(1 + THREADS) as pool:
            own = pool.submit(self._write_file, f"{self.path(step)}/{self.rank}", self._staged, pool.map)
            self._write_file(f"{self.path(step)}/{before}-copy", receive, self.pool.map)
            own.result()
        for send in sends:
            send.wait()

    def _write_file(self, path: str, source, map_blocks) -> None:
        file = open_direct(path, os.O_WRONLY | os.O_CREAT)
        os.posix_fallocate(file, 0, self.stream.share)  # writes that extend a file would take turns

        def write(offset: int) -> int:
            block = source(offset).numpy()
            checksum = xxh3(block)
            os.pwrite(file, block, offset)
            return checksum

        Path(f"{path}.json").write_text(json.dumps(list(map_blocks(write, self.stream.blocks))))
        os.fsync(file)
        os.close(file)

    def _read(self, path: str, owner: int) -> None:
        file = open_direct(path, os.O_RDONLY)

        def read(offset: int) -> int:
            block = self._scratch(offset)
            os.preadv(file, [block.numpy()], offset)
            self.stream.copy(owner, offset, block, restore=True)
            return xxh3(block.numpy())

        if list(self.pool.map(read, self.stream.blocks)) != json.loads(Path(f"{path}.json").read_text()):
            raise RuntimeError(f"{path} is damaged")
        os.close(file)


class PlainTransfer(Floor):
    """Each rank moves its share to or from an object store in parallel blocks, with no checksums.

    A resume then hands the shares round, since every rank needs all of them; "download" is the time before that.
    """

    def __init__(self, state: State, folder: str) -> None:
        super().__init__(state, folder)
        self.store = fsspec.url_to_fs(folder)[0]
        self.pool = ThreadPoolExecutor(2 * THREADS)

    def _name(self, step: int, offset: int) -> str:
        return f"{self.path(step)}/{self.rank}-{offset}"

    def _write(self, step):
        def upload(offset: int) -> None:
            self.store.pipe_file(self._name(step, offset), self._staged(offset).numpy().tobytes())

        list(self.pool.map(upload, self.stream.blocks))

    def resume(self, step):
        def download(offset: int) -> None:
            self._staged(offset).numpy().data[:] = self.store.cat_file(self._name(step, offset))

        self._allocate_optimizer()
        self.buffer = allocate(self.stream.share, self.pinned)
        start = time.perf_counter()
        list(self.pool.map(download, self.stream.blocks))
        self.figures["download"] = [time.perf_counter() - start]
        for offset, owner in itertools.product(self.stream.blocks, self.stream.owners):
            block = self._staged(offset) if owner == self.rank else self._scratch(offset)
            dist.broadcast(block, owner)
            self.stream.copy(owner, offset, block, restore=True)

    def tidy(self, step):
        if step > 1:
            self.store.rm([self._name(step - 1, offset) for offset in self.stream.blocks])
