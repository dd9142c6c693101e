"""The only place in which a check writes."""

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar

from distckpt.background import spawn
from distckpt.storage import Storage
from distckpt.storage.local import LocalStorage

T = TypeVar("T")
log = logging.getLogger("distckpt")
_CLEANUP_SECONDS = 10.0


class Scratch:
    """One rank's own folder inside a run folder, under a name that no job looks at.

    Every rank must make its Scratch before any rank writes, since it notes which folders on the way did not exist.
    Work on it runs on threads that `start` makes, because storage may never answer. Nothing here is collective.
    """

    def __init__(self, storage: Storage, token: str, rank: int) -> None:
        self.storage = storage
        self.cancelled = threading.Event()  # long work looks at this
        self._token = token
        self.folder = self.folder_of(rank)
        self._work: list[Future[Any]] = []
        way = [Path(storage.url), *Path(storage.url).parents] if isinstance(storage, LocalStorage) else []
        self._new_folders = list(takewhile(lambda folder: not os.path.lexists(folder), way))

    def folder_of(self, rank: int) -> str:
        return f".distckpt-check-{self._token}-{rank}"

    def name(self, file: str) -> str:
        return f"{self.folder}/{file}"

    def start(self, function: Callable[[], T]) -> "Future[T]":
        future = spawn(function)
        self._work.append(future)
        return future

    def empty(self) -> None:
        for file in self.storage.list(self.folder):
            self.storage.remove(self.name(file))

    def close(self) -> None:
        """Remove all that the check has made, also after Ctrl-C. What cannot be removed is named in a warning."""
        self.cancelled.set()
        wait(self._work, _CLEANUP_SECONDS)
        removal = spawn(self._remove)
        error = removal.exception() if wait([removal], _CLEANUP_SECONDS).done else "the storage does not answer"
        if error:
            log.warning("Could not remove %s, so remove it by hand: %s", self.storage.path(self.folder), error)

    def _remove(self) -> None:
        if self.folder in self.storage.names():
            self.empty()
            self.storage.remove_folder(self.folder)
        for folder in self._new_folders:
            with suppress(OSError):  # Another rank is not done with it, or a job has begun to use it.
                folder.rmdir()
