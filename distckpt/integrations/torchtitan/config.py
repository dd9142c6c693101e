"""torchtitan's checkpoint config with distckpt's options, each of which becomes a flag."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Any, Literal

import tyro
from torchtitan.components.checkpointer import CheckpointManager as DcpManager
from torchtitan.tools import filesystem

from distckpt import Event, Keep
from distckpt.extend import public_url


@dataclass(kw_only=True, slots=True)
class TitanCheckpointConfig(DcpManager.Config):  # type: ignore[misc]
    """Checkpoints with distckpt."""

    async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = "async"
    """With disabled, training waits until each checkpoint is durable. async_with_pinned_mem turns on overlap."""

    interval_seconds: float | Literal["auto"] | None = None
    """Save by the clock, in place of interval."""

    keep_every: int | None = None
    """Beside keep_latest_k, keep the checkpoints whose step is a multiple of this."""

    snapshot_every: int | Literal["auto"] | None = None
    """Steps between snapshots in host memory, which outlive a crash of the ranks."""

    overlap: bool = False
    """Copy the optimizers' parameters and state behind the next forward and backward pass."""

    copies: int | None = None
    """How many disks hold each file. By default 2 where there are several, else 1."""

    mirror: str | None = None
    """A path or URL for a second copy of the checkpoints, filled in the background."""

    export_folder: str | None = None
    """Where the model-only last save goes, if not into folder. All ranks must see it."""

    deadline_seconds: float | None = None
    """Save and stop within this time from the start. By default, before SLURM's end time."""

    timeout_seconds: float = 600.0
    """The longest wait without progress."""

    step_timeout_seconds: float | None = None
    """End the process when a rank has died, or when a step with its validation takes longer than this."""

    on_event: Annotated[Callable[[Event], object] | None, tyro.conf.Suppress] = None
    """Is called with each event, on a thread of its own. It is not a flag."""

    def __post_init__(self: Any) -> None:
        """torchtitan refuses last_save_in_hf if `folder` is a URL. That is a rule for where the last save goes."""
        folder = self.folder
        if self.export_folder and filesystem.is_remote(folder):
            self.folder = self.export_folder
        DcpManager.Config.__post_init__(self)
        self.folder = folder

    def to_dict(self) -> dict[str, Any]:
        """torchtitan logs this and sends it to trackers, so the mirror goes without its credentials."""
        return {**DcpManager.Config.to_dict(self), "mirror": self.mirror and public_url(self.mirror)}


def manager_options(config: TitanCheckpointConfig) -> dict[str, Any]:
    """The arguments of distckpt's own CheckpointManager."""
    options = {"mirror": config.mirror, "timeout": _duration(config.timeout_seconds), "on_event": config.on_event}
    if config.load_only:
        return options
    return options | {
        "keep": Keep(last=config.keep_latest_k, every=config.keep_every) if config.keep_latest_k else None,
        "every": config.interval if config.interval_seconds is None else _duration(config.interval_seconds),
        "snapshot_every": config.snapshot_every,
        "overlap": config.overlap or config.async_mode == "async_with_pinned_mem",
        "copies": config.copies,
        "deadline": _duration(config.deadline_seconds),
        "step_timeout": _duration(config.step_timeout_seconds),
    }


def _duration(seconds: float | str | None) -> timedelta | str | None:
    return timedelta(seconds=seconds) if isinstance(seconds, int | float) else seconds
