"""Finish a snapshot whose tensors are being copied: checksums, copies for other nodes, and the manifest."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import accumulate

from distckpt.background import for_each, spawn
from distckpt.comm import Group
from distckpt.format.shard import chunks, fill_header
from distckpt.format.slot import Extent
from distckpt.format.snapshot import NOTE, SnapshotNote, dump_note
from distckpt.run.folder import MANIFEST, shard_name
from distckpt.save.shards import Draft, NumberedShards, number_shards
from distckpt.save.stage import Staged
from distckpt.snapshots.layout import SnapshotLayout, extents
from distckpt.snapshots.slots import Slot

HASH_THREADS = 4  # the next step waits for the seal, and one thread hashes more slowly than a GPU copies


@dataclass(frozen=True)
class SealTask:
    draft: Draft  # its staged shards are those of `layout.own`
    replicas: Sequence[Staged]  # those of `layout.replicas`
    note: SnapshotNote
    layout: SnapshotLayout
    slot: Slot


@dataclass(frozen=True)
class Sealed:
    first_shards: list[int]  # for each rank, the number of its first


def seal(group: Group, task: SealTask, check_ranks: Callable[[], None]) -> Sealed:
    """Collective. Every rank publishes its shards before any writes a manifest, so one manifest is enough.

    A save from the slot writes these very shards, so one that was cut short can be finished from the slots.
    A snapshot that has diverged is never published, so the one before it stays the newest.
    """
    layout, slot = task.layout, task.slot
    group.begin(f"the snapshot of step {task.note.step}")
    numbered = _number(group, task.draft)

    def hash_shards() -> None:
        try:
            for_each(_hash_replica, task.replicas, HASH_THREADS)  # first, since they are copied first
        finally:
            numbered.hash_all(min(HASH_THREADS, len(layout.own)))  # a save from this slot waits for these
        check_ranks()

    hashed = numbered.gather(group, "hash the shards", hash_shards)
    if hashed.divergence:
        raise hashed.divergence
    first = list(accumulate(map(len, numbered.sizes), initial=0))

    # By rank and index. The shards that are not staged in this slot are small, and are appended to it.
    own = [staged.file.result() for staged in numbered.own.values()]
    values = {(group.rank, index): own[index] for index in range(len(layout.own), len(own))}
    in_slot = {(held.rank, held.index): at for held, at in zip(layout.staged, extents(layout.staged), strict=True)}
    lagging = {(held.rank, held.index) for held in layout.to_receive if layout.lagging}
    received = {
        (rank, index): memoryview(bytearray(size))
        for rank in layout.backed
        for index, size in enumerate(numbered.sizes[rank])
        if (rank, index) not in in_slot and (rank, index) not in lagging
    }
    sent = [] if layout.lagging else [own[held.index] for held in layout.to_send]
    _exchange(group, layout, [*sent, *values.values()], received)

    def publish_shards() -> None:
        files: dict[tuple[int, int], Extent | memoryview] = {**values, **received, **in_slot}
        slot.add({_name(task.note, first, *key): file for key, file in files.items()})
        slot.add({NOTE: dump_note(task.note)})
        slot.publish()

    group.run_on_all("publish the shards", publish_shards)
    slot.add({MANIFEST: hashed.manifest_for(hashed.commit)})
    slot.publish()
    return Sealed(first)


def _hash_replica(replica: Staged) -> None:
    fill_header(replica.file.result(), len(replica.shard.header))


def _number(group: Group, draft: Draft) -> NumberedShards:
    """Whatever comes of it, a save that writes from this snapshot learns of it."""
    assert draft.from_snapshot
    try:
        numbered = number_shards(group, draft)
    except BaseException as error:
        draft.from_snapshot.set_exception(error)
        raise
    draft.from_snapshot.set_result(numbered)
    return numbered


def send_behind(group: Group, task: SealTask, sealing: "Future[Sealed]", slot: Slot) -> None:
    """Collective. Send the shards that lag to this rank's backers, and receive others' into `slot`."""
    layout, note = task.layout, task.note
    group.begin(f"the copying of the snapshot of step {note.step} to other nodes")
    if group.on_any_rank("is it sealed", lambda: sealing.exception() is not None):
        return
    places = extents(layout.to_receive)
    slot.begin(note.id)
    regions = slot.regions(places)
    keys = [(held.rank, held.index) for held in layout.to_receive]
    sent = [task.draft.staged[held.index].file.result() for held in layout.to_send]
    _exchange(group, layout, sent, {key: region.memory for key, region in zip(keys, regions, strict=True)})

    def publish() -> None:
        first = sealing.result().first_shards
        slot.add({_name(note, first, *key): place for key, place in zip(keys, places, strict=True)})
        slot.add({NOTE: dump_note(note)})
        slot.publish()

    group.run_on_all("publish the copies", publish)


def _name(note: SnapshotNote, first_shards: Sequence[int], rank: int, index: int) -> str:
    return shard_name("", note.id, first_shards[rank] + index)


def _exchange(
    group: Group, layout: SnapshotLayout, outgoing: Iterable[memoryview], incoming: Mapping[tuple[int, int], memoryview]
) -> None:
    """Every rank serves its first backer first, and is read in that order, so none waits in a circle."""

    def send() -> None:
        for backer in layout.backers:
            for chunk in (chunk for file in outgoing for chunk in chunks(file)):
                group.channel.send(backer, chunk)

    sending = spawn(send) if layout.backers else None
    for rank, index in sorted(incoming, key=lambda key: (layout.backed.index(key[0]), key[1])):
        for chunk in chunks(incoming[rank, index]):
            group.channel.receive(rank, chunk)
    if sending:
        sending.result()
