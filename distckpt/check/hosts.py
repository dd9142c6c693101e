"""The job's hosts: the links between them, and their memory for staging."""

import ctypes
import os
import socket
import time
from dataclasses import dataclass

from distckpt.background import spawn
from distckpt.check.findings import OK, WARNING, Finding, gather
from distckpt.comm import Cluster, Group
from distckpt.comm.host import host_id
from distckpt.comm.interfaces import NCCL, nccl_matches
from distckpt.comm.ranks import members
from distckpt.save.memory import available_memory, fits
from distckpt.sizes import format_size
from distckpt.storage import aligned_buffer

_SEND_BYTES = 4 << 20
_SEND_SECONDS = 0.5
_COPY_BYTES = 64 << 20  # more than a cache holds


@dataclass(frozen=True)
class Host:
    name: str
    ranks: list[int]


@dataclass(frozen=True)
class _Identity:
    name: str
    id: str


@dataclass(frozen=True)
class _Link:
    interface: str
    bytes_per_second: float


@dataclass(frozen=True)
class _MemoryNeed:
    available: int
    copy_bytes_per_second: float


def find_hosts(group: Group) -> list[Host]:
    """Collective."""
    gathered = group.all_gather("name the hosts", lambda: [_Identity(socket.gethostname(), host_id())])
    return [Host(identity.name, members(ranks)) for identity, ranks in gathered.with_ranks(_Identity)]


def try_links(cluster: Cluster, hosts: list[Host]) -> list[Finding]:
    """Collective. Every host connects to every other, as copies may. Then all send to their neighbour at once."""
    group, leaders = cluster.caller, [host.ranks[0] for host in hosts]
    if len(hosts) == 1:
        return [Finding("links", OK, f"{group.world} ranks on one host reach each other")]
    here = leaders.index(group.rank) if group.rank in leaders else None
    others = [] if here is None else leaders[here + 1 :] + leaders[:here]

    def connect() -> None:
        for receiver, sender in zip(others, reversed(others), strict=True):
            group.channel.send_message(receiver, b"")
            group.channel.receive_message(sender)

    def measure() -> list[_Link]:
        if not others:
            return []
        sending = spawn(lambda: _send(group, others[0]))
        speed = _receive(group, others[-1])
        sending.result()
        return [_Link(cluster.interface_to(others[0]), speed)]

    group.run_on_all("connect the hosts", connect)
    links = group.all_gather("measure the links", measure).by_rank(_Link)
    slowest = min(links, key=lambda rank: links[rank].bytes_per_second)
    speed = links[slowest].bytes_per_second
    interfaces = ", ".join(sorted({link.interface for link in links.values()}))
    return [
        Finding("links", OK, f"{group.world} ranks on {len(hosts)} hosts reach each other, over {interfaces}"),
        *gather(group, "check the interface", lambda: _check_interface(links.get(group.rank))),
        Finding(
            "link speed",
            OK,
            f"{format_size(speed)}/s into the slowest host, {hosts[leaders.index(slowest)].name}",
            values={"link_bytes_per_second": speed},
        ),
    ]


def _send(group: Group, peer: int) -> None:
    """Each block follows a message. An empty message ends the trial."""
    block, end = aligned_buffer(_SEND_BYTES), time.monotonic() + _SEND_SECONDS
    more = True
    while more:
        group.channel.send_message(peer, b"block")
        group.channel.send(peer, block)
        more = time.monotonic() < end
    group.channel.send_message(peer, b"")


def _receive(group: Group, peer: int) -> float:
    block, received, began = aligned_buffer(_SEND_BYTES), 0, time.perf_counter()
    while group.channel.receive_message(peer):
        group.channel.receive(peer, block)
        received += len(block)
    return received / (time.perf_counter() - began)


def _check_interface(link: _Link | None) -> list[Finding]:
    pattern = os.environ.get(NCCL)
    if not link or not pattern or nccl_matches(pattern, link.interface):
        return []
    text = f"{NCCL} is {pattern}, but copies would cross {link.interface}"
    return [Finding("interface", WARNING, text, f"Correct {NCCL}, or allow TCP between the hosts on that network.")]


def check_memory(group: Group, hosts: list[Host], size: int | None) -> list[Finding]:
    """Collective. Each rank stages an equal part of a checkpoint of `size` bytes."""
    ranks_here = next(len(host.ranks) for host in hosts if group.rank in host.ranks)
    available = group.run_on_all("look at the memory", lambda: max(available_memory(), 1))
    copy_bytes = min(_COPY_BYTES, available // (20 * ranks_here) + 1)
    gathered = group.all_gather("measure the memory", lambda: [_MemoryNeed(available, _copy_speed(copy_bytes))])
    memories = gathered.by_rank(_MemoryNeed)
    host = min(hosts, key=lambda host: memories[host.ranks[0]].available / len(host.ranks))
    available = memories[host.ranks[0]].available
    speed = min(memory.copy_bytes_per_second for memory in memories.values())
    copying = Finding("copy speed", OK, f"{format_size(speed)}/s for each rank", None, {"copy_bytes_per_second": speed})

    text, values = f"{format_size(available)} available on {host.name}", {"available_bytes": float(available)}
    if size is None:
        return [Finding("staging", OK, text, values=values), copying]
    values["staging_bytes"] = needed = size * len(host.ranks) // group.world
    text += f", where staging takes {format_size(needed)} beside the training's own memory"
    if fits(needed, available):
        return [Finding("staging", OK, text, values=values), copying]
    remedy = "Give the job more memory or more nodes. Otherwise a save stalls the training until most of it is written."
    return [Finding("staging", WARNING, text, remedy, values), copying]


def _copy_speed(nbytes: int) -> float:
    """Into a buffer that has been used before, as at every save but the first."""
    buffers = [aligned_buffer(nbytes), aligned_buffer(nbytes)]
    source, target = (ctypes.addressof(ctypes.c_char.from_buffer(buffer)) for buffer in buffers)
    ctypes.memset(source, 1, nbytes)
    seconds = []
    for _ in range(4):
        began = time.perf_counter()
        ctypes.memmove(target, source, nbytes)
        seconds.append(time.perf_counter() - began)
    return nbytes / min(seconds)
