"""After a commit: bring labels up to date, and remove what is no longer wanted."""

import logging
import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from distckpt.comm import Group
from distckpt.format.manifest import Commit
from distckpt.run.catalog import Catalog, abandons
from distckpt.run.disks import Disks
from distckpt.run.folder import Labels, StepFolder, step_folder
from distckpt.save.scores import Scores


@dataclass
class Holds:
    """Keeps the mirror's thread and the writer's from taking the same checkpoint, one to upload and one to delete."""

    _held: set[str] = field(default_factory=set)
    _doomed: set[str] = field(default_factory=set)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def hold(self, checkpoint: str | None) -> bool:
        with self._lock:
            self._held = {checkpoint} - self._doomed if checkpoint else set()
            return bool(self._held)

    def doom(self, checkpoints: set[str]) -> set[str]:
        """Returns the held ones, which must stay."""
        with self._lock:
            self._doomed = checkpoints - self._held
            return set(self._held)


def relabel(catalog: Catalog, run: str, head: Commit | None, scores: Scores) -> dict[str, Labels]:
    """The labels that each commit of the run should have."""
    labels = {commit.id: catalog.labels[commit.id] for commit in catalog.commits if commit.run == run}
    for commit in (commit for commit in catalog.commits if commit.run == run):
        old = labels[commit.id]
        abandoned = abandons(head, commit) if head else old.abandoned
        if commit.step in scores or abandoned != old.abandoned:
            labels[commit.id] = old.revised(metrics={**old.metrics, **scores.get(commit.step, {})}, abandoned=abandoned)
    return labels


def tidy(
    group: Group,
    disks: Disks,
    catalog: Catalog,
    labels: Mapping[str, Labels],
    doomed: Collection[str],
    *,
    leftovers: bool,
    spared: Collection[str] = (),
) -> None:
    """Collective. Every disk loses a checkpoint's manifest before any loses a shard, so none is ever seen in part.

    A folder that cannot be cleared is warned about, and holds up no other.
    """
    folder, view = disks.folder, _own_disk(disks, catalog, doomed) if disks.leads_disk else {}

    def relabel_and_retire() -> list[str]:
        for name, found in view.items():
            new = labels.get(found.commit.id) if found.commit and found.commit.id not in doomed else None
            if new and new.revision > 0 and _content(new) != _content(found.labels):
                folder.write_labels(name, new)
                view[name] = replace(found, labels=new)
        return [
            found.commit.id
            for name, found in view.items()
            if found.commit and not _removed(partial(folder.retire, {name: found}, doomed), folder.storage.path(name))
        ]

    stuck = {checkpoint for checkpoint, _ in group.agree_on_parts(relabel_and_retire)}

    def gone(checkpoint: str) -> bool:
        unnamed = checkpoint not in catalog.folders and checkpoint not in spared
        return (checkpoint in doomed and checkpoint not in stuck) or (leftovers and unnamed)

    def sweep() -> None:
        for name, found in view.items():
            _removed(partial(folder.sweep, {name: found}, gone, temporary=leftovers), folder.storage.path(name))

    group.agree(sweep)


def _own_disk(disks: Disks, catalog: Catalog, doomed: Collection[str]) -> dict[str, StepFolder]:
    """The folders that this rank may tidy, with every file that any host sees in them.

    Its own sight of a manifest counts: another host may still see the one that it replaced.
    """
    disk, view = disks.places[disks.here].disk, dict(catalog.listings[disks.here])
    for listing, place in zip(catalog.listings, disks.places, strict=True):
        for name, other in listing.items() if place.disk == disk else ():
            found = view.setdefault(name, other)
            shards = {
                key: tuple({*found.shards.get(key, ()), *other.shards.get(key, ())})
                for key in found.shards | other.shards
            }
            view[name] = replace(found, shards=shards, temporary=tuple({*found.temporary, *other.temporary}))
    for commit in (commit for commit in catalog.all_commits if commit.id in doomed):
        # This disk's copy of the manifest is damaged, but the shards say whose it was.
        name = catalog.folders[commit.id]
        if name in view and view[name].problem and not view[name].fatal and set(view[name].shards) <= {commit.id}:
            view[name] = replace(view[name], commit=commit, problem=None)
    unreadable = {name for listing in catalog.listings for name, found in listing.items() if found.problem}
    unreadable -= set(catalog.folders.values())
    return {name: found for name, found in view.items() if name not in unreadable and _is_ours(name, found)}


def _removed(remove: Callable[[], None], path: str) -> bool:
    try:
        remove()
    except OSError as error:
        logging.getLogger("distckpt").warning("Could not remove old files from %s: %s", path, error)
        return False
    return True


def _is_ours(name: str, folder: StepFolder) -> bool:
    """A step folder that the user copied to another name is theirs to delete."""
    return not folder.commit or name == step_folder(folder.commit.step)


def _content(labels: Labels | None) -> object:
    return labels and {**labels.plain(), "revision": None}
