"""CheckpointManager: the public arguments and their documentation. The work is the Checkpointer's."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from datetime import datetime, timedelta
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal

from distckpt.checkpointer import ending, process, resuming, saving, stepping
from distckpt.checkpointer.core import Checkpointer
from distckpt.checkpointer.options import Options
from distckpt.checkpointer.pending import PendingSave
from distckpt.errors import CheckpointError
from distckpt.monitor.events import Event
from distckpt.policy import Keep
from distckpt.run.catalog import CheckpointInfo
from distckpt.run.run import Location

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class CheckpointManager:
    """Saves `state` in the background and resumes it, on any number of ranks.

    Every rank of `process_group` makes the manager and calls each method, except `record`, `stats` and `paused`.

    Args:
        directory: A path or an fsspec URL. It may differ from rank to rank, and need not be shared.
        state: Entry names and what to save under them, held by reference.
        keep: How many checkpoints to keep, or a `Keep`. None keeps everything.
        every: For `maybe_save`: steps or time between saves, or "auto".
        snapshot_every: For `maybe_save`: steps between snapshots, or "auto". A snapshot is a copy of the state in host
            memory that outlives a crash, and `resume` takes it if it is newer than the last checkpoint.
        deadline: For `maybe_save`: when the job must have saved and stopped. By default, SLURM's end time.
        copies: How many disks hold each file. By default 2 where there are several, else 1.
        mirror: A slower, safer second home, filled in the background.
        overlap: A promise that optimizers' parameters and state change only in `step()`, so that they can be copied
            behind the next forward and backward pass.
        timeout: The longest wait without progress.
        step_timeout: End the process when a rank has died, or when the job has not reached `maybe_save` for this
            long, so that the launcher restarts the job.
        on_event: Is called with each `Event`, in order, on a thread of its own, on every rank that gives one.
        process_group: The ranks that checkpoint together. By default, all.
    """

    def __init__(
        self,
        directory: Location,
        state: Mapping[str, object],
        *,
        keep: int | Keep | None = None,
        every: int | timedelta | Literal["auto"] = timedelta(minutes=30),
        snapshot_every: int | Literal["auto"] | None = None,
        deadline: datetime | timedelta | None = None,
        copies: int | None = None,
        mirror: Location | None = None,
        overlap: bool = False,
        timeout: timedelta = timedelta(minutes=10),
        step_timeout: timedelta | None = None,
        on_event: Callable[[Event], object] | None = None,
        process_group: "ProcessGroup | None" = None,
    ) -> None:
        options = Options(
            keep=keep,
            every=every,
            snapshot_every=snapshot_every,
            copies=copies,
            overlap=overlap,
            mirror=mirror,
            deadline=deadline,
            timeout=timeout,
            step_timeout=step_timeout,
            on_event=on_event,
        )
        self._checkpointer = Checkpointer.join(process_group, directory, state, options)
        self._state = self._checkpointer.track(state)
        self._restored: CheckpointInfo | None = None
        self._unattended = ending.Unattended(self._checkpointer, self._state)

    def __del__(self) -> None:
        if hasattr(self, "_unattended"):  # or `__init__` has raised
            self._unattended.owner_is_gone(self._state)

    @property
    def restored(self) -> CheckpointInfo | None:
        """What `resume` loaded, if anything."""
        return self._restored

    def resume(self, step: int | Literal["best"] | None = None, *, skip: Iterable[str] = ()) -> int:
        """Load the last commit that is whole and sound, or the given step, and return its step: 0 if there is none.

        With no step, it takes a snapshot that a crashed job has left, if that is newer.
        `resume(step=0)` starts afresh. The entries in `skip` are left as they are.

        A job goes back to a step only once: after its launcher has restarted it, the same call goes on from the newest.
        """
        self._restored = resuming.resume(self._checkpointer, self._state, step, skip)
        return self._restored.step if self._restored else 0

    def load(
        self,
        source: Location,
        *,
        step: int | Literal["best"] | None = None,
        skip: Iterable[str] = (),
        rename: Mapping[str, str] | None = None,
        grow: bool = False,
    ) -> int:
        """Load the state from another run, or from what another tool saved, and return the step that it names.

        `rename` maps an entry's name here to its name in the source. With `grow`, a run's tensors may have fewer rows
        than the model's, as for a larger vocabulary: the new rows keep their values, and get moments of zero.
        """
        return resuming.load(self._checkpointer, self._state, source, step, skip, rename, grow=grow)

    def peek(self, entry: str, default: object = None) -> Any:
        """One entry of the checkpoint that `resume` would take, or `default`. The state is left alone."""
        return resuming.peek(self._checkpointer, entry, default)

    def save(
        self, step: int, *, metrics: Mapping[str, float] | None = None, pin: bool = False, blocking: bool = False
    ) -> PendingSave:
        """Copy the state and write it in the background. `step` is the number of completed steps.

        A pinned checkpoint is never pruned. With `blocking`, return only once it is durable. A step that is saved
        again keeps its pin and its metrics.
        """
        return saving.save(self._checkpointer, self._state, step, metrics, pin, blocking)

    def maybe_save(self, step: int, *, metrics: Mapping[str, float] | None = None) -> PendingSave | None:
        """Call after every step. Saves when it is time to; on preemption, saves durably and raises `Preempted`."""
        return stepping.maybe_save(self._checkpointer, self._state, step, metrics)

    def should_save(self, step: int) -> bool:
        """Whether `maybe_save(step)` would save, so that a loop can evaluate first. That call keeps to the answer."""
        return stepping.should_save(self._checkpointer, self._state, step)

    def record(self, step: int, metrics: Mapping[str, float]) -> None:
        """Add metrics to a saved step, from any one rank. The next `save`, `wait` or `close` applies them."""
        self._checkpointer.record(step, metrics)

    def stats(self) -> dict[str, float]:
        """This rank's numbers about its saves and its resume, for a tracker. A name is absent until it has a value."""
        return self._checkpointer.stats()

    def paused(self) -> AbstractContextManager[None]:
        """Stop the clock of `step_timeout` for all ranks, as for an evaluation. Any one rank may do so."""
        return self._checkpointer.paused()

    def wait(self) -> None:
        """Return once everything asked for so far is durable, in the mirror too."""
        saving.wait(self._checkpointer)

    def close(self) -> None:
        """Save the last step that `maybe_save` saw, wait, and release the memory, the lock and the signal handlers.

        A SIGTERM that no `maybe_save` has served would have ended the process, so it raises `Preempted` here.
        """
        self._state.stop_watching()
        ending.close(self._checkpointer, self._state)

    def __enter__(self) -> "CheckpointManager":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if error is None:
            self.close()
            return
        self._state.stop_watching()
        if process.is_success(error):
            failure = ending.leave(self._checkpointer, self._state)
        else:
            failure = ending.shutdown(self._checkpointer)
        if failure and isinstance(error, SystemExit | GeneratorExit) and not getattr(error, "code", None):
            raise failure  # or the process would exit with 0
        if failure and not isinstance(error, SystemExit | CheckpointError):
            ending.fail_at_exit(self._checkpointer, failure)  # `error` may be caught by someone who knows nothing of it
