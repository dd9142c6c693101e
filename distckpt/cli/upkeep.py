"""The commands that change a run folder: prune, pin, unpin and request."""

from contextlib import suppress
from enum import Enum
from typing import Annotated

from typer import Argument, BadParameter, Option

from distckpt import policy
from distckpt.cli import display
from distckpt.cli.options import DryRun, Folders, Json, Metric, Mode, Step
from distckpt.cli.view import View, split_step_folder
from distckpt.errors import CheckpointError, CheckpointNotFoundError
from distckpt.format.manifest import Commit
from distckpt.policy.line import Line
from distckpt.policy.retention import unwanted
from distckpt.run.folder import Labels, RunFolder, step_folder
from distckpt.storage import open_storage


def prune(
    folders: Folders,
    last: Annotated[int | None, Option(min=1, help="Keep this many of the newest.")] = None,
    every: Annotated[int | None, Option(min=1, help="Keep the steps that are multiples of this.")] = None,
    best: Annotated[int | None, Option(min=1, help="Keep this many of the best.")] = None,
    metric: Metric = None,
    mode: Mode = None,
    dry_run: DryRun = False,
    json: Json = False,
) -> None:
    """Remove the checkpoints that no rule keeps. The newest and the pinned always stay."""
    if not (last or every or best):
        raise BadParameter("say what to keep, with --last, --every or --best")
    if not best and (metric or mode):
        raise BadParameter("--metric and --mode rank checkpoints for --best N, which is missing")
    view = View.of(folders)
    catalog, commits = view.catalog, view.catalog.commits
    line = catalog.line()  # refuses a folder that mixes runs, or that holds a newer format
    keep = policy.Keep(last, every, best, *(view.ranking(metric, mode) if best else (None, None)))
    doomed = unwanted(catalog, catalog.labels, keep, Line(line[0].run, line[0])) if line else set()
    resumed = view.resumed()
    # A step folder that the user copied to another name is theirs to delete.
    ours = [commit for commit in commits if catalog.folders[commit.id] in ("", step_folder(commit.step))]
    gone = [commit for commit in ours if commit.id in doomed and commit != resumed]
    steps = [commit.step for commit in gone]
    if not dry_run:
        _remove(view, steps)
    nbytes, kept = sum(commit.nbytes for commit in gone), [commit.step for commit in commits if commit not in gone]
    if json:
        return display.emit({"removed": steps, "kept": kept, "nbytes": nbytes, "dry_run": dry_run})
    verb = "would remove" if dry_run else "removed"
    rows = [(commit.step, display.size(commit.nbytes), verb if commit in gone else "kept") for commit in commits]
    display.table([">step", ">size", "outcome"], rows)
    display.say(f"{verb} {len(gone)} of {len(commits)} checkpoints, {display.size(nbytes)}")


def _remove(view: View, steps: list[int]) -> None:
    """By step, so that a commit which was replaced does not come back from a disk that missed the replacement."""
    ids = {commit.id for commit in view.catalog.all_commits if commit.step in steps}
    retired = []
    for folder, listing in zip(map(RunFolder, view.storages), view.catalog.listings, strict=True):
        for name in sorted(listing.keys() & {"", *map(step_folder, steps)}):
            now = folder.look(name)  # a job that rolled back may have saved this step anew
            if now.problem and not listing[name].problem:
                raise CheckpointError(now.problem)
            folder.retire({name: now}, ids)
            retired.append((folder, {name: now}))
    for folder, listing in retired:
        folder.sweep(listing, ids.__contains__)


def pin(
    folders: Folders,
    step: Step = None,
    metric: Metric = None,
    mode: Mode = None,
    dry_run: DryRun = False,
    json: Json = False,
) -> None:
    """Protect a checkpoint from pruning, the running job's included."""
    view = View.of(folders)
    _label(view, view.choose(step, metric, mode), True, dry_run, json)


def unpin(
    folders: Folders,
    step: Step = None,
    metric: Metric = None,
    mode: Mode = None,
    dry_run: DryRun = False,
    json: Json = False,
) -> None:
    """Let a checkpoint be pruned again."""
    view = View.of(folders)
    _label(view, view.choose(step, metric, mode), False, dry_run, json)


def _label(view: View, commit: Commit, pinned: bool, dry_run: bool, json: bool) -> None:
    if not dry_run:
        labels = view.catalog.labels[commit.id].revised(pinned=pinned)
        for place in view.catalog.manifest_holders(commit):
            _write_labels(RunFolder(view.storages[place]), view.catalog.folders[commit.id], labels)
        if view.has_lost(commit):
            raise CheckpointNotFoundError(f"step {commit.step} was removed or replaced just now, by the running job")
    if json:
        return display.emit({"step": commit.step, "pinned": pinned, "dry_run": dry_run})
    display.say(f"step {commit.step} {'would be' if dry_run else 'is'} {'pinned' if pinned else 'not pinned'}")


def _write_labels(folder: RunFolder, name: str, labels: Labels) -> None:
    """A running job takes any temporary file for a leftover, so it may remove this one before it is renamed."""
    for _ in range(5):
        with suppress(FileNotFoundError):
            return folder.write_labels(name, labels)
    folder.write_labels(name, labels)


class Wish(str, Enum):
    save = "save"
    stop = "stop"


def request(
    kind: Annotated[Wish, Argument(metavar="save|stop", help="Save now, or save and stop.")],
    folders: Folders,
    json: Json = False,
) -> None:
    """Ask the running job to save, or to save and stop, at its next `maybe_save`."""
    storages = [open_storage(split_step_folder(folder)[0]) for folder in folders]
    # A request in each node's folder could be served twice, and a second stop would end the job's next start.
    storage = next((storage for storage in storages if storage.list()), None)
    if storage is None:
        raise CheckpointNotFoundError(f"{storages[0].url} is empty or does not exist: name the folder of a running job")
    posted = policy.post(storage, kind.value)
    if json:
        return display.emit({"request": kind.value, "path": storage.path(posted.name)})
    display.say(f"asked the job to {'save' if kind is Wish.save else 'save and stop'}: {storage.path(posted.name)}")
