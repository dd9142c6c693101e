"""What kind of disks the folders are on, and how much room those have."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from distckpt.check.findings import FAILED, OK, WARNING, Disk, Finding, gather
from distckpt.check.hosts import Host
from distckpt.comm.ranks import lowest, members
from distckpt.run.catalog import Catalog
from distckpt.run.run import Run
from distckpt.sizes import format_size
from distckpt.storage import Storage
from distckpt.storage.local import LocalStorage

_FLEETING = {
    **dict.fromkeys(("tmpfs", "ramfs"), "is memory: it is lost with the machine, and its files count as the job's"),
    "overlay": "is usually a container's own, and is lost with it",
}


@dataclass(frozen=True)
class _Free:
    nbytes: int


def describe_disks(run: Run, hosts: list[Host]) -> list[Disk]:
    disks = []
    for disk in run.disks:
        places = [place for place in run.places if place.disk == disk]
        ranks = {rank for place in places for rank in members(place.ranks)}
        names = [host.name for host in hosts if ranks.intersection(host.ranks)]
        disks.append(Disk(sorted({place.url for place in places}), names, sorted(ranks)))
    return disks


def default_copies(run: Run) -> int:
    return min(2, len(run.disks))


def check_filesystems(run: Run, *, mirrored: bool) -> list[Finding]:
    """Collective. A folder that does not last is no problem if a mirror stands behind it."""

    def own() -> list[Finding]:
        kind = run.storage.filesystem if isinstance(run.storage, LocalStorage) else ""
        if kind in _FLEETING and not mirrored:
            remedy = "Choose a folder on a disk or a volume that lasts, or put a mirror on one."
            return [Finding("filesystem", WARNING, f"{kind}, which {_FLEETING[kind]}", remedy)]
        return [Finding("filesystem", OK, kind)] if kind else []

    return gather(run.group, "name the filesystems", lambda: run.group.with_timeout(own))


def free_space(run: Run) -> dict[int, int]:
    """Collective. The free bytes of each disk that knows them."""
    gathered = run.group.all_gather(
        "look at the free space", lambda: run.group.with_timeout(lambda: _free(run.storage)) if run.led_disks else []
    )
    free = gathered.by_rank(_Free)
    leaders = {disk: lowest(run.places[disk].ranks) for disk in run.disks}
    return {disk: free[rank].nbytes for disk, rank in leaders.items() if rank in free}


def _free(storage: Storage) -> list[_Free]:
    if not isinstance(storage, LocalStorage):
        return []
    usage = shutil.disk_usage(next(filter(os.path.exists, (storage.url, *Path(storage.url).parents))))
    return [_Free(usage.free)] if usage.total else []  # A FUSE mount may not know its size.


def check_space(run: Run, free: dict[int, int], catalog: Catalog, size: int | None) -> list[Finding]:
    """An old checkpoint goes only after the new one is committed, so even `keep=1` takes room for two."""
    if not free:
        return []
    disk = min(free, key=free.__getitem__)
    text, values = f"{format_size(free[disk])} free", {"free_bytes": float(free[disk])}
    if len(run.disks) > 1:
        text += f" on the fullest disk, rank {lowest(run.places[disk].ranks)}'s"
    if size is None:
        return [Finding("space", OK, text, values=values)]
    share = max(size * default_copies(run) // len(run.disks), 1)
    values["checkpoints_that_fit"] = fit = free[disk] // share
    text += f": room for {fit:,} {'more ' if catalog.commits else ''}checkpoint(s) of {format_size(share)}"
    needed = 1 if catalog.commits else 2
    if fit >= needed:
        return [Finding("space", OK, text, values=values)]
    remedy = f"Free {format_size(needed * share - free[disk])} or more: a save needs room beside the checkpoint before."
    return [Finding("space", FAILED, text, remedy, values)]
