"""What kind of disks the folders are on, and how much room those have."""

import os
import shutil
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from distckpt.check.findings import FAILED, OK, WARNING, Disk, Finding, gather
from distckpt.check.hosts import Host
from distckpt.comm.host import host_id
from distckpt.comm.ranks import lowest, members
from distckpt.run.catalog import Catalog
from distckpt.run.run import Run
from distckpt.save.memory import available_memory
from distckpt.sizes import format_size
from distckpt.storage import Storage
from distckpt.storage.local import LocalStorage

_FEW_CHECKPOINTS = 100
_IN_MEMORY = "tmpfs", "ramfs"
_FLEETING = {
    **dict.fromkeys(_IN_MEMORY, "is memory: it is lost with the machine, and its files count as the job's"),
    "overlay": "is usually a container's own, and is lost with it",
}


@dataclass(frozen=True)
class Room:
    """The free space of a disk's filesystem, which other folders of the job may be on too."""

    filesystem: str  # equal within one host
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


def free_space(run: Run) -> dict[int, Room]:
    """Collective. By disk, for those that know it."""
    gathered = run.group.all_gather(
        "look at the free space", lambda: run.group.with_timeout(lambda: _room(run.storage)) if run.led_disks else []
    )
    rooms = gathered.by_rank(Room)
    leaders = {disk: lowest(run.places[disk].ranks) for disk in run.disks}
    return {disk: rooms[rank] for disk, rank in leaders.items() if rank in rooms}


def _room(storage: Storage) -> list[Room]:
    if not isinstance(storage, LocalStorage):
        return []
    folder = Path(storage.url)
    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    usage = shutil.disk_usage(nearest)
    # A tmpfs may be larger than what the job's cgroup can fill.
    free = max(min(usage.free, available_memory()), 0) if storage.filesystem in _IN_MEMORY else usage.free
    # A FUSE mount may not know its size.
    return [Room(f"{host_id()} {os.stat(nearest).st_dev}", free)] if usage.total else []


def bytes_by_filesystem(run: Run, rooms: Mapping[int, Room], size: int) -> Counter[str]:
    """What one checkpoint of `size` bytes puts on each."""
    share = max(size * default_copies(run) // len(run.disks), 1)
    return Counter({name: share * disks for name, disks in Counter(room.filesystem for room in rooms.values()).items()})


def check_apart(directory: Mapping[int, Room], mirror: Mapping[int, Room]) -> list[Finding]:
    if {room.filesystem for room in directory.values()}.isdisjoint(room.filesystem for room in mirror.values()):
        return []
    text = "on the directory's filesystem, so the two share their space and are lost together"
    return [Finding("placement", WARNING, text, "Put the mirror in a bucket, or on another filesystem.")]


def check_space(run: Run, rooms: Mapping[int, Room], catalog: Catalog, taken: Mapping[str, int]) -> list[Finding]:
    """An old checkpoint goes only after the new one is committed, so even `keep=1` takes room for two.

    Args:
        taken: By filesystem, what one checkpoint takes in all of the job's folders. Empty if the size is not known.
    """
    if not rooms:
        return []
    disk = min(rooms, key=lambda disk: rooms[disk].nbytes / taken.get(rooms[disk].filesystem, 1))
    free = rooms[disk].nbytes
    text, values = f"{format_size(free)} free", {"free_bytes": float(free)}
    if len(run.disks) > 1:
        text += f" on the fullest disk, rank {lowest(run.places[disk].ranks)}'s"
    if not taken:
        return [Finding("space", OK, text, values=values)]
    share = taken[rooms[disk].filesystem]
    values["checkpoints_that_fit"] = fit = free // share
    text += f": room for {fit:,} {'more ' if catalog.commits else ''}checkpoint(s) of {format_size(share)}"
    needed = 1 if catalog.commits else 2
    if fit < needed:
        remedy = f"Free {format_size(needed * share - free)} or more: a save needs room beside the checkpoint before."
        return [Finding("space", FAILED, text, remedy, values)]
    if fit < _FEW_CHECKPOINTS:
        text += f", so set `keep` to {len(catalog.commits) + fit - 1} or less"
    return [Finding("space", OK, text, values=values)]
