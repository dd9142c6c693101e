"""An operator's requests to a running job, as files in its folder.

Each has a name of its own, so clearing one never clears a later one, and they have a folder of their own, so looking
for them costs the same however many checkpoints there are.
"""

import os
import re
import time
from typing import Literal, NamedTuple

from distckpt.storage import Storage

FOLDER = ".distckpt-requests"
_NAME = re.compile(r"(save|stop)(?:-([0-9]{1,16})ms_\w+|-\w+)?")


class Request(NamedTuple):
    name: str  # in the storage
    kind: str
    posted: float | None  # a `time.time()`; None for a file that was made by hand


def post(storage: Storage, kind: Literal["save", "stop"]) -> Request:
    """Ask the job to save now, or to save and stop."""
    if kind not in ("save", "stop"):
        raise ValueError(f"A request is 'save' or 'stop', not {kind!r}")
    milliseconds = -(-time.time_ns() // 10**6)
    request = Request(f"{FOLDER}/{kind}-{milliseconds}ms_{os.urandom(4).hex()}", kind, milliseconds / 1000)
    storage.write(request.name, [])
    return request


def pending(storage: Storage) -> list[Request]:
    """The requests that have not been cleared."""
    matches = (_NAME.fullmatch(name) for name, item in sorted(storage.list(FOLDER).items()) if not item.is_folder)
    return [
        Request(f"{FOLDER}/{match[0]}", match[1], int(match[2]) / 1000 if match[2] else None)
        for match in matches
        if match
    ]


def clear(storage: Storage, request: Request) -> None:
    """Take a request away, for good: a restarted job must not stop again."""
    storage.remove(request.name, durable=True)
    storage.remove_folder(FOLDER)
