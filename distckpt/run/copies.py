"""Put shards on further disks: which copy goes where, and streaming it there."""

import heapq
import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import cycle
from typing import NamedTuple

from distckpt.background import one_ahead, spawn
from distckpt.comm import Group
from distckpt.comm.ranks import members
from distckpt.errors import CheckpointError, PeerError
from distckpt.format.manifest import Shard
from distckpt.format.shard import CHUNK, verified
from distckpt.run.places import Place
from distckpt.storage import Storage, aligned_buffer


class Original(NamedTuple):
    number: int
    size: int
    sender: int
    disks: frozenset[int]  # that have it already


class Copy(NamedTuple):
    number: int
    sender: int
    receiver: int
    disk: int


def plan_copies(
    originals: Iterable[Original], places: Sequence[Place], copies: int, targets: Collection[int]
) -> list[Copy]:
    """Bring each shard to `copies` disks, by copies to `targets`: to a host that lacks it, then evenly by bytes.

    All ranks work through the result in its order, which rules out deadlock; each sender's n-th shard comes before
    any sender's next, so that all of them send at once.
    """
    receivers: dict[int, list[tuple[int, int]]] = {}  # by disk, a heap of (bytes, rank)
    for place in places:
        if place.disk in targets:
            receivers.setdefault(place.disk, []).extend((0, rank) for rank in members(place.ranks))
    for heap in receivers.values():
        heap.sort()
    turns, turn, load = [], Counter[int](), Counter[int]()
    for original in originals:
        turn[original.sender] += 1
        turns.append((turn[original.sender], original.sender, original))
    plan = []
    for _, sender, (number, size, _, disks) in sorted(turns):
        holders, home = set(disks), min(disks, default=0)
        while len(holders) < copies and not holders.issuperset(receivers):
            hosts = {places[disk].host for disk in holders}
            *_, disk = min(
                (not places[disk].writable, places[disk].host in hosts, load[disk], (disk - home) % len(places), disk)
                for disk in receivers
                if disk not in holders
            )
            received, rank = receivers[disk][0]
            heapq.heapreplace(receivers[disk], (received + size, rank))
            # Rounded, so that shards of about one size go round the disks in a ring and none is left with only its own.
            load[disk] += 1 << size.bit_length()
            holders.add(disk)
            plan.append(Copy(number, sender, rank, disk))
    return plan


Source = Callable[[int], tuple[Shard, Iterable[memoryview]]]  # number -> the shard, and its header and chunks


def exchange(
    group: Group, plan: Sequence[Copy], source: Source, storages: Mapping[int, Storage], name: Callable[[int], str]
) -> list[tuple[int, BaseException]]:
    """Send and receive this rank's copies. `storages` is by disk.

    Failures are returned with the number of their shard, and not raised, so that no peer is left waiting.
    """
    outgoing = [copy for copy in plan if copy.sender == group.rank]
    incoming = [copy for copy in plan if copy.receiver == group.rank]
    if not outgoing and not incoming:
        return []
    sent = spawn(lambda: [_send(group, copy, source) for copy in outgoing])
    buffers = cycle([aligned_buffer(CHUNK), aligned_buffer(CHUNK)])  # one is filled while the other is written
    received = [_receive(group, copy, storages[copy.disk], name(copy.number), buffers) for copy in incoming]
    outcomes = zip([*outgoing, *incoming], [*sent.result(), *received], strict=True)
    return [(copy.number, failure) for copy, failure in outcomes if failure]


class _SenderGaveUpError(Exception):
    """The sender reports why."""


def _send(group: Group, copy: Copy, source: Source) -> Exception | None:
    """Each part follows a message with its size. An empty message ends the shard, whole or not."""
    failure = None
    try:
        shard, parts = source(copy.number)
        group.channel.send_message(
            copy.receiver, json.dumps([shard.header_size, shard.data_size, shard.checksum]).encode()
        )
        for part in parts:
            group.channel.send_message(copy.receiver, b"%d" % len(part))
            group.channel.send(copy.receiver, part)
    except PeerError:
        raise
    except Exception as error:
        failure = error
    group.channel.send_message(copy.receiver, b"")
    return failure


def _receive(group: Group, copy: Copy, storage: Storage, name: str, buffers: Iterator[memoryview]) -> Exception | None:
    opening = group.channel.receive_message(copy.sender)
    if not opening:
        return None  # the sender reports why
    header_size, data_size, checksum = json.loads(opening)
    shard = Shard("", header_size, data_size, checksum, (), None)

    def arriving() -> Iterator[memoryview]:
        while size := int(group.channel.receive_message(copy.sender) or 0):
            part = next(buffers)[:size] if size <= CHUNK else aligned_buffer(size)
            group.channel.receive(copy.sender, part)
            yield part
            group.report_progress()

    def whole() -> Iterator[memoryview]:
        count = 0
        for part in verified(parts, shard, f"the copy of {name} from rank {copy.sender}"):
            count += len(part)
            yield part
        if count != shard.size:
            raise _SenderGaveUpError

    parts = arriving()
    try:
        with closing(one_ahead(whole())) as blocks:
            storage.write(name, blocks)
    except PeerError:
        raise
    except _SenderGaveUpError:
        return None
    except Exception as error:
        for _ in parts:
            pass
        return CheckpointError(f"cannot write the copy {storage.path(name)}: {error}")
    return None
