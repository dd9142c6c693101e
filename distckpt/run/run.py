"""A run: its folders in all tiers, as one group of ranks sees them."""

import logging
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from distckpt.comm import Cluster, Group
from distckpt.comm.ranks import has, lowest, members
from distckpt.errors import CheckpointError, UnreachableError
from distckpt.format.manifest import Commit
from distckpt.run.catalog import Catalog, CheckpointInfo
from distckpt.run.folder import Listing, RunFolder, StepFolder
from distckpt.run.places import Place, discover_places
from distckpt.storage import Storage, open_storage

Location = str | os.PathLike[str]
DIRECTORY, MIRROR = 0, 1  # a manager's tiers


@dataclass(frozen=True)
class _Seen:
    turn: int  # among the places that the sender lists
    name: str
    folder: StepFolder


@dataclass(frozen=True)
class Run:
    """The folders that hold one run's checkpoints, in an ordered list of tiers. The command line is a group of one.

    A Run never changes, and belongs to the thread that owns `group`; `on` gives the same run to another thread.
    `discover` and the surveys are collective. The other modules of this package are functions on a Run.
    """

    group: Group
    places: tuple[Place, ...]
    folders: Mapping[int, RunFolder]  # of the places that this rank sees
    tiers: frozenset[int]  # those that are looked at

    @staticmethod
    def open(directory: Location | Sequence[Location]) -> "Run":
        """Folders that this process reads by itself, such as those of several nodes."""
        locations = [directory] if isinstance(directory, str | os.PathLike) else directory
        storages = [open_storage(location) for location in locations]
        places = tuple(Place(1, "", storage.url, index, storage.remote) for index, storage in enumerate(storages))
        return Run(Cluster.alone().caller, places, dict(enumerate(map(RunFolder, storages))), frozenset([DIRECTORY]))

    @staticmethod
    def discover(group: Group, storage: Storage, nonce: str | None = None) -> "Run":
        """Each rank names its folder. With a `nonce`, probe files show which of them are one disk."""
        places = discover_places(group, storage, nonce)
        here = next(index for index, place in enumerate(places) if has(place.ranks, group.rank))
        return Run(group, tuple(places), {here: RunFolder(storage, group.report_progress)}, frozenset([DIRECTORY]))

    def with_tier(self, storage: Storage) -> "Run":
        """The run with a further, slower tier that every rank sees."""
        index, tier = len(self.places), self.places[-1].tier + 1
        place = Place(self.group.everyone, "", storage.url, index, shared=True, tier=tier)
        folders = {**self.folders, index: RunFolder(storage, self.group.report_progress)}
        return Run(self.group, (*self.places, place), folders, self.tiers | {tier})

    def only(self, tier: int) -> "Run":
        """The run with its other tiers left alone. Places keep their numbers."""
        return replace(self, tiers=frozenset([tier]))

    def on(self, group: Group) -> "Run":
        return replace(self, group=group)

    @property
    def place_numbers(self) -> list[int]:
        return [index for index, place in enumerate(self.places) if place.tier in self.tiers]

    @property
    def folder(self) -> RunFolder:
        """This rank's folder in the first tier."""
        return next(folder for index, folder in self.folders.items() if self.places[index].tier in self.tiers)

    @property
    def storage(self) -> Storage:
        return self.folder.storage

    @property
    def where(self) -> str:
        """For messages."""
        first = min(self.tiers)
        return ", ".join(each.storage.url for index, each in self.folders.items() if self.places[index].tier == first)

    @property
    def disks(self) -> list[int]:
        return sorted({self.places[index].disk for index in self.place_numbers})

    @property
    def led_disks(self) -> list[int]:
        """The disks on which this rank, and no other, writes manifests and labels and removes files."""
        return [disk for disk in self.disks if lowest(self.places[disk].ranks) == self.group.rank]

    @property
    def leads_place(self) -> bool:
        """Whether this is the first of the ranks that see its folder from its host."""
        return any(lowest(self.places[index].ranks) == self.group.rank for index in self.place_numbers)

    def info(self, catalog: Catalog, commit: Commit) -> CheckpointInfo:
        """With the path of this rank's own copy, if it has one."""
        place = min(catalog.manifest_holders(commit), key=lambda index: (index not in self.folders, index))
        path = f"{self.places[place].url.rstrip('/')}/{catalog.folders[commit.id]}"
        return CheckpointInfo.of(commit, path.rstrip("/"), rolled_back=catalog.is_rolled_back(commit))

    def survey(self) -> Catalog:
        """Every step folder, as each host sees it. One rank lists each place, and all ranks get the same catalog."""
        return self._gather(self.place_numbers, RunFolder.scan)

    def survey_changes(self, unchanged: Collection[str]) -> Catalog:
        """The step folders that are not among `unchanged`. One rank lists each disk."""
        return self._gather(self.disks, lambda folder: folder.scan(unchanged))

    def survey_folders(self, names: Collection[str], *, every_host: bool = False) -> Catalog:
        """These step folders, at a cost that does not depend on how many others there are.

        One rank lists each disk, or with `every_host` each place.
        """
        places = self.place_numbers if every_host else self.disks
        return self._gather(places, partial(RunFolder.look_at, names=sorted(names)))

    def completed(self, catalog: Catalog) -> Catalog:
        """A disk's lister may be late to see what other hosts wrote. If a file is missing, they are asked too."""
        if self.disks == self.place_numbers:
            return catalog
        lacking = {catalog.folders[commit.id] for commit in catalog.commits if not catalog.is_whole(commit)}
        return catalog.extended(self.survey_folders(lacking, every_host=True)) if lacking else catalog

    def _gather(self, places: Sequence[int], look: Callable[[RunFolder], Listing]) -> Catalog:
        listed_by: dict[int, list[int]] = {}
        for index in places:
            listed_by.setdefault(lowest(self.places[index].ranks), []).append(index)

        def list_own_places() -> list[_Seen]:
            seen: list[_Seen] = []
            for turn, index in enumerate(listed_by.get(self.group.rank, ())):
                folder = self.folders[index]
                try:
                    listing = self.group.with_timeout(partial(look, folder))
                except OSError as error:
                    raise UnreachableError(f"cannot list {folder.storage.url}: {error}") from error
                seen += [_Seen(turn, name, found) for name, found in listing.items()]
            return seen

        listings: list[Listing] = [{} for _ in self.places]
        for seen, ranks in self.group.all_gather("list the folders", list_own_places).with_ranks(_Seen):
            for rank in members(ranks):
                listings[listed_by[rank][seen.turn]][seen.name] = seen.folder
        return Catalog(listings)


def list_checkpoints(directory: Location | Sequence[Location]) -> list[CheckpointInfo]:
    """The committed checkpoints in a run folder, a step folder or several nodes' folders, oldest commit first."""
    run = Run.open(directory)
    catalog = run.survey()
    catalog.check_readable()
    for problem in catalog.problems:
        logging.getLogger("distckpt").warning("%s", problem)
    return [run.info(catalog, commit) for commit in catalog.commits]


def is_checkpoint(location: Location) -> bool:
    """Whether this is a distckpt run folder or step folder, whatever state it is in."""
    try:
        listing = RunFolder(open_storage(location)).scan()
    except (OSError, CheckpointError):
        return False
    return any(folder.commit or folder.problem or folder.shards for folder in listing.values())
