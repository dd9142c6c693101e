"""The line of commits that a manager continues, and what it has seen in its directory."""

from dataclasses import dataclass, field

from distckpt.errors import CheckpointError
from distckpt.format.manifest import Commit
from distckpt.run.catalog import Catalog


@dataclass
class Line:
    """Equal on all ranks."""

    run: str
    head: Commit | None = None  # what the state was resumed from, or last saved as
    highest: int = 0  # sequence that was seen or used
    resumed_at: int | None = None  # `highest` at the resume; None if there was none
    known: set[str] = field(default_factory=set)  # commits seen at the resume, or made since
    lost: set[str] = field(default_factory=set)  # commits that could not be read
    restarts: int = 0
    trained_seconds: float = 0.0  # before this attempt

    @property
    def has_saved(self) -> bool:
        """Whether the head was committed since the last resume."""
        return self.head is not None and self.head.sequence > (self.resumed_at or 0)

    def resume(self, catalog: Catalog, commit: Commit | None, lost: set[str]) -> None:
        newest = catalog.all_commits[-1] if catalog.all_commits else None
        if latest := commit or newest:
            self.run = latest.run
        if newest and self.resumed_at is None and not self.known:
            self.restarts, self.trained_seconds = newest.restarts + 1, newest.trained_seconds
        self.head = commit
        self.resumed_at = self.highest = max(self.highest, newest.sequence if newest else 0)
        self.known |= {seen.id for seen in catalog.all_commits}
        self.lost |= lost

    def abandoned(self) -> tuple[tuple[int, int], ...]:
        """For the next commit: what its line passed over before, and whatever came after the head."""
        earlier, reached = (self.head.abandoned, self.head.sequence) if self.head else ((), 0)
        return (*earlier, (reached + 1, self.highest)) if self.highest > reached else earlier

    def check(self, catalog: Catalog, where: str, *, mirror: bool = False, saving: int | None = None) -> None:
        """Refuse to write where something else has: going on would bury that work, and retention would delete it."""
        if catalog.fatal:
            raise CheckpointError(catalog.fatal[0])
        foreign = [commit for commit in catalog.all_commits if commit.id not in self.known]
        if mirror:  # if it was down at the resume, it may hold this run's older commits, unseen
            foreign = [
                commit for commit in foreign if commit.run != self.run or commit.sequence > (self.resumed_at or 0)
            ]
        if foreign and mirror and self.resumed_at is not None:
            raise CheckpointError(
                f"{where} has a checkpoint of step {foreign[-1].step} that this job did not see when it resumed, so "
                "nothing is uploaded. If the mirror was down then, restart the job; else another job writes there"
            )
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
        if any(commit.step == saving and commit.run != self.run for commit in catalog.commits):
            raise CheckpointError(f"{where} has another run's step {saving}: move that run's step folders away")
