"""From a checkpoint to a released model: `export`, `publish` and `gather`."""

from distckpt.publish.release import export, publish
from distckpt.publish.tokenizer import keep_tokenizer
from distckpt.publish.zoo import GatherResult, Model, gather

__all__ = ["GatherResult", "Model", "export", "gather", "keep_tokenizer", "publish"]
