"""A folder on a mounted filesystem."""

import errno
import os
import stat
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from functools import cached_property
from pathlib import Path

import psutil

from distckpt.storage import lock
from distckpt.storage.base import Item, Reader, Storage
from distckpt.storage.direct import DiskFile, sync

_NETWORK_FILESYSTEMS = (
    *("nfs", "lustre", "gpfs", "cifs", "smb", "ceph", "fuse.", "beegfs", "wekafs", "panfs", "glusterfs"),
    *("afs", "9p", "virtiofs", "pvfs", "ocfs", "gfs", "dvs"),
)
_CREATE_ATTEMPTS = 20


class LocalStorage(Storage):
    """A folder on a local disk or a network filesystem. Any thread may call it.

    A file is written under a temporary name, synced and renamed, and then the folders that lead to it are synced.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._anchored = False  # the folders above the root are known to be durable
        self.url = str(root)

    @cached_property
    def filesystem(self) -> str:
        """Its type, such as "ext4". Empty if that is not known."""
        root = Path(os.path.realpath(self._root))
        kinds: dict[Path, str] = {}
        with suppress(OSError):
            kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
        return next((kinds[folder] for folder in (root, *root.parents) if folder in kinds), "")

    @cached_property
    def remote(self) -> bool:  # type: ignore[override]
        return self.filesystem == "fuse" or self.filesystem.startswith(_NETWORK_FILESYSTEMS)

    def identity(self) -> str:
        root = Path(os.path.realpath(self._root))
        nearest = next(folder for folder in (root, *root.parents) if os.path.exists(folder))
        return f"{os.stat(nearest).st_dev}:{root}"

    def list(self, folder: str = "") -> dict[str, Item]:
        try:
            with os.scandir(self.path(folder)) as entries:
                return {entry.name: item for entry in entries if (item := _describe(entry))}
        except FileNotFoundError:
            _refuse_dangling_link(self._root)
            return {}

    def names(self) -> set[str]:
        try:
            return set(os.listdir(self._root))
        except FileNotFoundError:
            _refuse_dangling_link(self._root)
            return set()

    def is_link(self, name: str) -> bool:
        return os.path.islink(self.path(name))

    def _refuse_link(self, name: str) -> None:
        """A linked folder belongs to someone else, such as another run."""
        while name := name.rpartition("/")[0]:
            if self.is_link(name):
                advice = "A link, and nothing is changed through one: remove it, or put a copy in its place"
                raise OSError(errno.EPERM, advice, self.path(name))

    def open(self, name: str, *, cached: bool = False) -> Reader:
        return DiskFile(self.path(name), os.O_RDONLY, direct=not cached)

    def read(self, name: str, limit: int) -> bytes:
        with closing(self.open(name, cached=True)) as file:
            if file.size > limit:
                raise OSError(errno.EFBIG, f"Expected at most {limit} bytes, found {file.size}", self.path(name))
            data = bytearray(file.size)
            try:
                file.read_into(0, memoryview(data))
            except EOFError:
                raise OSError(errno.EIO, "The file shrank while it was read", self.path(name)) from None
        return bytes(data)

    def write(self, name: str, blocks: Iterable[bytes | memoryview], *, durable: bool = True) -> None:
        self._refuse_link(name)
        path = self._root / name
        temporary = _temporary_name(path)
        file = self._create(temporary)
        try:
            with closing(file):
                offset = 0
                for block in blocks:
                    file.write_from(offset, memoryview(block))
                    offset += memoryview(block).nbytes
                if durable:
                    file.sync()
            os.replace(temporary, str(path))
        except BaseException:
            with suppress(OSError):
                os.unlink(temporary)
            raise
        if durable:
            self._sync_folders(path)

    def _create(self, path: str) -> DiskFile:
        # Another process may remove the folder, which is empty, between mkdir and open.
        for _ in range(_CREATE_ATTEMPTS):
            with suppress(FileNotFoundError):
                self._make(Path(path).parent)
                return DiskFile(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, direct=True)
        _refuse_dangling_link(Path(path).parent)
        raise OSError(errno.EIO, "The folder cannot be made, or keeps vanishing", os.path.dirname(path))

    def _make(self, folder: Path) -> None:
        if not os.path.isdir(folder):
            self._anchored &= folder != self._root
            self._make(folder.parent)
            with suppress(FileExistsError):
                os.mkdir(str(folder))

    def _sync_folders(self, path: Path) -> None:
        """Any folder on the way may be new, even one that we found: another rank may have made it a moment ago."""
        for folder in path.parents:
            _sync_folder(folder)
            if (self._anchored and folder == self._root) or os.path.ismount(folder):
                break
        self._anchored = True

    def remove(self, name: str, *, durable: bool = False) -> bool:
        self._refuse_link(name)
        try:
            os.unlink(self.path(name))
        except FileNotFoundError:
            return False
        if durable:
            _sync_folder((self._root / name).parent)
        return True

    def remove_if_unchanged(self, name: str, stamp: str) -> None:
        # No call compares and unlinks at once. So the file is taken out of the way, and put back if it is another.
        self._refuse_link(name)
        path = self._root / name
        taken = _temporary_name(path)
        try:
            os.rename(path, taken)
        except FileNotFoundError:
            return
        with suppress(FileNotFoundError):  # a running job removes temporary files
            if _stamp(os.stat(taken)) != stamp and not os.path.lexists(path):
                os.rename(taken, path)
            else:
                os.unlink(taken)
        _sync_folder(path.parent)

    def duplicate(self, name: str, new_name: str) -> None:
        self._refuse_link(new_name)
        target = self._root / new_name
        self._make(target.parent)
        try:
            os.link(self.path(name), target)
        except FileNotFoundError:
            raise
        except OSError:  # no hard links here, or the name is taken
            super().duplicate(name, new_name)
        self._sync_folders(target)

    def remove_folder(self, folder: str) -> None:
        try:
            os.rmdir(self.path(folder))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR, errno.EBUSY):
                raise

    def lock(self, nonce: str, progress: Callable[[], None] = lambda: None) -> Callable[[], None]:
        _refuse_dangling_link(self._root)
        self._make(self._root)
        return lock.acquire(self.path(lock.NAME), nonce, progress)

    def running_writer(self) -> str | None:
        return lock.running_holder(self.path(lock.NAME))

    def commit_lock(self, progress: Callable[[], None] = lambda: None) -> AbstractContextManager[None]:
        lock.check_still_ours(self.path(lock.NAME))
        return nullcontext()


def _describe(entry: os.DirEntry[str]) -> Item | None:
    try:
        status = entry.stat()
    except OSError as error:
        # It vanished, or it is somebody's link to nowhere.
        if error.errno in (errno.ENOENT, errno.ESTALE) or entry.is_symlink():
            return None
        raise
    return Item(stat.S_ISDIR(status.st_mode), status.st_size, _stamp(status))


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_ino}:{status.st_mtime_ns}:{status.st_size}"


def _temporary_name(path: Path) -> str:
    return f"{path}.{os.urandom(4).hex()}.tmp"


def _refuse_dangling_link(path: Path) -> None:
    """A link to a volume that is not mounted must not pass for a run that has no checkpoints yet."""
    for folder in (path, *path.parents):
        if os.path.islink(folder) and not os.path.exists(folder):
            raise OSError(errno.ENOLINK, f"A link to {os.readlink(folder)!r}, which does not exist", str(folder))


def _sync_folder(folder: Path) -> None:
    # Some filesystems refuse to open or to sync a folder, and one above the run may be unreadable.
    with suppress(PermissionError, FileNotFoundError):
        descriptor = os.open(str(folder), os.O_RDONLY | os.O_DIRECTORY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)
