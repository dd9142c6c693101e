"""After a resume, copy again whatever is short of its copies or was found damaged."""

import logging
from collections.abc import Collection, Iterable
from functools import partial

from distckpt.comm import Group
from distckpt.comm.ranks import lowest, members
from distckpt.errors import CheckpointError, PeerError
from distckpt.format.manifest import Commit, Shard
from distckpt.format.shard import read_shard
from distckpt.restore.choose import fetch_manifest
from distckpt.run.catalog import Catalog
from distckpt.run.copies import Copy, Original, exchange, plan_copies
from distckpt.run.disks import Disks
from distckpt.run.folder import MANIFEST, StepFolder, inside, shard_name

log = logging.getLogger("distckpt")
Damage = Collection[tuple[int, int]]  # (shard, place)


def heal(group: Group, disks: Disks, catalog: Catalog, commit: Commit, copies: int, damaged: Damage = ()) -> None:
    """Collective. A repair that fails is only warned about: the checkpoint is no worse for it."""
    group.begin("the repair of a checkpoint")
    try:
        _heal_commit(group, disks, catalog, commit, copies, damaged)
    except PeerError:
        raise
    except CheckpointError as error:
        log.warning("Could not make the missing copies of step %d: %s", commit.step, error)


def _heal_commit(group: Group, disks: Disks, catalog: Catalog, commit: Commit, copies: int, damaged: Damage) -> None:
    places, folder = disks.places, catalog.folders[commit.id]
    if not (listed := catalog.manifest_holders(commit)):
        return
    bad = {*damaged, *((number, place) for place in listed for number in catalog.listings[place][folder].wrong_size)}
    spoilt = {(number, places[place].disk) for number, place in bad if place < len(places)}
    good = [
        [place for place in holders if (number, places[place].disk) not in spoilt]
        for number, holders in enumerate(catalog.holders(commit))
    ]
    writable = {place.disk for place in places if place.writable}
    bare = writable - {
        place.disk
        for place, listing in zip(places, catalog.listings, strict=True)
        if not _may_take(listing.get(folder), commit)
    }
    short = [{places[place].disk for place in holders} for holders in good]
    enough = all(len(holding) >= min(copies, len(writable | holding)) for holding in short)
    if not all(good) or (enough and not bare and not spoilt):
        return

    manifest, raw = fetch_manifest(group, disks, catalog, commit)
    senders = [
        _one_of(members(places[holders[number % len(holders)]].ranks), number) for number, holders in enumerate(good)
    ]
    # A damaged file is written over, or it would count as a copy at the next resume.
    plan = [
        Copy(number, senders[number], lowest(places[disk].ranks)) for number, disk in sorted(spoilt) if disk in writable
    ]
    for number, disk in spoilt:
        short[number].add(disk)
    originals = [Original(n, shard.size, senders[n], frozenset(short[n])) for n, shard in enumerate(manifest.shards)]
    unwritable = sum(place.ranks for place in places if place.disk not in writable)
    plan += [copy for copy in plan_copies(originals, places, copies) if not unwritable >> copy.receiver & 1]
    storage, name = disks.folder.storage, partial(shard_name, folder, commit.id)

    def source(number: int) -> tuple[Shard, Iterable[memoryview]]:
        return manifest.shards[number], read_shard(storage, name(number), manifest.shards[number])

    def publish() -> None:
        # A second look, since a live job may have saved this step again while the copies were made.
        if disks.leads_disk and places[disks.here].disk in bare and _may_take(disks.folder.look(folder), commit):
            storage.write(inside(folder, MANIFEST), [raw])
            if catalog.labels[commit.id].revision > 0:
                disks.folder.write_labels(folder, catalog.labels[commit.id])

    group.agree(lambda: exchange(group, plan, source, storage, name))
    group.agree(publish)
    if group.rank == 0:
        log.info("Repaired step %d: copied %d shards and %d manifests", commit.step, len(plan), len(bare))


def _may_take(found: StepFolder | None, commit: Commit) -> bool:
    """Whether a folder lacks the commit's manifest, and holds none that must not be written over."""
    if found and found.commit:
        return found.commit.run == commit.run and found.commit.order < commit.order
    return not (found and found.fatal)


def _one_of(ranks: list[int], turn: int) -> int:
    return ranks[turn % len(ranks)]
