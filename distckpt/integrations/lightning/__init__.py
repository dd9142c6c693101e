"""Lightning: a callback that puts a CheckpointManager behind `fit`, and a plug-in for `ModelCheckpoint`'s files."""

from typing import TYPE_CHECKING

from distckpt.integrations.lightning.callbacks import RandomState
from distckpt.integrations.lightning.plugin import DistckptIO, load_from_checkpoint

if TYPE_CHECKING:
    from distckpt.integrations.lightning.checkpoint import DistckptCheckpoint

__all__ = ["DistckptCheckpoint", "DistckptIO", "RandomState", "load_from_checkpoint"]


def __getattr__(name: str) -> object:
    """Every Trainer imports this package through an entry point, also one of a Lightning too old for the callback."""
    if name != "DistckptCheckpoint":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from distckpt.integrations.lightning.checkpoint import DistckptCheckpoint

    return DistckptCheckpoint
