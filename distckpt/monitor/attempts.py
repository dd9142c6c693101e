"""The record of a run's attempts: one small file for each, in a folder that no resume looks at."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from distckpt.background import Workers
from distckpt.format.schema import parse
from distckpt.format.seal import NewerFormatError, seal, unseal
from distckpt.storage import Storage

FOLDER = ".distckpt-attempts"
KIND = "distckpt-attempt"
MAX_BYTES = 1 << 16
_NAME = re.compile(r"[0-9]{13,}-[0-9a-f]{16}-[0-9]+\.json")
_READ_THREADS = 16
log = logging.getLogger("distckpt")

# How an attempt ended. The record of one that was killed, or is running, has no ending.
CLOSED = "closed"
STOPPED = "stopped"  # on request, or by Ctrl-C
RESUMED_AGAIN = "resumed_again"  # the same process went on from another resume or load
PREEMPTED = "preempted"
PEER_LOST = "peer_lost"
ERROR = "error"
KILLED, RUNNING, UNKNOWN = "killed", "running", "unknown"  # only in a report


class Point(NamedTuple):
    time: float  # a `time.time()`, as all times here
    step: int


@dataclass(frozen=True)
class Costs:
    """What saving took, on the rank that wrote the record. The seconds are sums."""

    saves: int = 0
    stall_seconds: float = 0.0
    wait_seconds: float = 0.0  # in blocking saves, `wait` and `close`
    durable_seconds: float = 0.0
    snapshots: int = 0
    snapshot_seconds: float = 0.0


@dataclass(frozen=True)
class Totals:
    """Sums over attempts, and over the restarts that followed them."""

    restarts: int = 0
    restarts_from_snapshots: int = 0
    crashes: int = 0  # restarts after an end that came with no chance to save
    steps: int = 0  # counting each time that one was done
    steps_redone: int = 0
    training_seconds: float = 0.0
    redone_seconds: float = 0.0  # after failures
    down_seconds: float = 0.0  # likewise
    costs: Costs = Costs()


@dataclass(frozen=True)
class Earlier:
    """Stands in for the attempts whose files were removed."""

    began: float
    until: float  # when the oldest of the others began
    totals: Totals


@dataclass(frozen=True)
class Process:
    machine: str  # equal where process ids mean the same
    pid: int
    created: float


@dataclass(frozen=True)
class Attempt:
    """One stretch of training, from a start or a resume to its end."""

    id: str
    run: str
    restarts: int  # as its commits have it, which leaves out the attempts that left nothing to resume
    world_size: int
    began: float  # when its manager was made, or its last resume began
    source: str  # "start", or the tier that it resumed from: "directory", "mirror", "snapshot" or "other"
    resume_seconds: float
    start: Point  # the step that it began from, and when it had that
    progress: tuple[Point, ...]  # completed steps: the first, the last, and a sample of the others
    counts_steps: bool  # it calls `maybe_save`. Otherwise `progress` has only the steps that it began to save.
    saved: tuple[Point, ...]  # a sample of its commits, with the last
    costs: Costs
    updated: float
    ending: str | None = None
    reason: str = ""
    process: Process | None = None  # the one that wrote this; None for an attempt that is known only from manifests
    earlier: Earlier | None = None
    diverged_at: int | None = None  # the first step at which it was seen to have diverged

    @property
    def last(self) -> Point:
        return self.progress[-1] if self.progress else self.start

    @property
    def file(self) -> str:
        return f"{FOLDER}/{int(self.began * 1000):013d}-{self.id}.json"


def write_attempt(storage: Storage, attempt: Attempt, *, durable: bool = False) -> None:
    storage.write(attempt.file, [seal(KIND, vars(attempt))], durable=durable)


def list_files(storage: Storage) -> tuple[list[str], list[str]]:
    """The attempts' files, oldest first, and the temporary files beside them."""
    names = sorted(storage.list(FOLDER))
    whole = [name for name in names if _NAME.fullmatch(name)]
    temporary = [name for name in names if _NAME.match(name) and name.endswith(".tmp")]
    return [f"{FOLDER}/{name}" for name in whole], [f"{FOLDER}/{name}" for name in temporary]


def read_attempts(storages: Iterable[Storage]) -> list[Attempt]:
    """The latest record of each attempt that any of these folders has, oldest attempt first."""
    files = [(storage, name) for storage in storages for name in list_files(storage)[0]]
    threads = Workers("read", _READ_THREADS)
    reads = [threads.submit(partial(_read, storage, name)) for storage, name in files]
    threads.close()
    found = sorted(filter(None, (read.result() for read in reads)), key=lambda each: (bool(each.ending), each.updated))
    return sorted({attempt.id: attempt for attempt in found}.values(), key=lambda attempt: attempt.began)


def _read(storage: Storage, name: str) -> Attempt | None:
    try:
        return parse(Attempt, unseal(KIND, storage.read(name, MAX_BYTES)))
    except FileNotFoundError:
        return None  # a running job has just removed it
    except (ValueError, OSError, NewerFormatError) as error:
        log.warning("Leaving out the record of an attempt, %s: %s", storage.path(name), error)
        return None
