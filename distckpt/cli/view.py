"""The checkpoints in the folders that a command was given, and the one that its options choose."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from typer import BadParameter

from distckpt import policy
from distckpt.cli import display
from distckpt.cli.options import Direction
from distckpt.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError
from distckpt.format.manifest import Commit, Manifest, parse_manifest
from distckpt.run.catalog import Catalog, open_storages, scan
from distckpt.run.folder import MANIFEST, RunFolder, inside
from distckpt.storage import Storage


@dataclass(frozen=True)
class View:
    storages: list[Storage]
    catalog: Catalog

    @staticmethod
    def of(folders: Sequence[str]) -> "View":
        """Refuses a folder that is not there, since a mistyped path must not pass for an empty run."""
        for storage in (storages := open_storages(folders)):
            if not (os.path.exists(storage.url) or storage.list()):
                raise CheckpointNotFoundError(f"{storage.url} does not exist")
        return View(storages, scan(storages))

    @property
    def where(self) -> str:
        return ", ".join(storage.url for storage in self.storages)

    def path(self, commit: Commit) -> str:
        return self.storages[self.catalog.manifest_holders(commit)[0]].path(self.catalog.folders[commit.id])

    def resumed(self) -> Commit | None:
        """What a job that saw these folders would take, unless it then found a checksum wrong."""
        return next(filter(self.catalog.is_whole, self.catalog.line()), None)

    def ranking(self, metric: str | None, mode: Direction | None) -> tuple[str, Literal["min", "max"]]:
        """The metric and mode that the options name, or else those of the run's Keep."""
        commits = self.catalog.commits
        own_metric, own_mode = next((each.ranked_by for each in reversed(commits) if each.ranked_by), (None, None))
        metric = metric or own_metric
        known = sorted({name for commit in commits for name in commit.metrics})
        if metric is None or metric not in known:
            problem = f"no checkpoint has the metric {metric!r}" if metric else "the run's Keep names no metric"
            raise CheckpointError(f"{problem}: pass --metric and --mode (its metrics: {', '.join(known) or 'none'})")
        if mode is None and metric != own_metric:
            raise CheckpointError(f"the run does not say whether a low or a high {metric} is best: pass --mode")
        return metric, "max" if (mode.value if mode else own_mode) == "max" else "min"

    def choose(self, step: str | None, metric: str | None, mode: Direction | None) -> Commit:
        wanted, commits = parse_step(step, metric, mode), self.catalog.commits
        if isinstance(wanted, int):
            return self.catalog.at_step(wanted, self.where)[0]
        line = self.catalog.line()
        if not line and self.catalog.problems:
            raise CorruptCheckpointError(self.catalog.problems[0])
        if not line:
            raise CheckpointNotFoundError(f"{self.where} holds no distckpt checkpoint")
        for problem in self.catalog.problems:
            display.complain("warning", problem)
        if wanted == "best":
            metric, direction = self.ranking(metric, mode)
            if not (ranked := policy.best(commits, metric, direction)):
                raise CheckpointError(f"{metric} is NaN in every checkpoint of {self.where}")
            return commits[ranked[0]]
        if (commit := self.resumed() or line[0]) != line[0]:
            display.complain("warning", f"step {line[0].step} is incomplete here, so this takes step {commit.step}")
        return commit

    def manifest(self, commit: Commit, place: int | None = None) -> tuple[bytes, Manifest]:
        """A commit's manifest, as bytes and parsed."""
        storage = self.storages[self.catalog.manifest_holders(commit)[0] if place is None else place]
        folder = self.catalog.folders[commit.id]
        try:
            manifest = parse_manifest(raw := RunFolder(storage).read_manifest(folder))
        except (ValueError, FileNotFoundError) as error:
            raise CorruptCheckpointError(f"{storage.path(inside(folder, MANIFEST))} cannot be read: {error}") from error
        if manifest.commit.id != commit.id:
            raise CheckpointNotFoundError(f"step {commit.step} was saved again just now: repeat the command")
        return raw, manifest

    def has_lost(self, commit: Commit) -> bool:
        """Whether a running job has removed or replaced the checkpoint since this view was made."""
        now = scan(self.storages)
        return commit.id not in now.folders


def parse_step(step: str | None, metric: str | None, mode: Direction | None) -> int | Literal["best"] | None:
    if step == "best" or (step is None and (metric or mode)):
        return "best"
    if step is not None and not re.fullmatch("[0-9]+", step):
        raise BadParameter(f"--step takes a step's number or 'best', not {step!r}")
    return None if step is None else int(step)


def step_number(folders: Sequence[str], step: str | None, metric: str | None, mode: Direction | None) -> int | None:
    """The step that the options mean, for a source that may be of any format."""
    wanted = parse_step(step, metric, mode)
    return View.of(folders).choose(step, metric, mode).step if wanted == "best" else wanted


def split_step_folder(location: str) -> tuple[str, str]:
    """The run folder, and the step folder's name if the location is one."""
    match = re.fullmatch(r"(.*/)?(step-[0-9]{8,})/*", location)
    return (match[1] or ".", match[2]) if match else (location, "")
