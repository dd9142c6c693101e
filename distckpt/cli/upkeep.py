"""The commands that change a run folder: prune, pin, unpin, rollback and request."""

import time
from enum import Enum
from typing import Annotated

from typer import Argument, BadParameter, Option

from distckpt.cli import display
from distckpt.cli.options import DryRun, Folders, Json, Metric, Mode, Step
from distckpt.cli.view import View, split_step_folder
from distckpt.errors import CheckpointError, CheckpointNotFoundError
from distckpt.format.manifest import Commit
from distckpt.monitor.attempts import read_attempts
from distckpt.monitor.liveness import is_running
from distckpt.policy import Keep
from distckpt.run import garbage, requests
from distckpt.run.labels import set_pin
from distckpt.run.rollback import job_is_running, roll_back, rolled_back
from distckpt.storage import Storage, open_storage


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
    keep = Keep(last, every, best, *(view.ranking(metric, mode) if best else (None, None)))
    commits, gone = view.catalog.commits, garbage.prune(view.run, view.catalog, keep, dry_run=dry_run)
    ids, nbytes = {commit.id for commit in gone}, sum(commit.nbytes for commit in gone)
    if json:
        removed, kept = [commit.step for commit in gone], [commit.step for commit in commits if commit.id not in ids]
        return display.emit({"removed": removed, "kept": kept, "nbytes": nbytes, "dry_run": dry_run})
    verb = "would remove" if dry_run else "removed"
    rows = [(commit.step, display.size(commit.nbytes), verb if commit.id in ids else "kept") for commit in commits]
    display.table([">step", ">size", "outcome"], rows)
    display.say(f"{verb} {len(gone)} of {len(commits)} checkpoints, {display.size(nbytes)}")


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
        set_pin(view.run, view.catalog, commit, pinned)
    if json:
        return display.emit({"step": commit.step, "pinned": pinned, "dry_run": dry_run})
    display.say(f"step {commit.step} {'would be' if dry_run else 'is'} {'pinned' if pinned else 'not pinned'}")


def rollback(
    folders: Folders,
    step: Annotated[str, Option(metavar="N|best", help="The checkpoint to go on from.")],
    metric: Metric = None,
    mode: Mode = None,
    dry_run: DryRun = False,
    json: Json = False,
) -> None:
    """Make a checkpoint the one that the next job resumes, in place of all newer checkpoints and snapshots."""
    view = View.of(folders)
    target = view.choose(step, metric, mode)
    catalog = rolled_back(view.catalog, target)
    if not dry_run:
        _refuse_job_in_bucket(view)
        catalog = roll_back(view.run, target)
    if not catalog.is_whole(target):
        display.complain(
            "warning", f"step {target.step} lacks files here, and is resumed only if other nodes have them"
        )
    passed = [each.step for each in catalog.commits if catalog.is_rolled_back(each) and each.sequence > target.sequence]
    if json:
        return display.emit({"step": target.step, "rolled_back": passed, "dry_run": dry_run})
    over = f", and pass over steps {', '.join(map(str, passed))}" if passed else ""
    display.say(f"the next job {'would' if dry_run else 'will'} resume step {target.step}{over}")


def _refuse_job_in_bucket(view: View) -> None:
    """A bucket has no lock, so the record that a job keeps of its attempt has to tell."""
    for storage in (folder.storage for folder in view.run.folders.values() if "://" in folder.storage.url):
        if any(not each.ending and is_running(each, time.time()) for each in read_attempts([storage])):
            raise CheckpointError(f"{job_is_running(storage.url)}. One that was killed counts for up to a minute")


class Wish(str, Enum):
    save = "save"
    stop = "stop"
    cancel = "cancel"


def request(
    kind: Annotated[Wish, Argument(metavar="save|stop|cancel", help="Save now, save and stop, or take requests back.")],
    folders: Folders,
    json: Json = False,
) -> None:
    """Ask the running job to save, or to save and stop, at its next `maybe_save`."""
    storages = [open_storage(split_step_folder(folder)[0]) for folder in folders]
    if kind is Wish.cancel:
        return _cancel(storages, json)
    # A request in each node's folder could be served twice, and a second stop would end the job's next start.
    storage = next((storage for storage in storages if storage.names()), None)
    if storage is None:
        raise CheckpointNotFoundError(f"{storages[0].url} is empty or does not exist: name the folder of a running job")
    posted = requests.post(storage, "save" if kind is Wish.save else "stop")
    if json:
        return display.emit({"request": kind.value, "path": storage.path(posted.name)})
    display.say(f"asked the job to {'save' if kind is Wish.save else 'save and stop'}: {storage.path(posted.name)}")


def _cancel(storages: list[Storage], json: bool) -> None:
    if not any(storage.names() for storage in storages):
        raise CheckpointNotFoundError(f"{storages[0].url} is empty or does not exist")
    cancelled = []
    for storage in storages:
        for each in requests.pending(storage):
            requests.clear(storage, each)
            cancelled.append({"request": each.kind, "path": storage.path(each.name)})
    if json:
        return display.emit({"cancelled": cancelled})
    for entry in cancelled:
        display.say(f"cancelled the request to {entry['request']}: {entry['path']}")
    if not cancelled:
        display.say("no request is waiting")
