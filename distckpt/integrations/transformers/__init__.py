"""Hugging Face's Trainer, with its checkpoints saved and resumed by distckpt."""

from distckpt.integrations.transformers.trainer import DistckptMixin, Trainer

__all__ = ["DistckptMixin", "Trainer"]
