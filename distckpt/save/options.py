"""Check a manager's arguments, find its disks, and start its saver."""

import logging
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from distckpt.comm import Cluster
from distckpt.errors import InvalidArgumentError, UnreachableError
from distckpt.policy import Keep, Schedule
from distckpt.policy.keep import positive_int
from distckpt.run.catalog import Location
from distckpt.run.disks import Disks
from distckpt.save.saver import Saver
from distckpt.state.live import check_entries
from distckpt.storage import Storage, open_storage


@dataclass(frozen=True)
class Options:
    keep: Keep | None
    schedule: Schedule
    copies: int | None
    overlap: bool

    @staticmethod
    def checked(
        keep: int | Keep | None, every: int | timedelta | Literal["auto"], copies: int | None, overlap: bool
    ) -> "Options":
        keep = keep if keep is None or isinstance(keep, Keep) else Keep(last=positive_int("keep", keep))
        return Options(keep, Schedule(every), None if copies is None else positive_int("copies", copies), bool(overlap))


def seconds_of(timeout: timedelta) -> float:
    if not isinstance(timeout, timedelta):
        raise TypeError(f"timeout must be a timedelta, not {timeout!r}")
    if timeout <= timedelta(0):
        raise ValueError(f"timeout must be positive, not {timeout!r}")
    return timeout.total_seconds()


def start_saver(
    cluster: Cluster, directory: Location, mirror: Location | None, state: Mapping[str, object], options: Options
) -> Saver:
    """Collective."""
    group = cluster.caller
    group.begin("CheckpointManager()")
    try:
        group.agree(lambda: check_entries(state))
        storage, second = group.together(
            lambda: (open_storage(directory), None if mirror is None else open_storage(mirror))
        )
        settings = group.gather(f"{options}, mirror={second and second.url}")
        if len(set(settings)) > 1:
            raise InvalidArgumentError(f"every rank must give the same options, but they gave {sorted(set(settings))}")
        disks = Disks.discover(group, storage, cluster.nonce)
        group.agree(lambda: group.with_timeout(lambda: _check_places(disks, second)))
        hosts = group.gather(socket.gethostname())
    except BaseException:
        cluster.close()
        raise
    if options.copies and options.copies > disks.count and cluster.rank == 0:
        logging.getLogger("distckpt").warning(
            "copies=%d, but the ranks have only %d disk(s): each file will be on %d",
            options.copies,
            disks.count,
            disks.count,
        )
    copies, remote = min(options.copies or 2, disks.count), Disks.of_mirror(group, second) if second else None
    return Saver(cluster, disks, remote, options.keep, copies, options.overlap, hosts.count(hosts[cluster.rank]))


def _check_places(disks: Disks, mirror: Storage | None) -> None:
    storage = disks.folder.storage
    if mirror and mirror.identity() == storage.identity():
        raise InvalidArgumentError(f"the mirror must be another place than the directory, {storage.url}")
    if disks.leads_disk:
        try:
            storage.list()
        except OSError as error:
            raise UnreachableError(f"cannot list {storage.url}: {error}") from error
