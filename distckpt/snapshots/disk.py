"""When a save finds the disk full, the snapshots that keepers have written there give way to it."""

import errno
import logging
from collections.abc import Collection
from contextlib import suppress

from distckpt.errors import CheckpointError, PeerError
from distckpt.run.run import Run
from distckpt.snapshots.inventory import remove_written

log = logging.getLogger("distckpt")
_FULL = errno.ENOSPC, errno.EDQUOT
_READ_ONLY = errno.EROFS, errno.EACCES, errno.EPERM


def is_read_only(run: Run, error: CheckpointError) -> bool:
    """Collective, for an error that all ranks have raised."""
    return run.group.on_any_rank("is it read-only", lambda: _was_caused_by(error, _READ_ONLY))


def make_room_on_disk(run: Run, error: CheckpointError, spared: Collection[str] = ()) -> bool:
    """Collective, for an error that all ranks have raised in writing a newer state. Says whether to try again."""

    def remove() -> bool:
        with suppress(OSError):
            return bool(run.led_disks) and remove_written(run.storage, spared)
        return False

    if isinstance(error, PeerError) or not run.group.on_any_rank("is it full", lambda: _was_caused_by(error, _FULL)):
        return False
    removed = run.group.on_any_rank("remove written snapshots", lambda: run.group.with_timeout(remove))
    if removed and run.group.rank == 0:
        log.info("Removed an older snapshot from %s, to make room for a save", run.storage.url)
    return removed


def _was_caused_by(error: BaseException | None, codes: Collection[int]) -> bool:
    while error:
        # A bucket's PermissionError has no number.
        code = errno.EACCES if isinstance(error, PermissionError) else getattr(error, "errno", None)
        if code in codes:
            return True
        error = error.__cause__
    return False
