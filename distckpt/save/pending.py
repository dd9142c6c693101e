"""What `save` returns."""

from concurrent.futures import Future, wait
from dataclasses import dataclass

from distckpt.comm.failure_detector import FailureDetector
from distckpt.run.catalog import CheckpointInfo


@dataclass
class SaveStats:
    """This rank's times. All but the stall are None until the save is done."""

    stall_seconds: float = 0.0  # inside `save`
    write_seconds: float | None = None  # in the background
    total_seconds: float | None = None  # from the call until durable
    nbytes: int | None = None  # of the whole checkpoint


class PendingSave:
    """A save in flight. Its methods are local to the rank, and asking for a failure does not clear it."""

    def __init__(self, step: int, watch: FailureDetector) -> None:
        self.step = step
        self.stats = SaveStats()
        self._watch = watch
        self._outcome: Future[CheckpointInfo] = Future()

    def __repr__(self) -> str:
        return f"<PendingSave of step {self.step}: {'done' if self.done() else 'in flight'}>"

    def done(self) -> bool:
        """Whether it has been committed or has failed."""
        return self._outcome.done()

    def result(self, timeout: float | None = None) -> CheckpointInfo:
        """Wait for the commit, or raise its failure. Raises TimeoutError after `timeout` seconds."""
        if timeout is not None and not wait([self._outcome], timeout).done:
            raise TimeoutError(f"the save of step {self.step} is still in flight after {timeout:g} s")
        return self._watch.result(self._outcome, "writer", f"the save of step {self.step}")
