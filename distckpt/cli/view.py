"""The run in the folders that a command was given, and the checkpoint that its options choose."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from typer import BadParameter

from distckpt.cli.options import Direction
from distckpt.errors import CheckpointError, CheckpointNotFoundError
from distckpt.format.manifest import Commit
from distckpt.run import select
from distckpt.run.catalog import Catalog
from distckpt.run.run import Run


@dataclass(frozen=True)
class View:
    run: Run
    catalog: Catalog

    @staticmethod
    def of(folders: Sequence[str]) -> "View":
        """Refuses a folder that is not there, since a mistyped path must not pass for an empty run."""
        run = Run.open(folders)
        for storage in (folder.storage for folder in run.folders.values()):
            if not (os.path.exists(storage.url) or storage.names()):
                raise CheckpointNotFoundError(f"{storage.url} does not exist")
        return View(run, run.survey())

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
        wanted = parse_step(step, metric, mode)
        ranked_by = self.ranking(metric, mode) if wanted == "best" and self.catalog.commits else None
        return select.choose(self.catalog, wanted, ranked_by, self.run.where)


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
