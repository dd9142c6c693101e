"""distckpt as torchtitan's checkpointer: `config.checkpoint = CheckpointManager.Config(enable=True)`."""

from distckpt.integrations.torchtitan.manager import TitanCheckpointManager as CheckpointManager

__all__ = ["CheckpointManager"]
