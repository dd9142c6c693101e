"""Ray's own folder for each commit: hard links to its files, or copies of them.

Ray deletes a reported folder when it sees fit, and fails if someone else has. So it is never given one of the run's.
"""

import math
import os
import posixpath
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from pyarrow.fs import FileSelector

import distckpt
from distckpt.integrations.ray import internals
from distckpt.integrations.ray.options import RUN_FOLDER, RunSetup

MANIFEST = "manifest.json"
COPY_THREADS = 16
# A path in Ray's filesystem, and metrics. Plain values, since they pass through an actor that would import any class.
RayReport = tuple[str, dict[str, float]]


class Handover:
    """Rank 0's work for Ray, on a thread of its own. Any thread may give it tasks, and one takes the reports."""

    def __init__(self, setup: RunSetup, storage: Any, reported: Iterable[str]) -> None:
        """`reported` are the paths on Ray's list."""
        self._setup = setup
        self._filesystem = storage.storage_filesystem
        self._run_path = f"{storage.experiment_fs_path}/{RUN_FOLDER}"
        self._prefix = f"{storage.experiment_fs_path}/checkpoint_distckpt_"
        self._made = set(reported)
        self._ready: deque[RayReport | str] = deque()
        self._thread = ThreadPoolExecutor(1, "distckpt-ray")

    def add(self, pending: distckpt.PendingSave) -> None:
        """Make the folder for this save, once it is committed."""
        self.submit(partial(self._add, pending))

    def catch_up(self, *, mirror_is_idle: bool = False) -> None:
        """Make the folders for all commits that follow the last one which Ray has."""
        self.submit(partial(self._catch_up, mirror_is_idle))

    def prune(self) -> None:
        """Take from Ray what `keep` has removed from the run."""
        if self._setup.prunes_rays_list:
            self.submit(self._prune)

    def submit(self, task: Callable[[], None]) -> None:
        self._thread.submit(self._run, task)

    def wait(self) -> None:
        self._thread.submit(lambda: None).result()

    def take(self) -> RayReport | str | None:
        """The next report that is ready, or why a task has failed."""
        return self._ready.popleft() if self._ready else None

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _run(self, task: Callable[[], None]) -> None:
        try:
            task()
        except Exception as error:  # whatever it is, the training thread raises it on all ranks
            self._ready.append(f"cannot hand the checkpoints in {self._setup.shared} to Ray: {error!r}")

    def _add(self, pending: distckpt.PendingSave) -> None:
        try:
            info = pending.result()
        except distckpt.CheckpointError:  # the manager's next call raises it
            return
        if not info.diverged and self._path_for(info) not in self._made:
            self._make_folder(info)

    def _catch_up(self, mirror_is_idle: bool) -> None:
        commits = distckpt.list_checkpoints(self._setup.shared)
        if commits and self._setup.has_local_disks and not mirror_is_idle and self._lacks_one_of_the_best(commits):
            return
        new: list[distckpt.CheckpointInfo] = []
        for info in commits:
            if self._path_for(info) in self._made:
                new.clear()
            elif not (info.diverged or info.rolled_back):
                new.append(info)
        for info in new:
            self._make_folder(info)

    def _lacks_one_of_the_best(self, uploaded: list[distckpt.CheckpointInfo]) -> bool:
        """A mirror that lags takes the newest commit first and the best ones after it. Ray must get them in order."""
        keep = self._setup.options["keep"]
        if not (isinstance(keep, distckpt.Keep) and keep.best and (metric := keep.metric)):
            return False
        on_disk = distckpt.list_checkpoints(self._setup.directory)
        scored = [info for info in on_disk if not (info.diverged or math.isnan(info.metrics.get(metric, math.nan)))]
        best = sorted(scored, key=lambda info: info.metrics[metric], reverse=keep.mode == "max")[: keep.best]
        times = [info.created for info in uploaded]
        return any(info.created < times[-1] and info.created not in times for info in best)

    def _prune(self) -> None:
        if staying := set(map(self._path_for, distckpt.list_checkpoints(self._setup.shared))):
            for path in internals.withdraw_checkpoints(self._prefix, staying):
                self._remove(path)

    def _path_for(self, info: distckpt.CheckpointInfo) -> str:
        """A step may be saved twice, and Ray must not list one path twice."""
        return f"{self._prefix}{posixpath.basename(info.path)}_{info.created:%Y-%m-%d_%H-%M-%S.%f}"

    def _make_folder(self, info: distckpt.CheckpointInfo) -> None:
        source, target = f"{self._run_path}/{posixpath.basename(info.path)}", self._path_for(info)
        self._remove(target)  # an earlier attempt may have begun it
        self._filesystem.create_dir(target)
        files = self._filesystem.get_file_info(FileSelector(source, allow_not_found=True))
        names = [file.base_name for file in files if file.is_file and file.extension != "tmp"]
        copy = partial(self._copy, source, target)
        with ThreadPoolExecutor(COPY_THREADS) as threads:
            list(threads.map(copy, (name for name in names if name != MANIFEST)))
        copy(MANIFEST)
        # A commit loses its manifest before any other file. So if it is still there, no file of it was missed.
        if target not in map(self._path_for, distckpt.list_checkpoints(info.path)):
            self._remove(target)
            return
        self._made.add(target)
        self._ready.append((target, {"step": info.step, **info.metrics}))

    def _copy(self, source: str, target: str, name: str) -> None:
        """A file may go meanwhile, as those of a commit that this one replaces do."""
        source, target = f"{source}/{name}", f"{target}/{name}"
        if self._filesystem.type_name == "local":
            with suppress(OSError):  # not every filesystem has hard links
                return os.link(source, target)
        try:
            self._filesystem.copy_file(source, target)
        except OSError:
            if self._filesystem.get_file_info(source).is_file:
                raise

    def _remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._filesystem.delete_dir(path)
