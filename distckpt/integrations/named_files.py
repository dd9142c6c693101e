"""Checkpoints that a framework names, replaces and removes like files. Each is a run folder with one commit."""

import logging
import os
import secrets
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

from distckpt.checkpointer.core import Checkpointer
from distckpt.checkpointer.options import Options
from distckpt.errors import CheckpointError, CheckpointNotFoundError, InvalidArgumentError
from distckpt.monitor.stats import Stats
from distckpt.restore.checkpoint import Checkpoint, open_checkpoint
from distckpt.run.catalog import Catalog
from distckpt.run.garbage import delete_checkpoint, delete_orphans
from distckpt.run.run import Run, list_checkpoints
from distckpt.save.memory import Buffer
from distckpt.storage import lock, open_storage

MARK = "distckpt.named"  # an entry of each, which tells it from a run whose history must not be replaced
IN_FLIGHT = 2  # a framework saves "best" and "last" back to back
log = logging.getLogger("distckpt")


class Queue:
    """One process's saves and removals, which take effect in the order given."""

    def __init__(self, stats: Stats | None = None) -> None:
        self._options = Options(keep=1, stats=stats, record_attempts=False)
        self._thread = ThreadPoolExecutor(1, "distckpt-queue")
        self._jobs: dict[str, Future[None]] = {}  # the last for each path
        self._buffers: list[tuple[Future[None], Buffer]] = []  # with the save that last used each, oldest first
        self._failure: BaseException | None = None

    def save(self, path: str, state: Mapping[str, object], step: int) -> None:
        """Returns once the state is copied. Raises the failure of an earlier save."""
        if path in self._jobs:
            self._jobs[path].result()
        self._jobs = {name: job for name, job in self._jobs.items() if not job.done()}
        if _is_link_or_file(path):
            self._replace(path, state, step)
            return
        buffer = self._free_buffer()
        if self._failure:
            self.wait()
        checkpointer = Checkpointer.alone(path, state, self._options, buffer)
        try:
            _check_named(Run.open(path).survey(), path)
            checkpointer.continue_without_loading()
            checkpointer.save(checkpointer.track(state), step)
        finally:
            self._jobs[path] = job = self._thread.submit(self._finish, checkpointer)
            self._buffers.append((job, buffer))

    def remove(self, path: str) -> None:
        self._jobs[path] = self._thread.submit(self._remove, path)

    def wait(self) -> None:
        wait(self._jobs.values())
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def close(self) -> None:
        self._thread.shutdown()
        self._buffers, buffers = [], self._buffers
        for _, buffer in buffers:
            buffer.resize([])
        self.wait()

    def _free_buffer(self) -> Buffer:
        if not self._buffers or (len(self._buffers) < IN_FLIGHT and not self._buffers[0][0].done()):
            return Buffer()
        self._buffers[0][0].result()
        return self._buffers.pop(0)[1]

    def _replace(self, path: str, state: Mapping[str, object], step: int) -> None:
        """Writing through a link would replace its target, and a folder cannot be renamed over a file.

        Between the renames the old one has a name that `ckpt_path="last"` finds, or Lightning would start afresh.
        """
        target = Path(path)
        new = target.with_name(f".{target.name}.new")
        old = target.with_name(f"{target.stem}.old-{secrets.token_hex(4)}{target.suffix}")
        self.save(str(new), state, step)
        self.wait()
        try:
            os.rename(target, old)
            os.rename(new, target)
        except BaseException:
            if not os.path.lexists(target):
                os.rename(old, target)
            raise
        open_storage(target.parent).remove(old.name, durable=True)

    def _finish(self, checkpointer: Checkpointer) -> None:
        failure = checkpointer.shutdown()
        self._failure = self._failure or failure

    def _remove(self, path: str) -> None:
        if self._failure:
            log.warning("Keeping %s, since the save that was to succeed it failed", path)
            return
        try:
            remove(path)
        except (OSError, CheckpointError) as error:
            log.warning("Could not remove %s: %s", path, error)


def _is_link_or_file(path: str) -> bool:
    return os.path.islink(path) or os.path.isfile(path)


def _check_named(catalog: Catalog, path: str) -> None:
    if catalog.commits and MARK not in open_checkpoint(path).entries:
        raise InvalidArgumentError(f"{path} holds the checkpoints of a CheckpointManager: choose another path")


def remove(path: str) -> None:
    """Files that distckpt did not write stay, and with them the folder."""
    if _is_link_or_file(path):
        os.remove(path)
        return
    run = Run.open(path)
    catalog = run.survey()
    _check_named(catalog, path)
    failures = [failure for commit in catalog.all_commits for failure in delete_checkpoint(run, catalog, commit)]
    if failures := failures or delete_orphans(run, run.survey()):
        raise CheckpointError(f"cannot remove {failures[0]}")
    run.storage.remove(lock.NAME)
    run.storage.remove_folder("")


def open_named(path: str) -> Checkpoint:
    """A link is made before its target is committed. If that never was, the last commit beside it stands in."""
    try:
        return open_checkpoint(path)
    except CheckpointNotFoundError:
        if not (os.path.islink(path) or (os.path.isdir(path) and Path(path).name.startswith("last"))):
            raise
    found = []
    for sibling in Path(path).absolute().parent.glob(f"*{Path(path).suffix}"):
        with suppress(CheckpointError):
            found += list_checkpoints(sibling) if sibling.is_dir() else []
    if not found:
        raise CheckpointNotFoundError(
            f"the save of {path} never finished, nor did any other: remove it to start afresh"
        )
    newest = max(found, key=lambda info: info.created)
    log.warning("The save of %s never finished: taking %s", path, newest.path)
    return open_checkpoint(newest.path)
