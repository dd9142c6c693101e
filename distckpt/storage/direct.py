"""One open file on a disk: direct I/O where it is possible, the page cache where it is not."""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress

from distckpt.storage.base import Reader
from distckpt.storage.memory import aligned_length, as_bytes

UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}


class DiskFile(Reader):
    """A regular file with a buffered descriptor and, if the filesystem gives one, a direct one."""

    def __init__(self, path: str, flags: int, *, direct: bool) -> None:
        self._path = path
        self._descriptors = [os.open(path, flags | os.O_NONBLOCK, 0o666)]  # opening a FIFO would wait for its peer
        try:
            status = os.fstat(self._descriptors[0])
            if not stat.S_ISREG(status.st_mode):
                raise OSError(
                    errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.EINVAL, "Not a regular file", path
                )
            os.set_blocking(self._descriptors[0], True)
            self.size = status.st_size
            self._direct = direct and self._open_direct(flags & ~(os.O_CREAT | os.O_EXCL), status)
        except BaseException:
            self.close()
            raise

    @property
    def is_direct(self) -> bool:
        """A filesystem may refuse direct I/O only at the first read or write."""
        return self._direct

    def _open_direct(self, flags: int, status: os.stat_result) -> bool:
        with suppress(AttributeError, OSError):
            self._descriptors.append(os.open(self._path, flags | os.O_NONBLOCK | os.O_DIRECT))
            os.set_blocking(self._descriptors[1], True)
            return os.path.samestat(status, os.fstat(self._descriptors[1]))  # the name may have been replaced
        return False

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if not self._move(lambda descriptor, view, at: os.preadv(descriptor, [view], at), offset, buffer):
            raise EOFError(f"{self._path} ends before byte {offset + buffer.nbytes}")

    def write_from(self, offset: int, block: memoryview) -> None:
        if not self._move(os.pwrite, offset, block):
            raise OSError(errno.EIO, "The filesystem takes no more bytes", self._path)

    def _move(self, call: Callable[[int, memoryview, int], int], offset: int, view: memoryview) -> bool:
        """Read or write all of `view`, however little each call moves. False if a call moves nothing."""
        view = as_bytes(view)
        while view:
            length = aligned_length(offset, view) if self._direct else 0
            try:
                moved = call(self._descriptors[1 if length else 0], view[:length] if length else view, offset)
            except OSError as error:
                # EFAULT: memory that the kernel cannot pin, such as a device driver's.
                if not length or error.errno not in (*UNSUPPORTED, errno.EFAULT):
                    error.filename = self._path
                    raise
                self._direct = False
                continue
            if not moved:
                return False
            offset, view = offset + moved, view[moved:]
        return True

    def sync(self) -> None:
        sync(self._descriptors[0])

    def close(self) -> None:
        # NFS reports failed writes here, so an error is raised, but only once both descriptors are closed.
        if self._descriptors:
            try:
                os.close(self._descriptors.pop())
            finally:
                self.close()


def sync(descriptor: int) -> None:
    """fsync, on the filesystems that have it."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
