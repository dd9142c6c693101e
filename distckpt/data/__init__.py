"""A data loader that resumes exactly."""

from distckpt.data.loader import ResumableLoader

__all__ = ["ResumableLoader"]
