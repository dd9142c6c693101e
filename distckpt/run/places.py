"""Which ranks see which folders, and which of those folders turn out to be one disk."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace

from distckpt.comm import Group
from distckpt.comm.host import host_id
from distckpt.comm.ranks import Ranks, has, lowest
from distckpt.storage import Storage


@dataclass(frozen=True)
class Place:
    """One folder as one host sees it. Hosts that share a filesystem have a place each, since each may see it late."""

    ranks: Ranks
    host: str  # a `host_id`; empty for a URL
    url: str
    disk: int  # the first place that turned out to be the same folder
    shared: bool  # reads cross a network
    writable: bool = True
    tier: int = 0  # 0 for the directory, 1 for the mirror; a lower tier is read first


@dataclass(frozen=True)
class _Folder:
    """Equal on the ranks that share a place."""

    host: str
    mount_namespace: str
    identity: str
    remote: bool


@dataclass(frozen=True)
class _Url:
    url: str


@dataclass(frozen=True)
class _Probe:
    written: bool
    first_seen: int  # the lowest place whose probe file shows here


def discover_places(group: Group, storage: Storage, nonce: str | None) -> list[Place]:
    """Collective. Disks are found by probe files named after `nonce`. With None, nothing is written."""
    host = "" if "://" in storage.url else host_id()

    def introduce() -> list[object]:
        namespace = _mount_namespace() if host else ""
        return [_Folder(host, namespace, storage.identity(), storage.remote), _Url(storage.url)]

    gathered = group.all_gather("name the folders", lambda: group.with_timeout(introduce))
    urls = gathered.by_rank(_Url)
    places = [
        Place(ranks, folder.host, urls[lowest(ranks)].url, index, folder.remote)
        for index, (folder, ranks) in enumerate(gathered.with_ranks(_Folder))
    ]
    return _find_disks(group, storage, places, nonce) if nonce and len(places) > 1 else places


def _mount_namespace() -> str:
    """Containers of one host may share its name and still mean different folders by one path."""
    with suppress(OSError):
        return os.readlink("/proc/self/ns/mnt")
    return ""


def _find_disks(group: Group, storage: Storage, places: list[Place], nonce: str) -> list[Place]:
    here = next(index for index, place in enumerate(places) if has(place.ranks, group.rank))
    prefix = f".distckpt-probe-{nonce[:16]}-"
    leads = group.rank == lowest(places[here].ranks)
    written = False
    if leads:
        with suppress(OSError):
            group.with_timeout(lambda: storage.write(f"{prefix}{here}", [b""], durable=False))
            written = True

    def look() -> list[_Probe]:
        if not leads:
            return []
        numbers = [name.removeprefix(prefix) for name in group.with_timeout(storage.names) if name.startswith(prefix)]
        return [_Probe(written, min([here, *map(int, filter(str.isdigit, numbers))]))]

    try:
        group.barrier("write the probes")
        probes = group.all_gather("look for the probes", look).by_rank(_Probe)
    finally:
        if written:
            with suppress(OSError):
                storage.remove(f"{prefix}{here}")
    disks: list[int] = []
    for index, place in enumerate(places):
        first = probes[lowest(place.ranks)].first_seen
        disks.append(index if first == index else disks[first])
    spanning = {disk for place, disk in zip(places, disks, strict=True) if place.host != places[disk].host}
    return [
        replace(place, disk=disk, shared=place.shared or disk in spanning, writable=probes[lowest(place.ranks)].written)
        for place, disk in zip(places, disks, strict=True)
    ]
