"""What `save` returns."""

import os
from concurrent.futures import Future, wait
from dataclasses import dataclass

from distckpt.comm.failure_detector import FailureDetector
from distckpt.errors import DivergedError
from distckpt.format.manifest import Commit
from distckpt.run.catalog import CheckpointInfo


@dataclass
class SaveStats:
    """This rank's times. All but the stall are None until the save is done."""

    stall_seconds: float = 0.0  # inside `save`, and then any wait for it inside the next `optimizer.step()`
    write_seconds: float | None = None  # in the background
    total_seconds: float | None = None  # from the call until durable
    nbytes: int | None = None  # of the whole checkpoint


@dataclass(frozen=True)
class Committed:
    commit: Commit
    path: str
    divergence: DivergedError | None = None


class PendingSave:
    """A save in flight. Its methods are local to the rank, and asking for a failure does not clear it."""

    def __init__(self, step: int, outcome: "Future[Committed]", detector: FailureDetector) -> None:
        self.step = step
        self.stats = SaveStats()
        self._detector = detector
        self._outcome = outcome

    def __repr__(self) -> str:
        return f"<PendingSave of step {self.step}: {'done' if self.done() else 'in flight'}>"

    def moved_to(self, folder: str) -> "PendingSave":
        """The same committed save, once its run folder has been renamed."""
        committed, outcome = self._outcome.result(), Future[Committed]()
        outcome.set_result(Committed(committed.commit, os.path.join(folder, os.path.basename(committed.path))))
        moved = PendingSave(self.step, outcome, self._detector)
        moved.stats = self.stats
        return moved

    def done(self) -> bool:
        """Whether it has been committed or has failed."""
        return self._outcome.done()

    def result(self, timeout: float | None = None) -> CheckpointInfo:
        """Wait for the commit, or raise its failure. Raises TimeoutError after `timeout` seconds."""
        if timeout is not None and not wait([self._outcome], timeout).done:
            raise TimeoutError(f"the save of step {self.step} is still in flight after {timeout:g} s")
        committed = self._detector.result(self._outcome, "writer", f"the save of step {self.step}")
        return CheckpointInfo.of(committed.commit, committed.path)
