"""The `copy` command: one whole checkpoint into another run folder, shards first and the manifest last."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Annotated

from typer import Argument

from distckpt.cli import display
from distckpt.cli.options import Folders, Json, Metric, Mode, Step
from distckpt.cli.view import View, split_step_folder
from distckpt.errors import CheckpointError, CorruptCheckpointError
from distckpt.format.manifest import Commit, Manifest
from distckpt.format.shard import read_shard
from distckpt.run.catalog import scan
from distckpt.run.folder import MANIFEST, RunFolder, StepFolder, inside, shard_name, step_folder
from distckpt.storage import Storage, open_storage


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
    holders = enumerate(view.catalog.holders(commit))
    if missing := [shard_name("", commit.id, number) for number, places in holders if not places]:
        raise CorruptCheckpointError(
            f"step {commit.step} has no whole copy of {', '.join(missing[:10])}: name the folders of all its nodes"
        )
    run, name = split_step_folder(destination)
    if name not in ("", step_folder(commit.step)):
        raise CheckpointError(f"step {commit.step} cannot go into {name}: name the run folder instead")
    target = open_storage(run)
    _room_for(commit, target)  # before the lock leaves its file there
    try:
        # A job would take the shards for leftovers, and the commit for a second job's.
        release = target.lock(secrets.token_hex(8))
    except BlockingIOError as error:
        raise CheckpointError(f"a job is writing to {target.url}, so copy to another folder ({error})") from error
    try:
        _copy(view, commit, target)
    finally:
        release()
    path = target.path(step_folder(commit.step))
    if json:
        return display.emit({"step": commit.step, "path": path, "nbytes": commit.nbytes})
    display.say(f"copied step {commit.step} to {path} ({display.size(commit.nbytes)})")


def _room_for(commit: Commit, target: Storage) -> StepFolder:
    """What the target has at the commit's step. Raises if a copy would replace a checkpoint, or mix two runs."""
    name, catalog = step_folder(commit.step), scan([target])
    if catalog.fatal:
        raise CheckpointError(catalog.fatal[0])
    if "" in catalog.listings[0] or any(other.run != commit.run for other in catalog.all_commits):
        raise CheckpointError(f"{target.url} holds a checkpoint of another run, or is one: copy to another folder")
    found = catalog.listings[0].get(name, StepFolder())
    if found.commit.id != commit.id if found.commit else found.problem and commit.id not in found.shards:
        raise CheckpointError(f"{target.path(name)} holds a different checkpoint: copy to another folder")
    return found


def _copy(view: View, commit: Commit, target: Storage) -> None:
    name, before = step_folder(commit.step), _room_for(commit, target)
    raw, manifest = view.manifest(commit)
    try:
        with display.progress("copying") as report:
            _copy_shards(view, manifest, target, report)
    except BaseException:
        with suppress(OSError):
            for number in set(range(commit.shard_count)) - set(before.shards.get(commit.id, ())):
                target.remove(shard_name(name, commit.id, number))
            target.remove_folder(name)
        raise
    labels = view.catalog.labels[commit.id]
    if labels.revision > (before.labels.revision if before.labels and before.labels.id == commit.id else -1):
        RunFolder(target).write_labels(name, labels)
    target.write(inside(name, MANIFEST), [raw])


def _copy_shards(view: View, manifest: Manifest, target: Storage, report: Callable[[int, int], None]) -> None:
    commit, done, total = manifest.commit, 0, sum(shard.size for shard in manifest.shards)

    def blocks(place: int, number: int, at: int) -> Iterator[memoryview]:
        name = shard_name(view.catalog.folders[commit.id], commit.id, number)
        for block in read_shard(view.storages[place], name, manifest.shards[number]):
            yield block
            report(at := at + len(block), total)

    for number, places in enumerate(view.catalog.holders(commit)):
        for place in places:
            try:
                target.write(shard_name(step_folder(commit.step), commit.id, number), blocks(place, number, done))
                break
            except CorruptCheckpointError as error:
                if place == places[-1]:
                    raise
                display.complain("warning", f"{error}; taking another copy")
        done += manifest.shards[number].size
