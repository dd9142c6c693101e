"""A DeepSpeed engine as the state of a manager: `CheckpointManager("run", state_of(engine))`."""

from distckpt.integrations.deepspeed.entries import state_of

__all__ = ["state_of"]
