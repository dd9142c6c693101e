"""The `copy` command."""

from typing import Annotated

from typer import Argument

from distckpt.cli import display
from distckpt.cli.options import Folders, Json, Metric, Mode, Step
from distckpt.cli.view import View, split_step_folder
from distckpt.errors import CheckpointError
from distckpt.run.copy import copy_checkpoint
from distckpt.run.folder import step_folder
from distckpt.storage import open_storage


def copy(
    folders: Folders,
    destination: Annotated[str, Argument(metavar="DST", help="The run folder or URL that receives the checkpoint.")],
    step: Step = None,
    metric: Metric = None,
    mode: Mode = None,
    json: Json = False,
) -> None:
    """Copy one whole checkpoint, checking every byte on the way."""
    view = View.of(folders)
    commit = view.choose(step, metric, mode)
    run, name = split_step_folder(destination)
    if name not in ("", step_folder(commit.step)):
        raise CheckpointError(f"step {commit.step} cannot go into {name}: name the run folder instead")
    target = open_storage(run)
    with display.progress("copying") as report:
        done = copy_checkpoint(view.run, view.catalog, commit, target, report)
    for reason in done.damaged.values():
        display.complain("warning", f"{reason}; taking another copy")
    path = target.path(step_folder(commit.step))
    if json:
        return display.emit({"step": commit.step, "path": path, "nbytes": commit.nbytes})
    display.say(f"copied step {commit.step} to {path} ({display.size(commit.nbytes)})")
