"""Finish a snapshot whose tensors are being copied: checksums, copies for other nodes, and the manifest."""

import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from distckpt.background import spawn
from distckpt.checkpointer.snapshots.layout import Layout, extents
from distckpt.checkpointer.snapshots.slots import Slot
from distckpt.comm import Group
from distckpt.format.manifest import Manifest, Shard, dump_manifest
from distckpt.format.schema import to_json
from distckpt.format.shard import chunks, fill_header, values_file
from distckpt.format.slot import Extent
from distckpt.format.snapshot import NOTE, Note, dump_note
from distckpt.run.folder import MANIFEST, shard_name
from distckpt.save.trees import unite_trees
from distckpt.save.write import Draft


@dataclass(frozen=True)
class SealTask:
    draft: Draft  # its staged shards are those of `layout.staged`
    note: Note
    layout: Layout
    slot: Slot


@dataclass(frozen=True)
class Sealed:
    first_shards: list[int]  # for each rank, the number of its first


@dataclass(frozen=True)
class _Sizes:
    tensors: list[int]
    values: int  # 0 if the rank has none of its own


@dataclass(frozen=True)
class _Records:
    shards: Any  # each a Shard


def seal(group: Group, task: SealTask, check_ranks: Callable[[], None]) -> Sealed:
    """Collective. Every rank publishes its shards before any writes a manifest, so one manifest is enough.

    Shards are numbered as a save numbers them, so that a save that was cut short can be finished from the slots.
    """
    draft, layout, slot, host = task.draft, task.layout, task.slot, socket.gethostname()
    group.begin(f"the snapshot of step {task.note.step}")
    trees = unite_trees(group, draft.trees)
    own_trees = {entry: tree for entry, tree in draft.trees.items() if entry in trees.own_entries}
    values, values_header = values_file(own_trees) if own_trees else (memoryview(b""), 0)
    records: list[Shard] = []

    def hash_shards() -> list[_Sizes]:
        for held, staged in zip(layout.staged, draft.staged, strict=True):
            header_size = len(held.shard.header)
            checksum = fill_header(staged.file.result(), header_size)
            if held.rank == group.rank:
                records.append(Shard(host, header_size, held.shard.data_size, checksum, held.shard.runs, None))
        if values:
            checksum = fill_header(values, values_header)
            records.append(Shard(host, values_header, len(values) - values_header, checksum, (), group.rank))
        check_ranks()
        return [_Sizes([held.shard.size for held in layout.own], len(values))]

    sizes = list(group.all_gather("number the shards", hash_shards).by_rank(_Sizes).values())
    first = list(accumulate((len(each.tensors) + bool(each.values) for each in sizes), initial=0))

    # By rank and index: what is appended to the slot.
    small = {(group.rank, len(layout.own)): values}
    arriving = {(rank, len(sizes[rank].tensors)): sizes[rank].values for rank in layout.backed}
    if not layout.lagging:
        arriving |= {(held.rank, held.index): held.shard.size for held in layout.to_receive}
    received = {key: memoryview(bytearray(size)) for key, size in arriving.items()}
    sent = [] if layout.lagging else [draft.staged[held.index].file.result() for held in layout.to_send]
    _exchange(group, layout, [*sent, values], received)

    def publish_shards() -> list[_Records]:
        files: dict[tuple[int, int], Extent | memoryview] = {**small, **received}
        files |= {(held.rank, held.index): at for held, at in zip(layout.staged, extents(layout.staged), strict=True)}
        slot.add({_name(task.note, first, *key): file for key, file in files.items() if file})
        slot.add({NOTE: dump_note(task.note)})
        slot.publish()
        return [_Records(records)]

    gathered = group.all_gather("publish the shards", publish_shards)
    shards = [record for each in gathered.by_rank(_Records).values() for record in each.shards]
    nbytes = sum(sum(each.tensors) + each.values for each in sizes)
    commit, plan = replace(draft.commit, nbytes=nbytes, shard_count=len(shards)), draft.plan
    manifest = Manifest(commit, {}, trees.own_entries, draft.frozen, plan.layouts, (), ())
    encoded = {"entries": trees.entries, "tensors": plan.tensors_json, "shards": to_json(shards)}
    slot.add({MANIFEST: dump_manifest(manifest, trees.format_version, **encoded)})
    slot.publish()
    return Sealed(first)


def send_behind(group: Group, task: SealTask, sealing: "Future[Sealed]", slot: Slot) -> None:
    """Collective. Send the shards that lag to this rank's backers, and receive others' into `slot`."""
    layout, note = task.layout, task.note
    group.begin(f"the copying of the snapshot of step {note.step} to other nodes")
    if group.on_any_rank("is it sealed", lambda: sealing.exception() is not None):
        return
    places = extents(layout.to_receive)
    regions = slot.begin(note.id, places)
    keys = [(held.rank, held.index) for held in layout.to_receive]
    sent = [task.draft.staged[held.index].file.result() for held in layout.to_send]
    _exchange(group, layout, sent, {key: region.memory for key, region in zip(keys, regions, strict=True)})

    def publish() -> None:
        first = sealing.result().first_shards
        slot.add({_name(note, first, *key): place for key, place in zip(keys, places, strict=True)})
        slot.add({NOTE: dump_note(note)})
        slot.publish()

    group.run_on_all("publish the copies", publish)


def _name(note: Note, first_shards: Sequence[int], rank: int, index: int) -> str:
    return shard_name("", note.id, first_shards[rank] + index)


def _exchange(
    group: Group, layout: Layout, outgoing: Iterable[memoryview], incoming: Mapping[tuple[int, int], memoryview]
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
