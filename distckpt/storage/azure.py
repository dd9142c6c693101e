"""A folder in Azure Blob Storage. adlfs supplies the connection and its settings; the requests are made here."""

import asyncio
import errno
import os
import secrets
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from io import BytesIO
from typing import Any, TypeVar

from fsspec.asyn import sync

from distckpt.storage.base import Item
from distckpt.storage.buckets import BucketStorage, send_side_by_side

T = TypeVar("T")

_ONCE = {"retry_total": 0}  # The SDK would wait 15 seconds before its first retry.


class AzureStorage(BucketStorage):
    """`az://container/run`. A file is a block blob, whose blocks nobody sees until their list is committed."""

    def _connect(self) -> tuple[Any, str]:
        fs, root = super()._connect()
        weakref.finalize(self, _disconnect, fs, os.getpid()).atexit = False  # adlfs does so only at exit
        return fs, root

    def _transient(self, error: Exception) -> bool:
        from azure.core import exceptions

        broken = exceptions.ServiceRequestError, exceptions.ServiceResponseError, exceptions.IncompleteReadError
        status = getattr(error, "status_code", None)
        return status in (408, 429, 500, 502, 503, 504) or isinstance(error, (*broken, asyncio.TimeoutError))

    def _explain(self, error: Exception, name: str) -> OSError:
        from azure.core.exceptions import ClientAuthenticationError

        code, status = getattr(error, "error_code", None), getattr(error, "status_code", None)
        if code == "ContainerNotFound":
            return OSError(errno.ENXIO, "The container does not exist. Create it, or correct the URL", self.path(name))
        if status == 404:
            return super()._explain(FileNotFoundError(), name)
        if code == "BlobAlreadyExists" or status == 412:
            return super()._explain(FileExistsError(), name)
        if status in (401, 403) or isinstance(error, ClientAuthenticationError):
            reason = getattr(code, "value", code) or "no credentials"
            text = f"Access was refused ({reason}). Check the Azure credentials and their role"
            return PermissionError(errno.EACCES, text, self.path(name))
        return super()._explain(error, name)

    def _request(self, name: str, request: Callable[[Any, str], Awaitable[T]], *, listing: bool = False) -> T:
        """Await `request(the container's client, the blob's name)`."""

        async def send(fs: Any, path: str) -> T:
            container, _, blob = path.partition("/")
            return await request(fs.service_client.get_container_client(container), blob)

        result: T = self._call(name, lambda fs, path: sync(fs.loop, send, fs, path), listing=listing)
        return result

    def _on_blob(self, name: str, request: Callable[[Any], Awaitable[T]]) -> T:
        return self._request(name, lambda container, blob: request(container.get_blob_client(blob)))

    def identity(self) -> str:
        with self._explained(""):
            return f"{self._locate('')[0].service_client.url.partition('?')[0]} {self.url}"

    def list(self, folder: str = "") -> dict[str, Item]:
        async def request(container: Any, blob: str) -> dict[str, Item]:
            prefix, items = f"{blob.rstrip('/')}/".lstrip("/"), {}
            async for entry in container.walk_blobs(prefix or None, **_ONCE):
                name = entry.name[len(prefix) :]
                if name.endswith("/"):
                    items[name[:-1]] = Item(True, 0, "")
                elif name:  # An account with a hierarchy also has an empty blob for each folder.
                    items.setdefault(name, Item(False, entry.size, entry.etag))
            return items

        return self._request(folder, request, listing=True)

    def _check_bucket(self) -> None:
        """Every answer already tells a missing container from a missing blob."""

    def _size(self, name: str) -> int:
        return int(self._on_blob(name, lambda blob: blob.get_blob_properties(**_ONCE)).size)

    def _range(self, name: str, start: int, end: int) -> bytes:
        async def request(blob: Any) -> bytes:
            return bytes(await (await blob.download_blob(start, end - start, **_ONCE)).readall())

        return self._on_blob(name, request)

    def _put(self, name: str, data: BytesIO, *, exclusive: bool = False) -> None:
        self._on_blob(name, lambda blob: blob.upload_blob(data.getvalue(), overwrite=not exclusive, **_ONCE))

    def _put_parts(self, name: str, parts: Iterator[BytesIO]) -> None:
        upload = secrets.token_hex(8)  # A killed writer's blocks stay for a week, and must not be taken for ours.

        def send(number: int, part: BytesIO) -> str:
            block = f"{upload}{number:08d}"
            self._on_blob(name, lambda blob: blob.stage_block(block, part.getvalue(), **_ONCE))
            return block

        blocks = send_side_by_side(parts, send)
        self._on_blob(name, lambda blob: blob.commit_block_list(blocks, **_ONCE))

    def _delete(self, name: str, stamp: str | None = None) -> None:
        from azure.core import MatchConditions

        condition = {"etag": stamp, "match_condition": MatchConditions.IfNotModified} if stamp else {}
        self._on_blob(name, lambda blob: blob.delete_blob(**condition, **_ONCE))

    def remove(self, name: str, *, durable: bool = False) -> bool:
        try:
            self._delete(name)
        except FileNotFoundError:
            return False
        return True

    def remove_folder(self, folder: str) -> None:
        # Only an account with a hierarchy has folders, and it refuses to delete one that is not empty.
        with suppress(OSError):
            if folder and not self._size(folder):
                self._delete(folder)


def _disconnect(fs: Any, pid: int) -> None:
    if os.getpid() == pid:
        asyncio.run_coroutine_threadsafe(fs.service_client.close(), fs.loop)
