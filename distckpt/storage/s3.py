"""A folder in S3. s3fs supplies the connection and its settings; the requests are made here."""

import asyncio
import errno
import re
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from typing import Any

from fsspec.asyn import sync

from distckpt.storage.base import Item
from distckpt.storage.buckets import BucketStorage, send_side_by_side

REQUEST_SECONDS = 300  # the libraries set no limit on sending to a server that has frozen

_BUSY = (
    *("InternalError", "RequestTimeout", "SlowDown", "OperationAborted", "ConditionalRequestConflict"),
    *("BadDigest", "XAmzContentSHA256Mismatch"),
)


class S3Storage(BucketStorage):
    """`s3://bucket/run`, in AWS or on any server that speaks S3. A large file is a multipart upload."""

    def _connect(self) -> tuple[Any, str]:
        fs, root = super()._connect()
        # The retries are ours alone: botocore's back-off draws from the user's `random` generator.
        fs.retries = 1
        fs.config_kwargs = {"max_pool_connections": 32, **fs.config_kwargs, "retries": {"total_max_attempts": 1}}
        return fs, root

    def _transient(self, error: Exception) -> bool:
        import aiohttp
        from botocore import exceptions, parsers

        code, status = _answer(error)
        if code:
            return code in _BUSY or status in (408, 429, 500, 502, 503, 504)
        broken = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
        return isinstance(
            error,
            (
                *broken,
                parsers.ResponseParserError,
                aiohttp.ClientError,
                ConnectionError,
                TimeoutError,
                asyncio.TimeoutError,
            ),
        )

    def _explain(self, error: Exception, name: str) -> OSError:
        code, status = _answer(error)
        if code in ("NoSuchKey", "404"):
            return super()._explain(FileNotFoundError(), name)
        if status == 412:
            return super()._explain(FileExistsError(), name)
        if status == 501 or re.search('Unknown parameter.*"If(None)?Match"', str(error)):  # an old server or botocore
            return OSError(errno.ENOTSUP, f"The request is not supported ({error})", self.path(name))
        if code == "NoSuchBucket":
            return OSError(errno.ENXIO, "The bucket does not exist. Create it, or correct the URL", self.path(name))
        if status in (401, 403) or "Credentials" in type(error).__name__:
            text = f"Access was refused ({code or error}). Check the AWS credentials and the bucket's policy"
            return PermissionError(errno.EACCES, text, self.path(name))
        if self._transient(error):
            return self._unreachable(code or str(error), name)
        return OSError(errno.EIO, f"{code or type(error).__name__}: {error}", self.path(name))

    def _request(self, method: str, name: str, **arguments: Any) -> Any:
        return self._call(name, lambda fs, path: _send(fs, method, path, **arguments))

    def _page(self, folder: str, **arguments: Any) -> Any:
        def request(fs: Any, path: str) -> Any:
            bucket, key, _ = fs.split_path(path.rstrip("/"))
            where = {"Bucket": bucket, "Prefix": key and f"{key}/", "Delimiter": "/"}
            return fs.call_s3("list_objects_v2", timeout=REQUEST_SECONDS, **where, **arguments)

        try:
            return self._call(folder, request, listing=True)
        except FileNotFoundError:  # S3 lists a missing folder as empty
            raise OSError(errno.ENXIO, "There is no such bucket at this endpoint", self.url) from None

    def _check_bucket(self) -> None:
        self._page("", MaxKeys=1)

    def identity(self) -> str:
        with self._explained(""):
            return f"{self._locate('')[0].s3.meta.endpoint_url} {self.url}"

    def list(self, folder: str = "") -> dict[str, Item]:
        items, more = {}, dict[str, str]()
        while True:
            page = self._page(folder, **more)
            for entry in page.get("CommonPrefixes", ()):
                items[entry["Prefix"].split("/")[-2]] = Item(True, 0, "")
            for entry in page.get("Contents", ()):
                stamp = f"{entry.get('ETag')}:{entry.get('LastModified')}"
                items[entry["Key"].split("/")[-1]] = Item(False, entry["Size"], stamp)
            if not page.get("IsTruncated"):
                items.pop("", None)  # the marker that some tools make for a folder
                return items
            more = {"ContinuationToken": page["NextContinuationToken"]}

    def _size(self, name: str) -> int:
        return int(self._find(name, lambda fs, path: _send(fs, "head_object", path))["ContentLength"])

    def read_range_into(self, name: str, offset: int, view: memoryview) -> int:
        def request(fs: Any, path: str) -> int:
            body = _send(fs, "get_object", path, Range=f"bytes={offset}-{offset + len(view) - 1}")["Body"]
            return int(sync(fs.loop, _receive, body, view))

        return self._call(name, request)

    def _put(self, name: str, data: BytesIO, *, exclusive: bool = False) -> None:
        self._request("put_object", name, Body=data, **({"IfNoneMatch": "*"} if exclusive else {}))

    def _put_parts(self, name: str, parts: Iterator[BytesIO]) -> None:
        upload = self._request("create_multipart_upload", name)["UploadId"]

        def send(number: int, part: BytesIO) -> dict[str, Any]:
            answer = self._request("upload_part", name, UploadId=upload, PartNumber=number, Body=part)
            return {"PartNumber": number, "ETag": answer["ETag"]}

        try:
            receipts = {"Parts": send_side_by_side(parts, send)}
            self._request("complete_multipart_upload", name, UploadId=upload, MultipartUpload=receipts)
        except BaseException:
            with suppress(OSError):
                self._request("abort_multipart_upload", name, UploadId=upload)
            raise

    def _delete(self, name: str, stamp: str | None = None) -> None:
        self._request("delete_object", name, **({"IfMatch": stamp.partition(":")[0]} if stamp else {}))

    def remove_folder(self, folder: str) -> None:
        # S3 has no folders, but some servers list an empty one until its marker is deleted.
        if folder:
            with suppress(OSError):
                self._delete(f"{folder}/")


def _send(fs: Any, method: str, path: str, **arguments: Any) -> Any:
    bucket, key, _ = fs.split_path(path)
    if "Body" in arguments:
        arguments["Body"].seek(0)
    return fs.call_s3(method, Bucket=bucket, Key=key, timeout=REQUEST_SECONDS, **arguments)


def _answer(error: Exception) -> tuple[str, int]:
    """The server's error code and HTTP status, if it answered. s3fs keeps botocore's error as the cause of its own."""
    response = getattr(error.__cause__, "response", None) or getattr(error, "response", None)
    if not isinstance(response, dict):
        return "", 0
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return str(response.get("Error", {}).get("Code") or status), status


async def _receive(body: Any, view: memoryview) -> int:
    filled = 0
    try:
        while chunk := await body.read(1 << 20):
            view[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
    finally:
        body.close()
    return filled
