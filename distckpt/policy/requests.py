"""An operator's requests to a running job, as files in its folder.

Each has a name of its own, so clearing one never clears a later one, and they have a folder of their own, so looking
for them costs the same however many checkpoints there are.
"""

import os
import re
from typing import Literal, NamedTuple

from distckpt.storage import Storage

FOLDER = ".distckpt-requests"
_NAME = re.compile(r"(save|stop)(-\w+)?")


class Request(NamedTuple):
    name: str  # in the storage
    kind: str


def post(storage: Storage, kind: Literal["save", "stop"]) -> Request:
    """Ask the job to save now, or to save and stop."""
    if kind not in ("save", "stop"):
        raise ValueError(f"A request is 'save' or 'stop', not {kind!r}")
    request = Request(f"{FOLDER}/{kind}-{os.urandom(8).hex()}", kind)
    storage.write(request.name, [])
    return request


def pending(storage: Storage) -> list[Request]:
    """The requests that have not been cleared."""
    matches = (_NAME.fullmatch(name) for name, item in sorted(storage.list(FOLDER).items()) if not item.is_folder)
    return [Request(f"{FOLDER}/{match[0]}", match[1]) for match in matches if match]


def clear(storage: Storage, request: Request) -> None:
    """Take a request away, for good: a restarted job must not stop again."""
    storage.remove(request.name, durable=True)
    storage.remove_folder(FOLDER)
