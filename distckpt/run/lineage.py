"""The line of commits that a job continues, and what it has seen in its directory."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, replace

from distckpt.errors import CheckpointError, MirrorTakenError
from distckpt.format.manifest import Commit, Job, Origin
from distckpt.run.catalog import Catalog


def new_run_id(nonce: str) -> str:
    """An attempt's nonce admits connections, so only a digest of it is written to disk."""
    return hashlib.sha256(nonce.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Lineage:
    """A value that is equal on all ranks. Background tasks are given the one that held when they were asked for."""

    run: str
    head: Commit | None = None  # what the state was resumed from, or last saved as
    highest: int = 0  # the highest sequence number that was seen or used
    resumed_at: int | None = None  # `highest` at the resume; None if there was none
    known: frozenset[str] = frozenset()  # the commits seen at the resume, or made since
    lost: frozenset[str] = frozenset()  # the commits that could not be read
    restarts: int = 0
    trained_seconds: float = 0.0  # before this attempt
    skipped: frozenset[str] = frozenset()  # the entries that the last resume was told to skip
    job: Job | None = None  # if it has rolled the run back
    origin: Origin | None = None  # of the head, or of what was loaded since
    rollback: int = 0  # the highest number of a `distckpt rollback` that a resume has seen

    @property
    def has_saved(self) -> bool:
        """Whether the head was committed since the last resume."""
        return self.head is not None and self.head.sequence > (self.resumed_at or 0)

    @property
    def is_first_save(self) -> bool:
        """Whether the next commit may be the only one in its directory."""
        return self.head is None

    def resumed(self, catalog: Catalog, commit: Commit | None, lost: Collection[str] = ()) -> "Lineage":
        """The lineage that continues from `commit`, or with None starts afresh."""
        newest = catalog.all_commits[-1] if catalog.all_commits else None
        latest = commit or newest
        highest = max(self.highest, newest.sequence if newest else 0)
        lineage = replace(
            self,
            run=latest.run if latest else self.run,
            head=commit,
            highest=highest,
            resumed_at=highest,
            known=self.known.union(catalog.folders),
            lost=self.lost.union(lost),
            origin=commit.origin if commit else None if self.head else self.origin,
            rollback=max(self.rollback, catalog.highest_rollback),
        )
        if newest and self.resumed_at is None and not self.known:
            return replace(lineage, restarts=newest.restarts + 1, trained_seconds=newest.trained_seconds)
        return lineage

    def past_snapshot(self, snapshot: Commit) -> "Lineage":
        """After `resumed` from the commit that a snapshot continues, which knows of more restarts and training."""
        return replace(
            self,
            run=snapshot.run,
            restarts=snapshot.restarts + 1,
            trained_seconds=snapshot.trained_seconds,
            origin=snapshot.origin,
        )

    def as_if_saved(self) -> "Lineage":
        """For the work that follows a commit, when the resume itself has finished the save of the head."""
        return replace(self, resumed_at=0)

    def attempted(self, commit: Commit) -> "Lineage":
        """Never reuse this id or sequence number, even if the save fails: a manifest with them may be on one disk."""
        return replace(self, highest=commit.sequence, known=self.known | {commit.id})

    def committed(self, commit: Commit) -> "Lineage":
        return replace(self, head=commit)

    def abandoned(self) -> tuple[tuple[int, int], ...]:
        """For the next commit: what its line passed over before, and whatever came after the head."""
        earlier, reached = (self.head.abandoned, self.head.sequence) if self.head else ((), 0)
        return (*earlier, (reached + 1, self.highest)) if self.highest > reached else earlier

    def given_up(self, entries: Collection[str]) -> tuple[str, ...]:
        """For the next commit, which has these entries: those that the user has said need not be kept."""
        return tuple(sorted(self.skipped.union(self.head.given_up if self.head else ()).difference(entries)))

    def check_directory(self, catalog: Catalog, where: str, *, saving: int | None = None) -> None:
        """Refuse to write where something else has: going on would bury that work, and retention would delete it."""
        catalog.check_readable()
        foreign = self._foreign(catalog)
        if foreign and self.resumed_at is not None:
            raise CheckpointError(
                f"{where} has a checkpoint of step {foreign[-1].step} that this job neither made nor saw when it "
                "resumed: another job writes there. Stop one of them, or give each its own directory"
            )
        if self.resumed_at is None and (foreign or (catalog.problems and not self.known)):
            raise CheckpointError(
                f"{where} already has checkpoints, which this job neither made nor resumed. Call resume() first, "
                "resume(step=0) to start afresh there, or use another directory"
            )
        if catalog.highest_rollback > self.rollback:
            raise CheckpointError(f"{where} was rolled back after this job began: restart it, or call resume() again")
        if any(commit.step == saving and commit.run != self.run for commit in catalog.commits):
            raise CheckpointError(f"{where} has another run's step {saving}: move that run's step folders away")

    def check_mirror(self, catalog: Catalog, where: str) -> None:
        """Like `check_directory`. A mirror that was down at the resume may hold older commits of this run, unseen."""
        catalog.check_readable()
        foreign = self._foreign(catalog)
        if self.resumed_at is None:
            is_taken = bool(foreign or (catalog.problems and not self.known))
        else:  # a resume of a named step sees another run's commits, and does not make them its own
            is_taken = bool(catalog.commits) and not foreign and all(each.run != self.run for each in catalog.commits)
        if is_taken:
            raise MirrorTakenError(
                f"{where} already has checkpoints, which this job neither made nor resumed. Call resume() first, "
                "or give this run a mirror of its own"
            )
        if foreign := [each for each in foreign if each.run != self.run or each.sequence > (self.resumed_at or 0)]:
            raise MirrorTakenError(
                f"{where} has a checkpoint of step {foreign[-1].step} that this job did not see when it resumed, so "
                "nothing is uploaded. If the mirror was down then, restart the job; else another job writes there"
            )

    def _foreign(self, catalog: Catalog) -> list[Commit]:
        return [commit for commit in catalog.all_commits if commit.id not in self.known]
