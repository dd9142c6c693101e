"""Resuming from a directory and its mirror: where to look, and what to repair afterwards."""

import logging
from collections.abc import Callable
from concurrent.futures import wait
from functools import partial
from typing import TypeVar

from distckpt.background import spawn
from distckpt.comm import Group
from distckpt.errors import CheckpointNotFoundError, CorruptCheckpointError, UnreachableError
from distckpt.format.manifest import Commit
from distckpt.restore.choose import Found, Step, candidates, first_usable
from distckpt.restore.read import Shards
from distckpt.run.catalog import Catalog
from distckpt.run.disks import Disks

T = TypeVar("T")
log = logging.getLogger("distckpt")


def find(
    group: Group,
    disks: Disks,
    mirror: Disks | None,
    step: Step,
    ranked_by: tuple[str, str] | None,
    use: Callable[[Shards], T],
) -> tuple[Found[T], Disks]:
    """Collective. A mirror that is down is an error only if nothing local is whole: it may hold the whole run."""

    def choose(catalog: Catalog) -> list[Commit]:
        return candidates(catalog, step, ranked_by, disks.folder.storage.url)

    if not mirror:
        return first_usable(group, disks, choose, use), disks
    try:
        group.agree(partial(_reach, group, mirror))
        return first_usable(group, disks + mirror, choose, use), disks + mirror
    except UnreachableError as error:
        try:
            found = first_usable(group, disks, choose, use)
        except (CorruptCheckpointError, CheckpointNotFoundError) as local:
            raise UnreachableError(f"the mirror may have what the disks lack, but {error}\n{local}") from error
        if not found.commit:
            raise UnreachableError(f"there is no local checkpoint, and the mirror may have one: {error}") from error
        log.warning("Resuming without the mirror: %s", error)
        return found, disks


def _reach(group: Group, mirror: Disks) -> None:
    """Gives up before the other ranks would take this one for frozen."""
    storage = mirror.folder.storage
    if group.rank == 0:
        listing = spawn(storage.list)
        failure = listing.exception() if wait([listing], group.channel.detector.timeout / 2).done else "no answer"
        if failure:
            raise UnreachableError(f"cannot list {storage.url}: {failure}")
