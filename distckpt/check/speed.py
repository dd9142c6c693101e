"""How fast all ranks together write and read, through the calls that a save and a resume use."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from xxhash import xxh3_64_intdigest as checksum

from distckpt.check.findings import OK, Finding, failure, format_seconds, gather
from distckpt.check.operations import WRONG_BYTES
from distckpt.check.scratch import Scratch
from distckpt.comm import Group
from distckpt.errors import CorruptCheckpointError
from distckpt.save.write import WRITE_THREADS
from distckpt.sizes import format_size
from distckpt.storage import ALIGNMENT, aligned_buffer

_BLOCK_BYTES = 8 << 20
_FIRST_FILE_BYTES = 1 << 20
_LEAST_SECONDS, _ENOUGH_SECONDS = 0.4, 1.5  # of the round that counts


@dataclass(frozen=True)
class _Took:
    seconds: float


class _TrialFailedError(Exception):
    """Raised on all ranks alike."""

    def __init__(self, findings: list[Finding]) -> None:
        self.findings = findings


def measure_speed(group: Group, scratch: Scratch, most_bytes: int) -> list[Finding]:
    """Collective. The files grow fourfold until a round takes long enough to time, so slow storage gets little.

    Each rank has at most `most_bytes` on the storage at a time.
    """
    largest = max(most_bytes // WRITE_THREADS // ALIGNMENT, 1) * ALIGNMENT
    size = min(_FIRST_FILE_BYTES, largest)
    block = aligned_buffer(min(_BLOCK_BYTES, largest))
    block[:] = os.urandom(len(block))  # A filesystem may compress.
    names = [scratch.name(f"shard-{number}") for number in range(WRITE_THREADS)]

    def blocks(size: int) -> Iterator[memoryview]:
        for offset in range(0, size, len(block)):
            if scratch.cancelled.is_set():
                raise CancelledError
            yield block[: size - offset]
            group.report_progress()

    def write(name: str, size: int) -> None:
        scratch.storage.write(name, blocks(size))

    def read(name: str, size: int, expected: dict[int, int]) -> None:
        buffer = aligned_buffer(len(block))
        with closing(scratch.storage.open(name)) as reader:
            for number, written in enumerate(blocks(size)):
                reader.read_into(number * len(block), buffer[: len(written)])
                if checksum(buffer[: len(written)]) != expected[len(written)]:
                    raise CorruptCheckpointError

    slowest = partial(_slowest, group, scratch)
    try:
        commit_seconds = slowest("write", [partial(scratch.storage.write, scratch.name("manifest"), [b"{}"])])
        write_seconds = commit_seconds
        while True:
            slowest("delete", [scratch.empty])
            before, write_seconds = write_seconds, slowest("write", [partial(write, name, size) for name in names])
            if size == largest or shows_bandwidth(write_seconds, before):
                break
            size = min(4 * size, largest)
        expected = {length: checksum(block[:length]) for length in (len(block), size % len(block))}
        read_seconds = slowest("read", [partial(read, name, size, expected) for name in names])
        slowest("delete", [scratch.empty])
    except _TrialFailedError as error:
        return error.findings
    total = size * len(names) * group.world
    commit = f"{format_seconds(commit_seconds)} to make a small file durable"
    return [
        _rate("write", total, write_seconds),
        _rate("read", total, read_seconds),
        Finding("latency", OK, commit, values={"commit_seconds": commit_seconds}),
    ]


def shows_bandwidth(seconds: float, before: float) -> bool:
    """Whether a round will do. One that took hardly longer than the smaller one before it has timed the latency."""
    return seconds >= _ENOUGH_SECONDS or (seconds >= _LEAST_SECONDS and seconds >= 3 * before)


def _slowest(group: Group, scratch: Scratch, name: str, jobs: list[Callable[[], None]]) -> float:
    """Collective. The seconds in which the slowest rank does its jobs, side by side."""
    problems: list[Finding] = []

    def timed() -> list[_Took]:
        began = time.perf_counter()
        for future in [scratch.start(job) for job in jobs]:
            try:
                group.wait(future)
            except OSError as error:
                problems.append(failure(name, error))
            except (EOFError, CorruptCheckpointError):
                problems.append(WRONG_BYTES)
        return [_Took(time.perf_counter() - began)]

    seconds = max(took.seconds for took in group.all_gather(name, timed).distinct(_Took))
    if found := gather(group, f"{name} failures", lambda: problems):
        raise _TrialFailedError(found)
    return seconds


def _rate(verb: str, nbytes: int, seconds: float) -> Finding:
    text = f"{format_size(nbytes / seconds)}/s, measured on {format_size(nbytes)}"
    return Finding(f"{verb} speed", OK, text, values={f"{verb}_bytes_per_second": nbytes / seconds})
