"""Tell the next attempt that this one hung, by an empty file in the run folder.

The first step has no limit, since it may compile for long. But that is where a restart meets a hang that recurs.
"""

import logging
import re
from contextlib import suppress
from dataclasses import dataclass

from distckpt.monitor.attempts import FOLDER
from distckpt.storage import Storage

log = logging.getLogger("distckpt")
_NAME = re.compile(r"hung-([0-9]{1,2})")


@dataclass(frozen=True)
class HangMark:
    doublings: int  # how often since the hang the first step's limit has run out


def marks_in(storage: Storage) -> list[HangMark]:
    """A folder that cannot be listed has none. The resume will report it."""
    with suppress(OSError):
        return [HangMark(int(found[1])) for name in storage.list(FOLDER) if (found := _NAME.fullmatch(name))]
    return []


def leave_mark(storage: Storage, mark: HangMark) -> None:
    try:
        storage.write(_file(mark), [b""], durable=False)
    except OSError as error:
        log.warning("Could not note the hang, so the next attempt's first step has no limit: %s", error)


def remove_marks(storage: Storage) -> None:
    for mark in marks_in(storage):
        with suppress(OSError):
            storage.remove(_file(mark))


def _file(mark: HangMark) -> str:
    return f"{FOLDER}/hung-{mark.doublings}"
