"""Open a run folder for a set of ranks."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from distckpt.checkpointer.options import Options
from distckpt.comm import Cluster
from distckpt.comm.host import host_id
from distckpt.errors import CheckpointError, InvalidArgumentError, PeerError, UnreachableError
from distckpt.run.run import Location, Run
from distckpt.state.live import check_entries
from distckpt.storage import Storage, open_storage


@dataclass(frozen=True)
class Opened:
    """What the ranks have agreed on at the start."""

    run: Run  # with the mirror, if there is one
    options: Options
    copies: int
    ranks_on_host: int


@dataclass(frozen=True)
class _Settings:
    text: str


@dataclass(frozen=True)
class _HostName:
    name: str


def open_run(cluster: Cluster, directory: Location, state: Mapping[str, object], options: Options) -> Opened:
    """Collective. It writes nothing that stays, so that a program that only reads can do it too."""
    group = cluster.caller
    group.begin("CheckpointManager()")
    options = _check_options(cluster, options)
    group.run_on_all("check the entries", lambda: check_entries(state))
    storage, mirror = group.run_on_all(
        "open the storage",
        lambda: (open_storage(directory), None if options.mirror is None else open_storage(options.mirror)),
    )
    own = [_Settings(f"{options}, mirror={mirror and mirror.url}"), _HostName(host_id())]
    gathered = group.all_gather("compare the options", lambda: own)
    if len(settings := sorted(each.text for each in gathered.distinct(_Settings))) > 1:
        raise InvalidArgumentError(f"every rank must give the same options, but they gave {settings}")
    hosts = list(gathered.by_rank(_HostName).values())

    run = Run.discover(group, storage, cluster.nonce)
    group.run_on_all("check the folders", lambda: group.with_timeout(lambda: _check_folders(run, mirror)))
    disks = len(run.disks)
    if options.copies and options.copies > disks and cluster.rank == 0:
        logging.getLogger("distckpt").warning(
            "copies=%d, but the ranks have only %d disk(s): each file will be on %d", options.copies, disks, disks
        )
    run = run.with_tier(mirror) if mirror else run
    return Opened(run, options, min(options.copies or 2, disks), hosts.count(hosts[cluster.rank]))


def _check_options(cluster: Cluster, options: Options) -> Options:
    """A rank with a bad option raises the usual TypeError or ValueError, and the others are told at once."""
    try:
        return cluster.caller.run_on_all("check the options", options.checked)
    except PeerError:
        raise
    except CheckpointError as error:
        if isinstance(error.__cause__, TypeError | ValueError):
            raise error.__cause__ from None
        raise InvalidArgumentError(str(error)) from error


def _check_folders(run: Run, mirror: Storage | None) -> None:
    storage = run.storage
    if mirror and mirror.identity() == storage.identity():
        raise InvalidArgumentError(f"the mirror must be another place than the directory, {storage.url}")
    if run.led_disks:
        try:
            storage.names()
        except OSError as error:
            raise UnreachableError(f"cannot list {storage.url}: {error}") from error
