"""Lightning: a callback that puts a CheckpointManager behind `fit`, and a plug-in for `ModelCheckpoint`'s files."""

from distckpt.integrations.lightning.callbacks import RandomState
from distckpt.integrations.lightning.checkpoint import DistckptCheckpoint
from distckpt.integrations.lightning.plugin import DistckptIO, load_from_checkpoint

__all__ = ["DistckptCheckpoint", "DistckptIO", "RandomState", "load_from_checkpoint"]
