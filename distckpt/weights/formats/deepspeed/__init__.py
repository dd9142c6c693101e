"""Folders that DeepSpeed's `save_checkpoint` wrote, read as whole tensors by name. DeepSpeed itself is not needed."""

from distckpt.weights.formats.deepspeed.contents import read_deepspeed_files, refuse_placeholders
from distckpt.weights.formats.deepspeed.folder import deepspeed_files, is_model_file, model_file

FORMAT = "deepspeed"

__all__ = ["FORMAT", "deepspeed_files", "is_model_file", "model_file", "read_deepspeed_files", "refuse_placeholders"]
