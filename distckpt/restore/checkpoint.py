"""One checkpoint, opened by one process with no process group."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from distckpt.errors import CheckpointNotFoundError, CorruptCheckpointError, InvalidArgumentError
from distckpt.format.nodes import Node
from distckpt.restore.lazy import LoneReader
from distckpt.run.run import Location, Run
from distckpt.run.scores import plain_metrics, record_scores
from distckpt.run.select import Step, check_step, open_stored
from distckpt.run.stored import StoredCheckpoint
from distckpt.run.verify import verify
from distckpt.values.objects.plain import without_absent_classes


class Checkpoint:
    """`info` describes it, and `entries` names what it holds.

    Several threads may use it. Their reads take turns, and each read keeps the disk busy by itself.
    """

    def __init__(self, stored: StoredCheckpoint, rank: int | None = None) -> None:
        self.info = stored.run.info(stored.catalog, stored.commit)
        self.manifest = stored.manifest
        self.entries = list(stored.manifest.entries)
        self._stored = stored
        self._reader = LoneReader(stored, rank)

    def __repr__(self) -> str:
        return f"<Checkpoint of step {self.info.step} at {self.info.path!r}: {', '.join(self.entries)}>"

    def read(self, entry: str) -> Any:
        """The entry as ordinary values, with whole tensors on the CPU. A module gives its state dict."""
        return self._reader.read(without_absent_classes(self._tree(entry)))

    def lazy(self, entry: str) -> Any:
        """Like `read`, with a LazyTensor for each tensor. Values of registered types stay in their encoded form."""
        return self._reader.lazy({entry: self._tree(entry)})[entry]

    def record(self, metrics: Mapping[str, float]) -> None:
        """Add metrics to it on disk, where a running job's `Keep(best=...)` finds them."""
        plain = plain_metrics(metrics)
        with self._reader.reading():
            record_scores(self._stored.run, self._stored.commit, plain)
            self.info = replace(self.info, metrics=self.info.metrics | plain)

    def verify(self) -> None:
        """Check every byte of every copy. Raises CorruptCheckpointError, naming each damaged or missing file."""
        stored = self._stored
        with self._reader.reading():
            if problems := verify(stored.run, stored.catalog, stored.commit).problems:
                raise CorruptCheckpointError(f"step {self.info.step} is damaged:\n  " + "\n  ".join(problems.values()))

    def _tree(self, entry: str) -> Node:
        if entry not in self.manifest.entries:
            raise CheckpointNotFoundError(f"{self.info.path} has no entry {entry!r}, only {self.entries}")
        return self._reader.trees([entry])[entry]


def open_checkpoint(
    directory: Location | Sequence[Location], step: Step = None, *, rank: int | None = None
) -> Checkpoint:
    """Open a step folder, or a step of a run folder or of several nodes' folders: by default what would be resumed.

    Where the ranks that saved it differed, it gives the values of `rank`. Without one, it gives the lowest rank's
    buffers and plain values, and refuses to read parameters that differed.
    """
    stored = open_stored(Run.open(directory), check_step(step))
    world = stored.commit.world_size
    if rank is not None and (type(rank) is not int or rank not in range(world)):
        raise InvalidArgumentError(f"step {stored.commit.step} was saved by ranks 0 to {world - 1}, not {rank!r}")
    return Checkpoint(stored, rank)
