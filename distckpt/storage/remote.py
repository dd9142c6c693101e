"""A folder behind any fsspec URL."""

import errno
import logging
import math
import os
import posixpath
import random
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BytesIO
from typing import Any, TypeVar

import fsspec

from distckpt.errors import CheckpointError
from distckpt.redaction import public_url, redact, safe_cause
from distckpt.storage.base import Item, Reader, Storage
from distckpt.storage.threads import event_loop
from distckpt.storage.urls import STORES, scheme_of

T = TypeVar("T")
logger = logging.getLogger("distckpt")

# How long one request is retried. The shorter time is for listing a server that has never answered, so that a wrong
# address is reported soon, and for just after giving up, so that an outage is waited out once and not once per request.
PATIENCE_SECONDS = 60.0
SHORT_PATIENCE_SECONDS = 3.0
RANGE_BYTES = 16 << 20

_STAMPS = ("generation", "etag", "ETag", "mtime", "updated", "last_modified", "LastModified", "created")
_jitter = random.SystemRandom()  # the global generator is part of the user's state


class FsspecStorage(Storage):
    """Any filesystem that fsspec knows, through its general methods. Any thread may call it, also after a fork.

    Each request goes through `_call`, which retries it and turns the library's errors into OSErrors. A subclass for
    one store says which errors may pass (`_transient`) and what they mean (`_explain`).
    """

    remote = True

    def __init__(self, url: str) -> None:
        self.url = re.sub(r"(?<![:/])/+$", "", public_url(url))
        self._location = url
        self._answered = False
        self._gave_up_at = -math.inf
        # By process, because connections do not survive a fork. A child keeps its parent's: closing would break them.
        self._filesystems: dict[int, Any] = {}
        scheme = scheme_of(url)
        try:
            kind = fsspec.get_filesystem_class(scheme)
        except ImportError as error:
            fix = f"pip install 'distckpt[{STORES[scheme]}]'" if scheme in STORES else str(error)
            raise CheckpointError(f"{self.url} needs a package that is not installed: {fix}") from error
        except ValueError:
            raise CheckpointError(
                f"{self.url}: fsspec knows no {scheme!r}. Use a path, s3://, gs:// or az://."
            ) from None
        self._asynchronous = kind.async_impl
        self._renames = kind.mv is not fsspec.AbstractFileSystem.mv  # which copies and deletes

    def _connect(self) -> tuple[Any, str]:
        options = {"loop": event_loop()} if self._asynchronous else {}
        fs, root = fsspec.url_to_fs(self._location, skip_instance_cache=True, use_listings_cache=False, **options)
        return fs, root

    def _locate(self, name: str) -> tuple[Any, str]:
        """The filesystem, and what it calls `name`."""
        if os.getpid() not in self._filesystems:
            self._filesystems.setdefault(os.getpid(), self._connect())
        fs, root = self._filesystems[os.getpid()]
        return fs, posixpath.join(root, name) if name else root

    def _transient(self, error: Exception) -> bool:
        if isinstance(error, OSError):
            return isinstance(error, ConnectionError | TimeoutError) or error.errno in (errno.EIO, errno.EBUSY)
        return False

    def _explain(self, error: Exception, name: str) -> OSError:
        if isinstance(error, FileNotFoundError):
            return FileNotFoundError(errno.ENOENT, "No such file", self.path(name))
        if isinstance(error, FileExistsError):
            return FileExistsError(errno.EEXIST, "The file exists", self.path(name))
        if self._transient(error):
            return self._unreachable(str(error), name)
        number = errno.EACCES if isinstance(error, PermissionError) else errno.EIO
        return OSError(number, redact(f"{type(error).__name__}: {error}"), self.path(name))

    def _unreachable(self, reason: str, name: str) -> OSError:
        text = f"The server cannot be reached or keeps failing ({redact(reason) or 'timed out'})"
        return OSError(errno.EHOSTUNREACH, text, self.path(name))

    @contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise self._explain(error, name) from safe_cause(error)

    def _call(self, name: str, request: Callable[[Any, str], T], *, listing: bool = False) -> T:
        """`request(filesystem, path)`, repeated while it fails in a way that may pass. Raises only OSErrors."""
        doubtful = (listing and not self._answered) or time.monotonic() < self._gave_up_at + PATIENCE_SECONDS
        patience = SHORT_PATIENCE_SECONDS if doubtful else PATIENCE_SECONDS
        deadline, delay = None, 0.1
        with self._explained(name):
            while True:
                try:
                    result = request(*self._locate(name))
                except Exception as error:
                    if not self._transient(error):
                        raise
                    deadline = deadline or time.monotonic() + patience
                    if time.monotonic() >= deadline:
                        self._gave_up_at = time.monotonic()
                        raise
                    logger.debug("Retrying %s: %s", self.path(name), repr(error))
                else:
                    self._answered, self._gave_up_at = True, -math.inf
                    return result
                time.sleep(max(0, min(delay * _jitter.uniform(0.5, 1), deadline - time.monotonic())))
                delay = min(2 * delay, 4)

    def _find(self, name: str, request: Callable[[Any, str], T], *, listing: bool = False) -> T:
        """As `_call`, but a missing bucket does not pass for a missing file."""
        try:
            return self._call(name, request, listing=listing)
        except FileNotFoundError:
            self._check_bucket()
            raise

    def _check_bucket(self) -> None:
        # A path that starts with a slash belongs to a filesystem without buckets.
        if bucket := self._locate("")[1].partition("/")[0]:
            try:
                self._call("", lambda fs, path: fs.info(bucket))
            except FileNotFoundError:
                raise OSError(errno.ENXIO, "The bucket does not exist", self.url) from None

    def identity(self) -> str:
        return f"{os.getpid()}:{self.url}" if self.url.startswith("memory:") else self.url

    def list(self, folder: str = "") -> dict[str, Item]:
        try:
            entries = self._find(folder, lambda fs, path: fs.ls(path, detail=True), listing=True)
        except FileNotFoundError:
            return {}
        items = {}
        for entry in entries:
            is_folder, size = entry["type"] == "directory", entry.get("size") or 0
            if entry["name"].strip("/") != self._locate(folder)[1].strip("/"):
                stamp = ":".join(str(entry[key]) for key in (*_STAMPS, "size") if key in entry)
                items[posixpath.basename(entry["name"].rstrip("/"))] = Item(is_folder, size, stamp)
            elif size and not is_folder:  # an empty one is how an object store marks a folder
                raise NotADirectoryError(errno.ENOTDIR, "Not a folder", self.path(folder))
        return items

    def _size(self, name: str) -> int:
        info = self._find(name, lambda fs, path: fs.info(path))
        if info["type"] == "directory":
            raise IsADirectoryError(errno.EISDIR, "Not a regular file", self.path(name))
        return int(info["size"])

    def _range(self, name: str, start: int, end: int) -> bytes:
        return self._find(name, lambda fs, path: bytes(fs.cat_file(path, start=start, end=end)))

    def read_range_into(self, name: str, offset: int, view: memoryview) -> int:
        """Read into `view`, and say how many bytes there were."""
        data = self._range(name, offset, offset + len(view))
        view[: len(data)] = data
        return len(data)

    def open(self, name: str, *, cached: bool = False) -> Reader:
        return _RangeReader(self, name, self._size(name))

    def read(self, name: str, limit: int) -> bytes:
        # One request for the bytes, whatever the size was a moment ago: the file may have been replaced since.
        size = self._size(name)
        data = self._range(name, 0, limit + 1) if 0 < size <= limit else b""
        if max(size, len(data)) > limit:
            raise OSError(errno.EFBIG, f"Expected at most {limit} bytes, found more", self.path(name))
        return data

    def write(self, name: str, blocks: Iterable[bytes | memoryview], *, durable: bool = True) -> None:
        if self._renames:
            return self._write_and_rename(name, blocks)
        # An object store can only copy, which is slow and may end after it returns. A whole file is one safe request.
        whole = BytesIO()
        whole.writelines(blocks)
        self._call(name, lambda fs, path: _with_folder(fs, path).pipe_file(path, whole.getvalue()))

    def _write_and_rename(self, name: str, blocks: Iterable[bytes | memoryview]) -> None:
        # Many filesystems publish what they have so far when a file is closed or dropped, hence the other name.
        suffix = f".{os.urandom(4).hex()}.tmp"
        file = self._call(name + suffix, lambda fs, path: _with_folder(fs, path).open(path, "wb"))
        try:
            for block in blocks:
                with self._explained(name):
                    file.write(block)
            with self._explained(name):
                file.close()
            self._call(name, lambda fs, path: fs.mv(path + suffix, path))
        except BaseException:
            with suppress(Exception):
                file.close()
            with suppress(OSError):
                self.remove(name + suffix)
            raise

    def remove(self, name: str, *, durable: bool = False) -> bool:
        try:
            self._size(name)
            self._call(name, lambda fs, path: fs.rm_file(path))
        except FileNotFoundError:
            return False
        return True

    def remove_folder(self, folder: str) -> None:
        # Some filesystems' rmdir takes the contents along, and the root may be a bucket.
        if folder and not self.list(folder):
            with suppress(Exception):
                fs, path = self._locate(folder)
                fs.rmdir(path)


def _with_folder(fs: Any, path: str) -> Any:
    if path.startswith("/"):  # an object store needs no folders, and would make the bucket
        fs.makedirs(posixpath.dirname(path), exist_ok=True)
    return fs


@dataclass
class _RangeReader(Reader):
    """Holds nothing open: each read is a request for a range of bytes."""

    storage: FsspecStorage
    name: str
    size: int

    def read_into(self, offset: int, buffer: memoryview) -> None:
        for start in range(0, buffer.nbytes, RANGE_BYTES):
            view = buffer.cast("B")[start : start + RANGE_BYTES]
            if offset + buffer.nbytes > self.size or self.storage.read_range_into(
                self.name, offset + start, view
            ) < len(view):
                raise EOFError(f"{self.storage.path(self.name)} ends before byte {offset + buffer.nbytes}")

    def close(self) -> None:
        pass
