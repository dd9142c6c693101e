"""What each snapshot says of the commits around it, so that a resume can tell whether it still counts."""

from distckpt.format.manifest import Commit
from distckpt.format.snapshot import SnapshotNote
from distckpt.run.catalog import Catalog
from distckpt.run.labels import MetricsByStep, merged
from distckpt.run.lineage import Lineage
from distckpt.snapshots.protocol import Retained


class Notes:
    """Makes the notes of the snapshots from one resume to the next. For the caller's thread; equal on all ranks."""

    def __init__(self, token: str, keepers: int, checkpoints: Catalog, resumed: SnapshotNote | None = None) -> None:
        self.token = resumed.token if resumed else token
        self._keepers = keepers
        self._found = [commit.id for commit in checkpoints.all_commits if not commit.diverged]
        self._saved_steps = {commit.step for commit in checkpoints.all_commits}
        self._number = resumed.number if resumed else 0
        self._saves: list[str] = []  # that have begun since the head was committed
        self._with_save: MetricsByStep = {}  # which reach the disk only after its commit

    def next(self, commit: Commit, lineage: Lineage, retained: Retained, recorded: MetricsByStep) -> SnapshotNote:
        """`retained` includes this snapshot."""
        head = lineage.head
        # A loop may record at every step, but only a checkpoint can take metrics.
        steps = [commit.step, *sorted(recorded.keys() & self._saved_steps)]
        recorded = {step: recorded[step] for step in steps if step in recorded}
        if head and head.id in self._saves:
            del self._saves[: self._saves.index(head.id) + 1]
        if retained.owed == commit.id:
            self._saves.append(commit.id)
            self._saved_steps.add(commit.step)
            self._with_save = recorded
        # A save that has failed may have left its manifest on one disk.
        lost = lineage.lost.union(self._saves) - {retained.owed}
        # After a rollback the newest commit is not the head, until the next save.
        commits = [head.id] if head and lineage.has_saved else [key for key in self._found if key not in lost]
        # By the clock, since a disk that was away may come back with snapshots that this attempt has not seen.
        self._number = max(self._number + 1, int(commit.created * 1000))
        return SnapshotNote(
            id=commit.id,
            step=commit.step,
            number=self._number,
            token=self.token,
            last_commit=commits[-1] if commits else None,
            lost=tuple(sorted(lost)),
            owed=retained.owed,
            retained=tuple(key for key in (retained.copied, retained.in_transit) if key and key != commit.id),
            keepers=self._keepers,
            recorded=tuple(merged(self._with_save if retained.owed else {}, recorded).items()),
            rollback=commit.rollback,
        )
