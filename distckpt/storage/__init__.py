"""Places that hold files, behind one small interface."""

import concurrent.futures.thread  # noqa: F401  (asyncio needs it, and it cannot be imported once the main script ends)
import os
import re
from pathlib import Path

from distckpt.errors import CheckpointError
from distckpt.storage.base import ALIGNMENT, Item, Reader, Storage
from distckpt.storage.local import LocalStorage
from distckpt.storage.memory import aligned_buffer
from distckpt.storage.urls import STORES, scheme_of

__all__ = ["ALIGNMENT", "Item", "LocalStorage", "Reader", "Storage", "aligned_buffer", "open_storage"]

_URL = re.compile(r"([A-Za-z][\w+.-]*::)*[A-Za-z][\w+.-]*://")
# What pathlib makes of a URL. Taking it for a folder would leave the checkpoints on a disk that nobody looks at.
_MANGLED_URL = re.compile(r"(s3a?|gs|gcs|az|abfss?|hdfs|https?|memory|file):/(?!/)")


def open_storage(location: str | os.PathLike[str]) -> Storage:
    """The storage for a path or an fsspec URL. Nothing is read or made yet."""
    text = os.fsdecode(location)
    if _MANGLED_URL.match(text):
        raise CheckpointError(f"{text!r} looks like a URL that lost a slash. Pass a URL as a str, not as a Path.")
    if text.startswith("file://"):
        text = re.sub(r"^file://(localhost(?=/))?", "", text)
    elif _URL.match(text):
        return _open_url(text)
    if not text or "\0" in text:
        raise CheckpointError(f"{text!r} is not a path. Name a folder, or a URL such as s3://bucket/run.")
    return LocalStorage(Path(os.path.expanduser(text)).absolute())


def _open_url(url: str) -> Storage:
    from distckpt.storage.azure import AzureStorage
    from distckpt.storage.gcs import GcsStorage
    from distckpt.storage.remote import FsspecStorage
    from distckpt.storage.s3 import S3Storage

    classes: dict[str, type[FsspecStorage]] = {"s3": S3Storage, "gcs": GcsStorage, "azure": AzureStorage}
    return classes.get(STORES.get(scheme_of(url), ""), FsspecStorage)(url)
