"""The errors that distckpt raises."""

from distckpt.redaction import redact


class CheckpointError(Exception):
    """Base of every error about a checkpoint. Its message holds no credential."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(arg) if isinstance(arg, str) else arg for arg in args))


class CorruptCheckpointError(CheckpointError):
    """Files are damaged or missing, and no other copy could stand in."""


class StateMismatchError(CheckpointError):
    """The checkpoint does not fit the live state."""


class DivergedError(CheckpointError):
    """A parameter has turned NaN or infinite. `resume` passes over that state, and takes the last sound one.

    `step` is the one that was being saved, and `parameters` are their names in the checkpoint.
    """

    def __init__(self, message: str, step: int | None = None, parameters: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.step = step
        self.parameters = parameters


class PeerError(CheckpointError):
    """Another rank died, froze or did not make the same call. The manager cannot be used again."""


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """There is no such checkpoint."""


class UnreachableError(CheckpointError):
    """Storage did not answer, or refused. What it holds may be perfectly good."""


class InterruptedSaveError(CheckpointError):
    """Ctrl-C cut the copy of the state short, so that save is lost. The next `save` does not raise it."""


class MirrorTakenError(CheckpointError):
    """The mirror holds another job's checkpoints, so this job will never upload to it."""


class UnsupportedValueError(CheckpointError, TypeError):
    """The state holds something that cannot be saved exactly."""


class InvalidArgumentError(CheckpointError, ValueError):
    """An argument makes no sense, or ranks gave different ones."""


class Preempted(SystemExit):
    """`maybe_save` saved durably, and the job is to stop. `close` raises it too, for a signal that came too late.

    `reason` is "SIGTERM", "SIGUSR1", "deadline" or "request". The exit status is 143, so that a scheduler sees an
    unfinished job, except after an operator's request, where it is 0 so that nothing restarts the job.
    """

    def __init__(self, reason: str, step: int | None = None) -> None:
        super().__init__(0 if reason == "request" else 143)
        self.reason = reason
        self.step = step

    def __reduce__(self) -> tuple[type, tuple[str, int | None]]:
        return type(self), (self.reason, self.step)

    def __str__(self) -> str:
        return f"saved step {self.step} and stopped: {self.reason}"
