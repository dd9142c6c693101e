"""The download cache. A file appears in it whole and checked, or not at all."""

import fcntl
import hashlib
import http.client
import logging
import os
import re
import secrets
import ssl
import time
import urllib.error
import urllib.request
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO
from urllib.parse import unquote, urlsplit

import torch

from distckpt.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError
from distckpt.progress import progress_bar
from distckpt.redaction import redact
from distckpt.weights.fetch.checksums import Checksum
from distckpt.weights.formats.files import refuse_impostors

_log = logging.getLogger("distckpt")
_PAUSES = (0.25, 1, 4)  # seconds before each further attempt
_SILENCE = 60  # seconds after which a connection counts as lost
_report_progress: ContextVar[Callable[[], None]] = ContextVar("report_progress", default=lambda: None)


@contextmanager
def reporting_to(report_progress: Callable[[], None]) -> Iterator[None]:
    """Call `report_progress` as bytes arrive, so that ranks waiting for a long download do not take it for a hang."""
    token = _report_progress.set(report_progress)
    try:
        yield
    finally:
        _report_progress.reset(token)


def cached(key: str, label: str, checksum: str | None, write: Callable[[IO[bytes]], object]) -> Path:
    """The cache's file for `key`. `write` makes it, in one process however many ask."""
    name = re.sub(r"[^\w.-]", "_", label.rpartition("/")[2], flags=re.ASCII)[-100:]
    expected = Checksum.expected(checksum, name)
    path = Path(torch.hub.get_dir(), "distckpt", hashlib.sha256(key.encode()).hexdigest()[:32], f"_{name}").absolute()
    if _is_good(path, expected):
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with _exclusive(path.parent):
        if _is_good(path, expected):
            return path
        part = path.with_name(f"{secrets.token_hex(8)}.part")
        try:
            with open(part, "wb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            with open(part, "rb") as file:
                refuse_impostors(file.read(512), label)
            if expected:
                expected.verify(part, label)
            part.replace(path)
        finally:
            part.unlink(missing_ok=True)
    return path


def _is_good(path: Path, expected: Checksum | None) -> bool:
    try:
        if expected:
            expected.verify(path, path)
    except (CorruptCheckpointError, FileNotFoundError):
        return False
    return path.is_file()


@contextmanager
def _exclusive(folder: Path) -> Iterator[None]:
    with open(folder / "lock", "a") as lock:
        with suppress(OSError):  # without locks several processes download, and each rename is still atomic
            fcntl.flock(lock, fcntl.LOCK_EX)
            for leftover in folder.glob("[0-9a-f]*.part"):
                leftover.unlink()
        try:
            yield
        finally:
            with suppress(OSError):  # closing would not free it while a forked child has the file open
                fcntl.flock(lock, fcntl.LOCK_UN)


def copy(read: Callable[[int], bytes], target: IO[bytes], size: int | None, label: str) -> None:
    """With a progress bar, if there is a terminal to show it."""
    _log.info("Downloading %s", label)
    with progress_bar(label.rpartition("/")[2]) as report:
        while block := read(1 << 20):
            target.write(block)
            report(target.tell(), size)
            _report_progress.get()()
    if size is not None and target.tell() != size:
        raise ConnectionError(f"{target.tell():,} of {size:,} bytes arrived")


def download(url: str, checksum: str | None) -> Path:
    """A file from an HTTP server, which is asked only if the cache lacks it."""
    label = redact(url)

    def write(file: IO[bytes]) -> None:
        for pause in (*_PAUSES, None):
            file.seek(0)
            file.truncate()
            try:
                with urllib.request.urlopen(_request(url), timeout=_SILENCE) as response:
                    return copy(response.read, file, response.length, label)
            except (OSError, http.client.HTTPException) as error:
                reason = str(error).replace(url.partition("?")[2] or "\0", "...")
                if getattr(error, "code", None) in (404, 410):
                    raise CheckpointNotFoundError(f"{label} does not exist: {reason}") from None
                if pause is None or not _is_passing(error):
                    raise CheckpointError(f"Cannot download {label}: {reason}") from None
                _log.warning("Downloading %s failed (%s); trying again", label, reason)
                time.sleep(pause)

    return cached(url, label, checksum, write)


def _request(url: str) -> urllib.request.Request:
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    request = urllib.request.Request(parts._replace(netloc=host).geturl(), headers={"User-Agent": "distckpt"})
    if login:  # for this host only, not for one that it redirects to
        request.add_unredirected_header("Authorization", f"Basic {b64encode(unquote(login).encode()).decode()}")
    return request


def _is_passing(error: Exception) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        return error.code in (408, 429) or error.code >= 500
    if isinstance(error, urllib.error.URLError):
        return not isinstance(error.reason, ssl.SSLCertVerificationError)
    return isinstance(error, (ConnectionError, TimeoutError, ssl.SSLError, http.client.IncompleteRead))
