"""Copy one whole checkpoint into another run folder."""

import secrets
from collections.abc import Callable
from contextlib import suppress

from distckpt.errors import CheckpointError, CorruptCheckpointError
from distckpt.format.manifest import Commit
from distckpt.run.catalog import Catalog
from distckpt.run.folder import MAX_TOKENIZER_BYTES, TOKENIZER, StepFolder, shard_name, step_folder
from distckpt.run.replicate import Goal, Replicated, replicate
from distckpt.run.run import Run
from distckpt.run.stored import StoredCheckpoint
from distckpt.storage import Storage


def copy_checkpoint(
    run: Run, catalog: Catalog, commit: Commit, target: Storage, report: Callable[[int, int], None]
) -> Replicated:
    """For a group of one. Every file is written anew, and a copy that fails leaves none of its own behind."""
    if missing := [shard_name("", commit.id, n) for n, places in enumerate(catalog.holders(commit)) if not places]:
        raise CorruptCheckpointError(
            f"step {commit.step} has no whole copy of {', '.join(missing[:10])}: name the folders of all its nodes"
        )
    both = run.with_tier(target)
    destination = both.only(max(both.tiers))
    _check_room(destination, commit)  # before the lock leaves its file there
    try:
        # A job would take the shards for orphans, and the commit for a second job's.
        release = target.lock(secrets.token_hex(8))
    except BlockingIOError as error:
        raise CheckpointError(f"a job is writing to {target.url}, so copy to another folder ({error})") from error
    name = step_folder(commit.step)
    moved: list[int] = []

    def on_bytes(count: int) -> None:
        moved.append(count)
        report(min(sum(moved), commit.nbytes), commit.nbytes)

    try:
        before = _check_room(destination, commit)
        stored = StoredCheckpoint.fetch(both, Catalog([*catalog.listings, {}]), commit)
        try:
            done = replicate(stored, Goal(max(both.tiers), 1, folder=name), on_bytes=on_bytes)
        except BaseException:
            with suppress(OSError):
                if not destination.folder.look(name).holds(commit):
                    for number in set(range(commit.shard_count)).difference(before.shards.get(commit.id, ())):
                        target.remove(shard_name(name, commit.id, number))
                    target.remove_folder(name)
            raise
        _copy_tokenizer(run, target)
        return done
    finally:
        release()


def _copy_tokenizer(run: Run, target: Storage) -> None:
    for storage in (folder.storage for folder in run.folders.values()):
        with suppress(FileNotFoundError):
            return target.write(TOKENIZER, [storage.read(TOKENIZER, MAX_TOKENIZER_BYTES)])


def _check_room(destination: Run, commit: Commit) -> StepFolder:
    """What the destination has at the commit's step. Raises if a copy would replace a checkpoint, or mix two runs."""
    name, target, catalog = step_folder(commit.step), destination.storage, destination.survey()
    catalog.check_readable()
    if "" in catalog.names or any(other.run != commit.run for other in catalog.all_commits):
        raise CheckpointError(f"{target.url} holds a checkpoint of another run, or is one: copy to another folder")
    found = catalog.listings[-1].get(name, StepFolder())
    occupied = not found.holds(commit) if found.commit else found.problem and commit.id not in found.shards
    if occupied:
        raise CheckpointError(f"{target.path(name)} holds a different checkpoint: copy to another folder")
    return found
