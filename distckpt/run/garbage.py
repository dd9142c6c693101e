"""Delete checkpoints and orphaned files, in an order that never shows a checkpoint in part."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from distckpt.errors import CheckpointError, UnreachableError
from distckpt.format.manifest import Commit
from distckpt.policy import Keep
from distckpt.run.catalog import Catalog
from distckpt.run.folder import MANIFEST, StepFolder, inside, shard_name, step_folder
from distckpt.run.holds import Hold, held, holds_in
from distckpt.run.labels import set_aside_if_pinned
from distckpt.run.lineage import Lineage
from distckpt.run.retention import History, Record, expired
from distckpt.run.run import Run


@dataclass(frozen=True)
class _NotRemoved:
    reason: str


def survey_holds(run: Run, keep: Keep | None) -> list[Hold]:
    """Collective. Call it before the labels are surveyed: a follower lets go only after it has given its score."""
    if keep is None or keep.keeps_all:
        return []

    def look() -> list[Hold]:
        try:
            return [hold for disk in run.led_disks for hold in holds_in(run.folders[disk].storage)]
        except OSError as error:
            raise UnreachableError(f"cannot list the readers' holds in {run.where}: {error}") from error

    return run.group.all_gather("list the holds", lambda: run.group.with_timeout(look)).distinct(Hold)


def collect_garbage(
    run: Run,
    tier: int,
    catalog: Catalog,
    *,
    lineage: Lineage,
    keep: Keep | None,
    history: History,
    holds: Collection[Hold],
    reserve: Callable[[set[str]], set[str]] | None = None,
    should_yield: Callable[[], bool] = lambda: False,
    on_pruned: Callable[[int], None] = lambda step: None,
) -> History:
    """Collective. After a commit, delete from one tier what retention drops and what failed saves have left.

    Only the job that writes to the run may call this. A folder that cannot be cleared is warned about.

    Args:
        catalog: At least the folders that `history` wants looked at, in all tiers of `run`. A pin in any tier counts.
        holds: What they hold stays, and is looked at again next time.
        reserve: Collective. Is told which checkpoints are about to go, and returns those that are in use.
        should_yield: Collective. Asked between checkpoints; what is left waits for the next call.
        on_pruned: Is told each step that has gone. One that was only saved again has not.
    """
    target = run.only(tier)
    records: list[Record] = []
    to_delete: list[Record] = []
    while True:
        catalog.check_readable()
        here = catalog.only(target.place_numbers)
        if (as_seen := history.records(here, lineage)) != records:  # a second look seldom changes any
            records, to_delete = as_seen, expired(as_seen, keep)
        unseen = {record.folder for record in to_delete} - catalog.names
        if not unseen:
            break
        catalog = catalog.extended(run.completed(run.survey_folders(unseen)))  # they may have been pinned meanwhile

    in_use = held(holds, [each.commit for each in records if each.on_line and not each.commit.diverged], keep)
    if reserve:
        in_use |= reserve({record.commit.id for record in to_delete} - in_use)
    failures = []
    # A listing may be late to show the head's manifest, and its shards would then pass for orphans.
    if lineage.head and lineage.head.id in here.folders:
        failures += delete_orphans(target, here, spared=in_use)
    for index, record in enumerate(record for record in to_delete if record.commit.id not in in_use):
        if index > 0 and should_yield():
            break
        commit = record.commit
        problems = delete_checkpoint(target, here, commit)
        failures += problems
        if not problems and is_deletable(here, commit) and here.latest[commit.run, commit.step].id == commit.id:
            on_pruned(commit.step)
    for reason in failures if run.group.rank == 0 else []:
        logging.getLogger("distckpt").warning("Could not remove old files from %s", reason)

    dropped = {record.commit.id for record in to_delete}
    unsettled = {record.folder for record in to_delete if is_deletable(here, record.commit)}
    unsettled |= _with_orphans(here)
    return history.after(catalog, [record for record in records if record.commit.id not in dropped], keep, unsettled)


def prune(run: Run, catalog: Catalog, keep: Keep, *, dry_run: bool = False) -> list[Commit]:
    """Delete the checkpoints that no rule keeps and no reader holds, beside any running job, and return them."""
    line = catalog.line()  # refuses a folder that mixes runs, or that holds a newer format
    if not line:
        return []
    resumed = next(filter(catalog.is_whole, line), None)
    head = replace(line[0], abandoned=catalog.rollback.abandoned) if catalog.rollback else line[0]
    dropped = {each.commit.id for each in expired(History().records(catalog, Lineage(head.run, head)), keep)}
    dropped -= held(survey_holds(run, keep), line[::-1], keep)
    gone = [each for each in catalog.commits if each.id in dropped and each != resumed and is_deletable(catalog, each)]
    if dry_run:
        return gone
    # By step, so that a commit which was replaced does not come back from a disk that missed the replacement.
    steps = {commit.step for commit in gone}
    for commit in catalog.all_commits:
        if commit.step in steps and (failures := delete_checkpoint(run, catalog, commit, holds_lock=False)):
            raise CheckpointError(f"cannot remove old files from {failures[0]}")
    return gone


def is_deletable(catalog: Catalog, commit: Commit) -> bool:
    """A step folder that the user linked, or copied to another name, is theirs to delete."""
    name = catalog.folders[commit.id]
    linked = all(catalog.listings[place][name].linked for place in catalog.manifest_holders(commit))
    return name in ("", step_folder(commit.step)) and not linked


def delete_checkpoint(run: Run, catalog: Catalog, commit: Commit, *, holds_lock: bool = True) -> list[str]:
    """Collective. Every disk loses the manifest, durably, before any loses a shard. Returns what went wrong."""
    if not is_deletable(catalog, commit):
        return []
    name = catalog.folders[commit.id]
    views = {disk: _disk_view(run, catalog, disk, name) for disk in run.led_disks}
    views = {disk: found for disk, found in views.items() if _may_clear(found, name, commit)}
    replacement = catalog.latest[commit.run, commit.step]

    def delete_manifests() -> list[_NotRemoved]:
        failures: list[_NotRemoved] = []
        for disk, found in views.items():
            folder = run.folders[disk]
            with _noting_failure(failures, folder.storage.path(name)):
                if replacement.id != commit.id:
                    set_aside_if_pinned(folder, catalog, commit, replacement)
                if found.holds(commit) and not holds_lock:
                    folder.remove_manifest_of(name, commit.id)
                elif found.holds(commit) or found.problem:
                    folder.storage.remove(inside(name, MANIFEST), durable=True)
        return failures

    def delete_shards() -> list[_NotRemoved]:
        failures: list[_NotRemoved] = []
        for disk, found in views.items():
            with _noting_failure(failures, run.folders[disk].storage.path(name)):
                _remove_files(run, disk, name, found, {commit.id})
                if name and replacement.id == commit.id and found.commit and found.commit.id != commit.id:
                    # This disk missed the replacement of the step. Its older manifest may have gone since the listing.
                    run.folders[disk].storage.remove_folder(name)
        return failures

    failures = run.group.all_gather("delete a manifest", delete_manifests).distinct(_NotRemoved)
    if not failures:
        failures = run.group.all_gather("delete shards", delete_shards).distinct(_NotRemoved)
    return [failure.reason for failure in failures]


def delete_orphans(run: Run, catalog: Catalog, spared: Collection[str] = ()) -> list[str]:
    """Collective. Delete temporary files, and shards that no manifest names. Returns what went wrong.

    Only the job that writes to the run may call this: to anyone else, a save in flight looks the same.
    """

    names = sorted(_with_orphans(catalog).union(_empty(catalog)))

    def delete() -> list[_NotRemoved]:
        failures: list[_NotRemoved] = []
        for name in names:
            for disk in run.led_disks:
                found = _disk_view(run, catalog, disk, name)
                if _may_clear(found, name, None):
                    orphans = _ids_in(found).difference(catalog.folders, spared)
                    with _noting_failure(failures, run.folders[disk].storage.path(name)):
                        _remove_files(run, disk, name, found, orphans, found.temporary)
        return failures

    if not names:
        return []
    return [failure.reason for failure in run.group.all_gather("delete orphans", delete).distinct(_NotRemoved)]


def _with_orphans(catalog: Catalog) -> set[str]:
    """The folders that may hold orphans. A manifest that cannot be read may yet name the shards beside it."""
    unreadable = {name for listing in catalog.listings for name, found in listing.items() if found.problem}
    unreadable.difference_update(catalog.folders.values())
    return {
        name
        for listing in catalog.listings
        for name, found in listing.items()
        if name not in unreadable and not found.linked
        if found.temporary or not _ids_in(found) <= catalog.folders.keys()
    }


def _empty(catalog: Catalog) -> set[str]:
    return {name for listing in catalog.listings for name, found in listing.items() if found == StepFolder()}


def _disk_view(run: Run, catalog: Catalog, disk: int, name: str) -> StepFolder:
    """A step folder with every file that any host of the disk sees in it.

    The leader's own sight of the manifest counts: another host may still see the one that it replaced.
    """
    listings = [listing for listing, place in zip(catalog.listings, run.places, strict=True) if place.disk == disk]
    views = [listing[name] for listing in listings if name in listing]
    shards: dict[str, tuple[int, ...]] = {}
    for view in views:
        for checkpoint, numbers in view.shards.items():
            shards[checkpoint] = tuple(sorted({*shards.get(checkpoint, ()), *numbers}))
    temporary = tuple(sorted({file for view in views for file in view.temporary}))
    return replace(views[0] if views else StepFolder(), shards=shards, temporary=temporary)


def _may_clear(found: StepFolder, name: str, commit: Commit | None) -> bool:
    if found.linked or (found.commit and name not in ("", step_folder(found.commit.step))):
        return False
    if found.problem:  # this disk's copy of the manifest is damaged, but the shards may say whose it was
        return commit is not None and not found.fatal and set(found.shards) <= {commit.id}
    return True


def _ids_in(found: StepFolder) -> set[str]:
    return {*found.shards, found.labels.id} if found.labels else set(found.shards)


def _remove_files(
    run: Run, disk: int, name: str, found: StepFolder, checkpoints: set[str], temporary: Collection[str] = ()
) -> None:
    """The shards and labels of these checkpoints, and the folder if that empties it."""
    folder = run.folders[disk]
    for checkpoint in sorted(checkpoints):
        for number in found.shards.get(checkpoint, ()):
            folder.storage.remove(shard_name(name, checkpoint, number))
            run.group.report_progress()
    for file in temporary:  # after the shards, since one may be the mark of a first save
        folder.storage.remove(inside(name, file))
    if checkpoints:
        folder.remove_labels_of(name, checkpoints)
    if name and (found.commit is None or found.commit.id in checkpoints):
        folder.storage.remove_folder(name)


@contextmanager
def _noting_failure(failures: list[_NotRemoved], path: str) -> Iterator[None]:
    """A folder that cannot be cleared holds up no other."""
    try:
        yield
    except OSError as error:
        failures.append(_NotRemoved(f"{path}: {error}"))
