"""Bring a checkpoint to full strength in one tier, from good copies in any. This serves repair, mirror and copy."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial

from distckpt.background import Workers
from distckpt.comm.ranks import lowest, members
from distckpt.errors import CheckpointError, CorruptCheckpointError
from distckpt.format.manifest import Commit, Shard
from distckpt.format.shard import read_shard
from distckpt.run.catalog import Catalog
from distckpt.run.copies import Copy, Original, exchange, plan_copies
from distckpt.run.folder import MANIFEST, StepFolder, inside, is_damage, shard_name
from distckpt.run.labels import set_aside_replaced_pins
from distckpt.run.run import Run
from distckpt.run.stored import Damage, StoredCheckpoint

THREADS = 2


@dataclass(frozen=True)
class Goal:
    """How a checkpoint is to be held: each shard on `copies` disks of the tier, and the manifest on all of them."""

    tier: int
    copies: int
    disks: Collection[int] | None = None  # use only these disks of the tier
    folder: str | None = None  # the step folder's name there, if it is to be another


@dataclass
class Replicated:
    """What `replicate` did, equal on all ranks."""

    shards: int = 0
    manifests: int = 0
    damaged: Damage = field(default_factory=dict)  # sources that turned out to be bad


@dataclass(frozen=True)
class _ShardTransfer:
    number: int
    source: int  # a place
    disk: int
    sender: int
    receiver: int  # the sender, if one rank sees both ends


@dataclass(frozen=True)
class _BadSource:
    number: int
    place: int
    reason: str


def needs_replication(
    run: Run, catalog: Catalog, commit: Commit, goal: Goal, damaged: Collection[tuple[int, int]] = ()
) -> bool:
    """Whether the checkpoint falls short of the goal, and every shard has a copy to start from. Not collective."""
    return _Holdings(run, catalog, commit, goal, damaged).can_improve()


def replicate(
    stored: StoredCheckpoint,
    goal: Goal,
    damaged: Collection[tuple[int, int]] = (),
    *,
    on_bytes: Callable[[int], None] = lambda _: None,
    around_manifests: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Replicated:
    """Collective. Shards go first and manifests last. Every byte is checked on its way, so no damage is ever copied.

    `damaged` holds the (shard, place) of copies that are known to be bad. Those in the tier are written over.
    Raises CorruptCheckpointError, and writes no manifest, if a shard turns out to have no good copy.
    """
    group = stored.run.group
    holdings = _Holdings(stored.run, stored.catalog, stored.commit, goal, damaged)
    done = Replicated()
    while transfers := holdings.plan(stored.manifest.shards):
        gathered = group.all_gather("copy shards", partial(_carry_out, stored, transfers, holdings.folder, on_bytes))
        bad = {(each.number, each.place): each.reason for each in gathered.distinct(_BadSource)}
        done.damaged |= bad
        holdings.mark_damaged(bad)
        for transfer in transfers:
            if (transfer.number, transfer.source) not in bad:
                holdings.mark_copied(transfer)
                done.shards += 1
    if lost := [number for number, places in enumerate(holdings.good) if not places]:
        reasons = [reason for (number, _), reason in done.damaged.items() if number in lost]
        raise CorruptCheckpointError("; ".join(reasons) or stored.describe_missing(lost))
    done.manifests = len(holdings.without_manifest)
    with around_manifests():
        group.run_on_all("write the manifest", partial(_publish, stored, holdings))
    return done


class _Holdings:
    """Which places hold a good copy of each shard, as the copying goes on. It plans, and does no I/O."""

    def __init__(
        self, run: Run, catalog: Catalog, commit: Commit, goal: Goal, damaged: Collection[tuple[int, int]]
    ) -> None:
        self.folder = catalog.folders[commit.id] if goal.folder is None else goal.folder
        self.good = catalog.holders(commit)  # for each shard
        self._places = run.places
        self._goal = goal
        self._spoilt: set[tuple[int, int]] = set()  # (shard, disk)
        self.mark_damaged([*damaged, *catalog.wrong_sizes(commit)])
        found = {disk: catalog.listings[disk].get(self.folder, StepFolder()) for disk in run.only(goal.tier).disks}
        self.targets = [
            disk
            for disk, folder in found.items()
            if run.places[disk].writable and not folder.linked and (goal.disks is None or disk in goal.disks)
        ]
        self.without_manifest = [disk for disk in self.targets if _may_take_manifest(found[disk], commit)]

    def mark_damaged(self, copies: Collection[tuple[int, int]]) -> None:
        for number, place in copies:
            disk = self._places[place].disk
            self._spoilt.add((number, disk))
            self.good[number] = [other for other in self.good[number] if self._places[other].disk != disk]

    def mark_copied(self, transfer: _ShardTransfer) -> None:
        self._spoilt.discard((transfer.number, transfer.disk))
        # Only the host that wrote the file is sure to see it.
        self.good[transfer.number].append(self._place_of(transfer.receiver, transfer.disk))

    def can_improve(self) -> bool:
        if not all(self.good):
            return False
        overwritable = any(disk in self.targets for _, disk in self._spoilt)
        return bool(self.without_manifest) or overwritable or any(map(self._is_short, range(len(self.good))))

    def plan(self, shards: Collection[Shard]) -> list[_ShardTransfer]:
        """The same on all ranks. A damaged file is written over, or it would count as a copy at the next resume."""
        sources = {number: self._source(number) for number, places in enumerate(self.good) if places}
        senders = {number: _one_of(self._places[place].ranks, number) for number, place in sources.items()}
        copies = [
            Copy(number, senders[number], lowest(self._places[disk].ranks), disk)
            for number, disk in sorted(self._spoilt)
            if disk in self.targets and number in sources
        ]
        overwritten = {(copy.number, copy.disk) for copy in copies}
        originals = []
        for number, shard in enumerate(shards):
            if number in sources and self._is_short(number):
                disks = self._disks_with(number).union(disk for disk in self.targets if (number, disk) in overwritten)
                originals.append(Original(number, shard.size, senders[number], frozenset(disks)))
        copies += plan_copies(originals, self._places, self._goal.copies, self.targets)
        return [self._route(copy, sources[copy.number]) for copy in copies]

    def _disks_with(self, number: int) -> set[int]:
        return {self._places[place].disk for place in self.good[number] if self._places[place].tier == self._goal.tier}

    def _is_short(self, number: int) -> bool:
        disks = self._disks_with(number)
        return len(disks) < self._goal.copies and not disks.issuperset(self.targets)

    def _source(self, number: int) -> int:
        fastest = min(self._places[place].tier for place in self.good[number])
        places = [place for place in self.good[number] if self._places[place].tier == fastest]
        return places[number % len(places)]

    def _route(self, copy: Copy, source: int) -> _ShardTransfer:
        if both := self._places[source].ranks & self._places[self._place_of(copy.receiver, copy.disk)].ranks:
            rank = _one_of(both, copy.number)
            return _ShardTransfer(copy.number, source, copy.disk, rank, rank)
        return _ShardTransfer(copy.number, source, copy.disk, copy.sender, copy.receiver)

    def _place_of(self, rank: int, disk: int) -> int:
        return next(index for index, place in enumerate(self._places) if place.disk == disk and place.ranks >> rank & 1)


def _carry_out(
    stored: StoredCheckpoint, transfers: list[_ShardTransfer], folder: str, on_bytes: Callable[[int], None]
) -> list[_BadSource]:
    """This rank's transfers. Returns the sources that were damaged, and raises any other failure."""
    run, group = stored.run, stored.run.group
    sources = {transfer.number: transfer.source for transfer in transfers}
    storages = {run.places[place].disk: each.storage for place, each in run.folders.items()}
    name = partial(shard_name, folder, stored.commit.id)

    def read(number: int) -> Iterator[memoryview]:
        storage, file = run.folders[sources[number]].storage, stored.shard_name(number)
        try:
            for part in read_shard(storage, file, stored.manifest.shards[number]):
                yield part
                group.report_progress()
                on_bytes(len(part))
        except OSError as error:
            kind = CorruptCheckpointError if is_damage(error, storage.remote) else CheckpointError
            raise kind(f"cannot read {storage.path(file)}: {error}") from error

    def copy_directly(transfer: _ShardTransfer) -> None:
        storage, number = storages[transfer.disk], transfer.number
        if storage is run.folders[transfer.source].storage and stored.shard_name(number) != name(number):
            # A written snapshot becomes a checkpoint. A hard link needs no room, which the disk may not have.
            for _ in read(number):
                pass
            storage.remove(name(number))
            storage.duplicate(stored.shard_name(number), name(number))
        else:
            storage.write(name(number), read(number))

    threads = Workers("copy", THREADS)
    direct = [transfer for transfer in transfers if transfer.sender == transfer.receiver == group.rank]
    jobs = [threads.submit(partial(copy_directly, transfer)) for transfer in direct]
    threads.close()
    streamed = [Copy(t.number, t.sender, t.receiver, t.disk) for t in transfers if t.sender != t.receiver]
    failures = exchange(group, streamed, lambda number: (stored.manifest.shards[number], read(number)), storages, name)
    failures += [(each.number, error) for each, job in zip(direct, jobs, strict=True) if (error := job.exception())]
    for _, error in failures:
        if not isinstance(error, CorruptCheckpointError):
            raise error
    return [_BadSource(number, sources[number], str(error)) for number, error in failures]


def _publish(stored: StoredCheckpoint, holdings: _Holdings) -> None:
    commit, name = stored.commit, holdings.folder
    labels = stored.catalog.labels[commit.id]
    for disk in holdings.without_manifest:
        if lowest(stored.run.places[disk].ranks) != stored.run.group.rank:
            continue
        folder = stored.run.folders[disk]
        found = folder.look(name)  # again, since a live job may have saved this step anew while the copies were made
        takes_manifest = _may_take_manifest(found, commit)
        if takes_manifest:
            set_aside_replaced_pins(folder, stored.catalog, commit)
        if labels.needs_file and (takes_manifest or found.holds(commit)):
            folder.update_labels(name, labels)
        if takes_manifest:
            folder.storage.write(inside(name, MANIFEST), [stored.raw_manifest])
            if found.temporary:
                folder.remove_first_save_mark(name, commit.id)


def _may_take_manifest(found: StepFolder, commit: Commit) -> bool:
    """Whether a folder lacks the commit's manifest, and holds none that must not be written over."""
    if found.commit:
        return found.commit.run == commit.run and found.commit.order < commit.order
    return not found.fatal


def _one_of(ranks: int, turn: int) -> int:
    choices = members(ranks)
    return choices[turn % len(choices)]
