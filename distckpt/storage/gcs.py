"""A folder in Google Cloud Storage. gcsfs lists and reads; the requests that write are made here."""

import asyncio
import errno
import inspect
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from types import MethodType
from typing import Any
from urllib.parse import quote

from distckpt.storage.buckets import PART_BYTES, BucketStorage, recycle

_BINARY = "application/octet-stream"


class GcsStorage(BucketStorage):
    """`gs://bucket/run`. A large file is a resumable upload, whose parts must arrive in order."""

    def _connect(self) -> tuple[Any, str]:
        fs, root = super()._connect()
        # The retries are ours alone: gcsfs's back-off draws from the user's `random` generator, and has no switch.
        fs._request = MethodType(inspect.unwrap(type(fs)._request), fs)
        return fs, root

    def _transient(self, error: Exception) -> bool:
        from gcsfs.retry import is_retriable

        if _is_refusal(error):
            return "Invalid Credentials" in str(error)  # the token expired on its way, and gcsfs renews it for a retry
        return bool(is_retriable(error)) or isinstance(error, ConnectionError | TimeoutError | asyncio.TimeoutError)

    def _explain(self, error: Exception, name: str) -> OSError:
        if getattr(error, "code", None) == 412:  # as older releases of gcsfs report it
            return super()._explain(FileExistsError(), name)
        if _is_refusal(error):
            text = f"Access was refused ({str(error).splitlines()[-1]}). Check the Google credentials and their role"
            return PermissionError(errno.EACCES, text, self.path(name))
        return super()._explain(error, name)

    def _check_bucket(self) -> None:
        # By a listing, since a role that may use the objects need not be allowed to look at the bucket.
        def request(fs: Any, path: str) -> None:
            bucket, _, key = path.partition("/")
            fs.call("GET", "b/{}/o", bucket, prefix=key or None, maxResults=1)

        try:
            self._call("", request)
        except FileNotFoundError:
            raise OSError(errno.ENXIO, "The bucket does not exist. Create it, or correct the URL", self.url) from None

    def _upload(self, name: str, **arguments: Any) -> Any:
        """The request that writes a file, or begins to. Returns the answer's headers."""

        def request(fs: Any, path: str) -> Any:
            bucket, _, key = path.partition("/")
            url = f"{fs.base.removesuffix('storage/v1/')}upload/storage/v1/b/{quote(bucket)}/o"
            return fs.call("POST", url, name=key, **arguments)[0]

        return self._find(name, request)

    def _put(self, name: str, data: BytesIO, *, exclusive: bool = False) -> None:
        condition = {"ifGenerationMatch": "0"} if exclusive else {}
        self._upload(name, uploadType="media", data=data.getvalue(), headers={"Content-Type": _BINARY}, **condition)

    def _put_parts(self, name: str, parts: Iterator[BytesIO]) -> None:
        session = self._upload(name, uploadType="resumable", json={"contentType": _BINARY})["Location"]
        try:
            for number, part in enumerate(parts):
                try:
                    self._send(name, session, number * PART_BYTES, part)
                finally:
                    recycle(part)
        except BaseException:
            with suppress(Exception):  # It is tried once: a session that stays is unseen, and expires in a week.
                self._locate(name)[0].call("DELETE", session)
            raise

    def _send(self, name: str, session: str, offset: int, part: BytesIO) -> None:
        end, last = offset + part.tell(), part.tell() < PART_BYTES
        span = f"{offset}-{end - 1}" if part.tell() else "*"
        headers = {"Content-Range": f"bytes {span}/{end if last else '*'}", "Content-Type": _BINARY}

        def request(fs: Any, path: str) -> None:
            answer, finished = fs.call("PUT", session, data=part.getvalue(), headers=dict(headers))
            # The server may keep only some of a part. It passes over those bytes when the part is sent again.
            if "Range" in answer if last else answer.get("Range") != f"bytes=0-{end - 1}":
                raise ConnectionError(f"the server has kept {answer.get('Range', 'none')} of {end} bytes")
            if last and not finished:
                raise ConnectionError("the server has not finished the upload")

        self._call(name, request)

    def _delete(self, name: str, stamp: str | None = None) -> None:
        condition = {"ifGenerationMatch": stamp.partition(":")[0]} if stamp else {}  # a stamp starts with it
        self._call(name, lambda fs, path: fs.call("DELETE", "b/{}/o/{}", *path.split("/", 1), **condition))


def _is_refusal(error: Exception) -> bool:
    """gcsfs has no class for a 403."""
    return getattr(error, "code", None) == 401 or (isinstance(error, OSError) and str(error).startswith("Forbidden"))
