"""Checkpoints that a framework names, replaces and removes like files, from one process."""

import logging
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait

from distckpt.checkpointer import ending
from distckpt.checkpointer.core import Checkpointer
from distckpt.comm import Cluster
from distckpt.errors import CheckpointError
from distckpt.monitor.stats import Stats
from distckpt.run.run import Location
from distckpt.save.memory import Buffer
from distckpt.standalone import full_path, remove_checkpoint, start_save

IN_FLIGHT = 2  # a framework saves "best" and "last" back to back
log = logging.getLogger("distckpt")


class SaveQueue:
    """This process's background saves and removals of single checkpoints, which take effect in the order given.

    It belongs to the caller's thread, and never talks to other ranks. It keeps its staging memory from save to save.
    While it is closed it can be pickled, and the next `save` opens it again.
    """

    def __init__(self) -> None:
        self._stats = Stats()
        self._thread: ThreadPoolExecutor | None = None
        self._jobs: dict[str, Future[None]] = {}  # the last for each path
        self._buffers: list[tuple[Future[None], Buffer]] = []  # with the save that last used each, oldest first
        self._failure: BaseException | None = None

    def save(self, path: Location, state: Mapping[str, object], step: int = 0) -> None:
        """Like `save_checkpoint`. Returns once the state is copied, and raises the failure of an earlier save."""
        began, stalled_before = time.perf_counter(), self.stats().get("total_stall_seconds", 0.0)
        path = full_path(path)
        if path in self._jobs:
            self._jobs[path].result()
        self._jobs = {name: job for name, job in self._jobs.items() if not job.done()}
        buffer = self._free_buffer()
        try:
            if self._failure:
                self.wait()
            checkpointer, _ = start_save(Cluster.alone, path, state, step, buffer=buffer, stats=self._stats)
        except BaseException:
            buffer.close()
            raise
        self._jobs[path] = job = self._executor().submit(self._finish, checkpointer)
        self._buffers.append((job, buffer))
        stall = time.perf_counter() - began  # with any wait for an earlier save, which the Checkpointer does not see
        self._stats.set(stall_seconds=stall, total_stall_seconds=stalled_before + stall)

    def remove(self, path: Location) -> None:
        """Remove it once the saves before this call are committed, and not at all if one of them fails."""
        path = full_path(path)
        if self._thread:
            self._jobs[path] = self._thread.submit(self._remove, path)
        else:
            remove_checkpoint(path)

    def wait(self) -> None:
        """Return once all is done, or raise the failure of a save."""
        wait(self._jobs.values())
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def stats(self) -> dict[str, float]:
        """As `CheckpointManager.stats`, over all of its saves."""
        return self._stats.read()

    def close(self) -> None:
        """Wait, and free the staging memory."""
        if self._thread:
            self._thread.shutdown()
        for _, buffer in self._buffers:
            buffer.close()
        self._thread, self._jobs, self._buffers = None, {}, []
        self.wait()

    def _executor(self) -> ThreadPoolExecutor:
        self._thread = self._thread or ThreadPoolExecutor(1, "distckpt-queue")
        return self._thread

    def _free_buffer(self) -> Buffer:
        if not self._buffers or (len(self._buffers) < IN_FLIGHT and not self._buffers[0][0].done()):
            return Buffer()
        self._buffers[0][0].result()
        return self._buffers.pop(0)[1]

    def _finish(self, checkpointer: Checkpointer) -> None:
        failure = ending.shutdown(checkpointer)
        self._failure = self._failure or failure

    def _remove(self, path: Location) -> None:
        if self._failure:
            log.warning("Keeping %s, since the save that was to succeed it failed", path)
            return
        try:
            remove_checkpoint(path)
        except (OSError, CheckpointError) as error:
            log.warning("Could not remove %s: %s", path, error)
