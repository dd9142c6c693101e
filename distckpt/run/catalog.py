"""The checkpoints that several listings show together, and who holds each file."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone

from distckpt.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError
from distckpt.format.manifest import Commit
from distckpt.run.folder import Labels, Listing, RunFolder, step_folder
from distckpt.storage import Storage, open_storage

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class CheckpointInfo:
    """A committed checkpoint."""

    step: int
    path: str
    created: datetime
    world_size: int
    nbytes: int
    metrics: dict[str, float]
    pinned: bool

    @staticmethod
    def of(commit: Commit, path: str) -> "CheckpointInfo":
        created = datetime.fromtimestamp(commit.created, timezone.utc)
        metrics = dict(commit.metrics)
        return CheckpointInfo(commit.step, path, created, commit.world_size, commit.nbytes, metrics, commit.pinned)


class Catalog:
    """A pure table. A *place* is an index into the listings. Files are matched by checkpoint id, never by step."""

    def __init__(self, listings: Sequence[Listing]) -> None:
        self.listings = listings
        self.folders: dict[str, str] = {}  # by id
        self.labels: dict[str, Labels] = {}  # by id
        found: dict[str, Commit] = {}
        seen = [(name, folder) for listing in listings for name, folder in listing.items()]
        for name, folder in seen:
            if (commit := folder.commit) and (commit.id not in found or name == step_folder(commit.step)):
                found[commit.id], self.folders[commit.id] = commit, name
                self.labels[commit.id] = Labels(commit.id, -1, commit.pinned, commit.metrics, False)
        for _, folder in seen:
            if (labels := folder.labels) and labels.id in found and labels.revision > self.labels[labels.id].revision:
                self.labels[labels.id] = labels

        # Oldest commit first, with the latest labels. A disk that missed a save may still show what that save replaced.
        self.all_commits = [
            replace(commit, pinned=self.labels[commit.id].pinned, metrics=self.labels[commit.id].metrics)
            for commit in sorted(found.values(), key=lambda commit: commit.order)
        ]
        latest = {(commit.run, commit.step): commit.id for commit in self.all_commits}
        self.commits = [commit for commit in self.all_commits if latest[commit.run, commit.step] == commit.id]
        self.problems = sorted({folder.problem for _, folder in seen if folder.problem})
        self.fatal = sorted({folder.problem for _, folder in seen if folder.problem and folder.fatal})
        self.uncommitted = sorted({name for name, _ in seen} - set(self.folders.values()))

    def manifest_holders(self, commit: Commit) -> list[int]:
        folders = [listing.get(self.folders[commit.id]) for listing in self.listings]
        return [
            place for place, folder in enumerate(folders) if folder and folder.commit and folder.commit.id == commit.id
        ]

    def holders(self, commit: Commit, *, any_size: bool = False) -> list[list[int]]:
        """For each shard, the places that have it."""
        holders: list[list[int]] = [[] for _ in range(commit.shard_count)]
        for place, listing in enumerate(self.listings):
            if folder := listing.get(self.folders[commit.id]):
                wrong = folder.wrong_size if folder.commit and folder.commit.id == commit.id else ()
                for number in folder.shards.get(commit.id, ()):
                    if number < commit.shard_count and (any_size or number not in wrong):
                        holders[number].append(place)
        return holders

    def is_whole(self, commit: Commit) -> bool:
        return all(self.holders(commit))

    def line(self) -> list[Commit]:
        """What a resume may take, newest first: never a commit that a rollback abandoned."""
        if self.fatal:
            raise CheckpointError(self.fatal[0])
        runs = {commit.run: commit.step for commit in self.all_commits}
        if len(runs) > 1:
            steps = " and ".join(map(str, runs.values()))
            raise CheckpointError(
                f"the directory holds checkpoints of {len(runs)} different runs, which end at steps {steps}: "
                "name a step, or move one run's step folders away"
            )
        commits = self.all_commits[::-1]
        while self.problems and commits and self.labels[commits[0].id].abandoned:
            commits.pop(0)
        rivals = {commit.id for commit in self.rivals()}
        return [commit for commit in commits if commit.id not in rivals and not abandons(commits[0], commit)]

    def rivals(self) -> list[Commit]:
        """Commits that the newest one's line never knew, made on disks that were apart from it."""
        by_id = {commit.id: commit for commit in self.all_commits}
        ours: dict[int, str | None] = {}
        link = head = self.all_commits[-1] if self.all_commits else None
        while link and by_id.pop(link.id, None):
            ours[link.sequence], ours[link.sequence - 1] = link.id, link.parent
            link = by_id.get(link.parent or "")
        return [
            commit
            for commit in by_id.values()
            if head and ours.get(commit.sequence, commit.id) != commit.id and not abandons(head, commit)
        ]

    def at_step(self, step: int, where: str) -> list[Commit]:
        """The commits of a step, newest first."""
        commits = [commit for commit in reversed(self.all_commits) if commit.step == step]
        if commits:
            return commits
        for listing in self.listings:
            if (folder := listing.get(step_folder(step))) and folder.problem:
                raise (CheckpointError if folder.fatal else CorruptCheckpointError)(folder.problem)
        steps = ", ".join(str(commit.step) for commit in self.commits[-20:]) or "none"
        raise CheckpointNotFoundError(f"{where} has no checkpoint of step {step}; its latest steps: {steps}")


def abandons(head: Commit, other: Commit) -> bool:
    """Whether the line that leads to `head` was rolled back over `other`."""
    return any(first <= other.sequence <= last for first, last in head.abandoned)


def open_storages(directory: Location | Sequence[Location]) -> list[Storage]:
    return [open_storage(each) for each in ([directory] if isinstance(directory, str | os.PathLike) else directory)]


def scan(storages: Sequence[Storage]) -> Catalog:
    """The catalog of folders that this process can see."""
    try:
        return Catalog([RunFolder(storage).scan() for storage in storages])
    except OSError as error:
        raise CheckpointError(f"cannot list {', '.join(storage.url for storage in storages)}: {error}") from error


def list_checkpoints(directory: Location | Sequence[Location]) -> list[CheckpointInfo]:
    """The committed checkpoints in a run folder, a step folder or several nodes' folders, oldest commit first."""
    storages = open_storages(directory)
    catalog = scan(storages)
    if catalog.fatal:
        raise CheckpointError(catalog.fatal[0])
    for problem in catalog.problems:
        logging.getLogger("distckpt").warning("%s", problem)
    return [
        CheckpointInfo.of(commit, storages[catalog.manifest_holders(commit)[0]].path(catalog.folders[commit.id]))
        for commit in catalog.commits
    ]


def is_checkpoint(location: Location) -> bool:
    """Whether this is a distckpt run folder or step folder, whatever state it is in."""
    try:
        listing = RunFolder(open_storage(location)).scan()
    except (OSError, CheckpointError):
        return False
    return any(folder.commit or folder.problem or folder.shards for folder in listing.values())
