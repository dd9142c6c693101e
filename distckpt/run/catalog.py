"""The checkpoints that several listings show together, and who holds each file."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from functools import cached_property

from distckpt.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError
from distckpt.format.labels import Labels, Rollback, last_rollback, merge_labels
from distckpt.format.manifest import Commit, Origin
from distckpt.run.folder import Listing, step_folder

STANDALONE = "distckpt.named"  # an entry of all that `save_checkpoint` writes, which tells it from a run's history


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
    diverged: bool = False  # a parameter had turned NaN or infinite
    rolled_back: bool = False  # the run has since gone back to an earlier checkpoint
    origin: Origin | None = None  # of a fork: the `location` and the `step` that it was loaded from

    @staticmethod
    def of(commit: Commit, path: str, *, rolled_back: bool = False) -> "CheckpointInfo":
        return CheckpointInfo(
            step=commit.step,
            path=path,
            created=datetime.fromtimestamp(commit.created, timezone.utc),
            world_size=commit.world_size,
            nbytes=commit.nbytes,
            metrics=dict(commit.metrics),
            pinned=commit.pinned,
            diverged=commit.diverged,
            rolled_back=rolled_back,
            origin=commit.origin,
        )


class Catalog:
    """A pure table. A *place* is an index into the listings. Files are matched by checkpoint id, never by step.

    `labels` are by checkpoint id, and count beside those that the listings hold.
    """

    def __init__(self, listings: Sequence[Listing], labels: Mapping[str, Labels] | None = None) -> None:
        self.listings = listings
        seen = [(name, folder) for listing in listings for name, folder in listing.items()]
        self.names = {name for name, _ in seen}
        self.folders: dict[str, str] = {}  # by id
        found: dict[str, Commit] = {}
        for name, folder in seen:
            if (commit := folder.commit) and (commit.id not in found or name == step_folder(commit.step)):
                found[commit.id], self.folders[commit.id] = commit, name

        self.labels = {commit.id: Labels.of(commit) for commit in found.values()}
        for copy in (*(folder.labels for _, folder in seen), *(labels or {}).values()):
            if copy and copy.id in found and copy != self.labels[copy.id]:
                latest = self.labels[copy.id] = merge_labels([self.labels[copy.id], copy])
                found[copy.id] = replace(found[copy.id], pinned=latest.pinned, metrics=latest.metrics)

        # Oldest commit first, with the latest labels. A disk that missed a save may still show what that save replaced.
        self.all_commits = sorted(found.values(), key=lambda commit: commit.order)
        self.latest = {(commit.run, commit.step): commit for commit in self.all_commits}
        self.commits = [commit for commit in self.all_commits if self.latest[commit.run, commit.step] is commit]
        self.problems = sorted({folder.problem for _, folder in seen if folder.problem})
        self.fatal = sorted({folder.problem for _, folder in seen if folder.problem and folder.fatal})
        self.uncommitted = sorted(self.names.difference(self.folders.values()))

    def only(self, places: Collection[int]) -> "Catalog":
        """What these places hold, with the labels from all."""
        if not any(listing for place, listing in enumerate(self.listings) if place not in places):
            return self
        return Catalog([each if place in places else {} for place, each in enumerate(self.listings)], self.labels)

    def extended(self, other: "Catalog") -> "Catalog":
        """With the folders of a later survey of the same places."""
        return Catalog([old | new for old, new in zip(self.listings, other.listings, strict=True)], self.labels)

    def check_readable(self) -> None:
        """Raise if a file could not be read for another reason than damage. It may be the newest, or hold a pin."""
        if self.fatal:
            raise CheckpointError(self.fatal[0])

    def manifest_holders(self, commit: Commit) -> list[int]:
        name = self.folders[commit.id]
        return [place for place, listing in enumerate(self.listings) if name in listing and listing[name].holds(commit)]

    def wrong_sizes(self, commit: Commit) -> list[tuple[int, int]]:
        """The (shard, place) of the copies that are cut short or too long."""
        name = self.folders[commit.id]
        return [(n, place) for place in self.manifest_holders(commit) for n in self.listings[place][name].wrong_size]

    def holders(self, commit: Commit, *, any_size: bool = False) -> list[list[int]]:
        """For each shard, the places that have it."""
        holders: list[list[int]] = [[] for _ in range(commit.shard_count)]
        for place, listing in enumerate(self.listings):
            if folder := listing.get(self.folders[commit.id]):
                wrong = folder.wrong_size if folder.holds(commit) else ()
                for number in folder.shards.get(commit.id, ()):
                    if number < commit.shard_count and (any_size or number not in wrong):
                        holders[number].append(place)
        return holders

    def is_whole(self, commit: Commit) -> bool:
        return all(self.holders(commit))

    @property
    def highest_rollback(self) -> int:
        """The highest number of a `distckpt rollback` in any labels or commit, whether or not it took effect."""
        last = last_rollback(self.labels.values())
        return max(last.number if last else 0, self.heeded_rollback)

    @cached_property
    def rollback(self) -> Rollback | None:
        """The `distckpt rollback` that no commit has followed yet.

        It is void if a job that could not see it has trained on. Nor does it hide all that a folder has, as when a
        checkpoint that it passed over is opened by its step folder, or was copied.
        """
        last = last_rollback(self.labels.values())
        if not last or (newest := self.all_commits[-1]).rollback >= last.number or newest.created * 1e9 > last.number:
            return None
        hides_all = all(_is_among(last.abandoned, commit) for commit in self.all_commits)
        return None if hides_all and not self.problems else last

    @property
    def heeded_rollback(self) -> int:
        """The number of the last `distckpt rollback` that took effect."""
        return self.rollback.number if self.rollback else self.all_commits[-1].rollback if self.all_commits else 0

    def line(self) -> list[Commit]:
        """What a resume may take, newest first: never a commit that has diverged, or that a rollback abandoned."""
        self.check_readable()
        runs = {commit.run: commit.step for commit in self.all_commits}
        if len(runs) > 1 and all(STANDALONE in commit.entries for commit in self.all_commits):
            # One was copied over another, as Ray Tune does. The later one replaces it, as a file would.
            return [max(self.all_commits, key=lambda commit: commit.created)]
        if len(runs) > 1:
            steps = " and ".join(map(str, runs.values()))
            raise CheckpointError(
                f"the directory holds checkpoints of {len(runs)} different runs, which end at steps {steps}: "
                "name a step, or move one run's step folders away"
            )
        commits = self._not_rolled_back_by_command()[::-1]
        while self.problems and commits and self.labels[commits[0].id].abandoned:
            commits.pop(0)
        passed_over = {commit.id for commit in self.rivals()}
        if "" not in self.names:  # whoever names a step folder means that checkpoint
            passed_over.update(commit.id for commit in commits if commit.diverged)
        return [commit for commit in commits if commit.id not in passed_over and not abandons(commits[0], commit)]

    def current_line(self) -> list[Commit]:
        """The line without the commits whose step was saved again, oldest first. "best" is chosen among these."""
        return [commit for commit in reversed(self.line()) if self.latest[commit.run, commit.step] is commit]

    def rivals(self) -> list[Commit]:
        """Commits that the newest one's line never knew, made on disks that were apart from it."""
        by_id = {commit.id: commit for commit in self._not_rolled_back_by_command()}
        ours: dict[int, str | None] = {}
        link = head = next(reversed(self._not_rolled_back_by_command()), None)
        while link and by_id.pop(link.id, None):
            ours[link.sequence], ours[link.sequence - 1] = link.id, link.parent
            link = by_id.get(link.parent or "")
        return [
            commit
            for commit in by_id.values()
            if head and ours.get(commit.sequence, commit.id) != commit.id and not abandons(head, commit)
        ]

    def is_rolled_back(self, commit: Commit) -> bool:
        newest = self.all_commits[-1]
        return newest.run == commit.run and _is_among((self.rollback or newest).abandoned, commit)

    def _not_rolled_back_by_command(self) -> list[Commit]:
        if not self.rollback:
            return self.all_commits
        return [commit for commit in self.all_commits if not _is_among(self.rollback.abandoned, commit)]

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
    return _is_among(head.abandoned, other)


def _is_among(ranges: Sequence[tuple[int, int]], commit: Commit) -> bool:
    return any(first <= commit.sequence <= last for first, last in ranges)
