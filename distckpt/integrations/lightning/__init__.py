"""Lightning: a plug-in that writes checkpoints in the background, with every rank's random state."""

from distckpt.integrations.lightning.callbacks import RandomState
from distckpt.integrations.lightning.plugin import DistckptIO, load_from_checkpoint

__all__ = ["DistckptIO", "RandomState", "load_from_checkpoint"]
