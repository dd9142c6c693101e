"""A reader's hold on checkpoints: a file in the run folder that asks the job not to prune them yet.

The reader renews it while it lives, so one that has been killed holds nothing for long.
"""

import logging
import re
import secrets
import threading
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from distckpt.background import spawn
from distckpt.format.manifest import Commit
from distckpt.format.schema import parse
from distckpt.format.seal import NewerFormatError, seal, unseal
from distckpt.policy import Keep
from distckpt.storage import Storage

FOLDER = ".distckpt-holds"
RENEWAL_SECONDS = 30.0
EXPIRY_SECONDS = 600.0  # which leaves room for clocks that differ, and for a reader's restart
_KIND = "distckpt-hold"
_NAME = re.compile(r"[0-9a-f]{16}\.json")
_MAX_BYTES = 1 << 20
log = logging.getLogger("distckpt")


@dataclass(frozen=True)
class Hold:
    reading: tuple[str, ...]  # the ids of the checkpoints in use
    follows_from: int | None  # a follower is still to take the commits from this sequence number on
    renewed: float


def held(holds: Iterable[Hold], line: Sequence[Commit], keep: Keep | None) -> set[str]:
    """The ids that must stay. `line` is oldest first.

    A follower that falls behind holds more than its next checkpoint only where the job keeps the best by a score.
    """
    ids: set[str] = set()
    for hold in holds:
        ahead = [each for each in line if hold.follows_from is not None and each.sequence >= hold.follows_from]
        unscored = [each for each in ahead if keep and keep.best and keep.metric not in each.metrics]
        ids.update(hold.reading, (commit.id for commit in (*ahead[:1], *unscored)))
    return ids


def holds_in(storage: Storage) -> list[Hold]:
    """Those that have not expired."""
    return [hold for hold in _read_all(storage).values() if not _has_expired(hold)]


def _has_expired(hold: Hold) -> bool:
    return abs(time.time() - hold.renewed) > EXPIRY_SECONDS


def _read_all(storage: Storage) -> dict[str, Hold]:
    holds = {}
    for name in (f"{FOLDER}/{name}" for name in sorted(storage.list(FOLDER)) if _NAME.fullmatch(name)):
        with suppress(FileNotFoundError, PermissionError, ValueError, NewerFormatError):
            holds[name] = parse(Hold, unseal(_KIND, storage.read(name, _MAX_BYTES)))
    return holds


class HoldFile:
    """One reader's hold, in each of a run's folders, until `close`. A reader that cannot write there goes without."""

    def __init__(self, storages: Iterable[Storage]) -> None:
        self._storages = list(storages)
        self._name = f"{FOLDER}/{secrets.token_hex(8)}.json"
        self._hold: Hold | None = None
        self._lock = threading.RLock()
        self._closed = threading.Event()
        spawn(self._keep_renewing)

    def hold(self, reading: Collection[Commit], follows_from: int | None = None) -> None:
        """In place of what it held before."""
        hold = Hold(tuple(commit.id for commit in reading), follows_from, renewed=0.0)
        with self._lock:
            if hold != self._hold:
                self._hold = hold
                self._renew()

    def close(self) -> None:
        """Also removes what readers that were killed have left."""
        self._closed.set()
        with self._lock:
            self._hold = None
            for storage in self._storages:
                with suppress(OSError):  # it expires
                    storage.remove(self._name)
                    for name in [name for name, hold in _read_all(storage).items() if _has_expired(hold)]:
                        storage.remove(name)
                    storage.remove_folder(FOLDER)

    def _keep_renewing(self) -> None:
        while not self._closed.wait(RENEWAL_SECONDS):
            self._renew()

    def _renew(self) -> None:
        with self._lock:
            if self._hold is None:
                return
            raw = seal(_KIND, vars(replace(self._hold, renewed=time.time())))
            for storage in self._storages:
                try:
                    storage.write(self._name, [raw], durable=False)
                except OSError as error:
                    log.info("A job may prune what is being read, since %s is not writable: %s", storage.url, error)
