"""A CheckpointManager for the training function of Ray Train."""

from distckpt.integrations.ray.manager import RayCheckpointManager as CheckpointManager

__all__ = ["CheckpointManager"]
