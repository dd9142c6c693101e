"""The files of a checkpoint, and which checkpoints a folder holds. Knows nothing of ranks or of torch."""

from distckpt.format.catalog import CheckpointInfo, is_checkpoint, list_checkpoints

__all__ = ["CheckpointInfo", "is_checkpoint", "list_checkpoints"]
