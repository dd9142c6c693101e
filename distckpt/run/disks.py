"""Which ranks see which folders, and what those folders hold."""

import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from distckpt.comm import Group
from distckpt.comm.ranks import Ranks, has, lowest, members
from distckpt.errors import UnreachableError
from distckpt.format.schema import parse
from distckpt.run.catalog import Catalog
from distckpt.run.folder import Listing, RunFolder, StepFolder
from distckpt.storage import Storage


@dataclass(frozen=True)
class Place:
    """One folder as one host sees it. Hosts that share a filesystem have a place each, since each may see it late."""

    ranks: Ranks
    host: str
    url: str
    disk: int  # the first place that turned out to be the same folder
    shared: bool  # reads cross a network
    writable: bool = True
    mirror: bool = False


@dataclass(frozen=True)
class Disks:
    places: Sequence[Place]
    mine: dict[int, RunFolder]  # by place
    rank: int

    @staticmethod
    def local(storages: Sequence[Storage]) -> "Disks":
        """Folders that one process reads by itself."""
        places = [Place(1, "", storage.url, index, storage.remote) for index, storage in enumerate(storages)]
        return Disks(places, {index: RunFolder(storage) for index, storage in enumerate(storages)}, 0)

    @staticmethod
    def of_mirror(group: Group, storage: Storage) -> "Disks":
        place = Place(group.everyone, "", storage.url, 0, shared=True, mirror=True)
        return Disks([place], {0: RunFolder(storage, group.report_progress)}, group.rank)

    @staticmethod
    def discover(group: Group, storage: Storage, nonce: str | None) -> "Disks":
        """Find the disks by probe files named after `nonce`; with None, write nothing."""
        host = "" if "://" in storage.url else socket.gethostname()

        def introduce() -> list[Any]:
            return [[host, host and _mount_namespace(), storage.identity(), storage.remote], storage.url]

        parts = group.agree_on_parts(lambda: group.with_timeout(introduce))
        urls = {rank: part for part, ranks in parts if isinstance(part, str) for rank in members(ranks)}
        seen = [(part, ranks) for part, ranks in parts if isinstance(part, list)]
        places = [
            Place(ranks, part[0], urls[lowest(ranks)], index, part[3]) for index, (part, ranks) in enumerate(seen)
        ]
        here = next(index for index, place in enumerate(places) if has(place.ranks, group.rank))
        if nonce and len(places) > 1:
            places = _probe(group, storage, places, here, nonce)
        return Disks(places, {here: RunFolder(storage, group.report_progress)}, group.rank)

    def __add__(self, other: "Disks") -> "Disks":
        first = len(self.places)
        places = [*self.places, *(replace(place, disk=place.disk + first) for place in other.places)]
        return Disks(places, self.mine | {first + index: folder for index, folder in other.mine.items()}, self.rank)

    @property
    def here(self) -> int:
        return min(self.mine)

    @property
    def folder(self) -> RunFolder:
        return self.mine[self.here]

    @property
    def count(self) -> int:
        return len({place.disk for place in self.places})

    @property
    def leads_disk(self) -> bool:
        """Whether this is the one rank that writes manifests to its disk, and removes files from it."""
        return self.rank == lowest(self.places[self.places[self.here].disk].ranks)

    def survey(self, group: Group) -> Catalog:
        """The all_gather of availability: one rank lists each place, and every rank gets the same table."""

        def look() -> list[Any]:
            led = [index for index in self.mine if lowest(self.places[index].ranks) == self.rank]
            return [part for order, index in enumerate(led) for part in _parts(group, order, self.mine[index])]

        led_by: dict[int, list[int]] = {}
        for index, place in enumerate(self.places):
            led_by.setdefault(lowest(place.ranks), []).append(index)
        listings: list[Listing] = [{} for _ in self.places]
        for (order, name, plain), ranks in group.agree_on_parts(look):
            folder = parse(StepFolder, plain)
            for rank in members(ranks):
                listings[led_by[rank][order]][name] = folder
        return Catalog(listings)


def _parts(group: Group, order: int, folder: RunFolder) -> list[Any]:
    try:
        return [[order, name, found.plain()] for name, found in group.with_timeout(folder.scan).items()]
    except OSError as error:
        raise UnreachableError(f"cannot list {folder.storage.url}: {error}") from error


def _mount_namespace() -> str:
    """Containers of one host may share its name and still mean different folders by one path."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/mnt")
    return ""


def _probe(group: Group, storage: Storage, places: list[Place], here: int, nonce: str) -> list[Place]:
    prefix, leads, written = f".distckpt-probe-{nonce[:16]}-", group.rank == lowest(places[here].ranks), False
    if leads:
        with suppress(OSError):
            group.with_timeout(lambda: storage.write(f"{prefix}{here}", [b""], durable=False))
            written = True

    def look() -> int | None:
        names = group.with_timeout(storage.list) if leads else ()
        numbers = (name.removeprefix(prefix) for name in names if name.startswith(prefix))
        return min([here, *map(int, filter(str.isdigit, numbers))]) if leads else None

    try:
        writable, first_seen = group.gather(written), group.agree(look)
    finally:
        if written:
            with suppress(OSError):
                storage.remove(f"{prefix}{here}")
    disks: list[int] = []
    for index, place in enumerate(places):
        first = first_seen[lowest(place.ranks)]
        disks.append(index if first == index else disks[first])
    spanning = {disk for place, disk in zip(places, disks, strict=True) if place.host != places[disk].host}
    return [
        replace(place, disk=disk, shared=place.shared or disk in spanning, writable=writable[lowest(place.ranks)])
        for place, disk in zip(places, disks, strict=True)
    ]
