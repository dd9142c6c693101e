"""Memory for a rank's slots: how much a layout needs, and whether every host has it."""

import socket
from collections.abc import Collection
from dataclasses import dataclass

from distckpt.checkpointer.snapshots.layout import Layout, slot_bytes
from distckpt.checkpointer.snapshots.protocol import slots_needed
from distckpt.checkpointer.snapshots.slots import OWN, RECEIVED, Wanted
from distckpt.comm import Group
from distckpt.comm.host import host_id
from distckpt.errors import CheckpointError
from distckpt.save import memory
from distckpt.sizes import format_size


@dataclass(frozen=True)
class _Memory:
    host: str
    name: str
    needed: int  # beyond the slots that the rank has
    available: int


def wanted_slots(layout: Layout) -> Wanted:
    wanted = {OWN: (slots_needed(layout.lagging), slot_bytes(layout.staged))}
    if layout.lagging:
        wanted[RECEIVED] = (2, slot_bytes(layout.to_receive))  # the last that has arrived, and the one in transit
    return wanted


def check_hosts(group: Group, needed: int) -> None:
    """Collective. Raises CheckpointError unless every host has what its ranks need.

    The kernel cannot be left to say so: within a cgroup's limit it answers with the OOM killer.
    """
    gathered = group.all_gather(
        "memory for snapshots",
        lambda: [_Memory(host_id(), socket.gethostname(), needed, max(memory.available_memory(), 0))],
    )
    hosts: dict[str, list[_Memory]] = {}
    for report in gathered.by_rank(_Memory).values():
        hosts.setdefault(report.host, []).append(report)
    for reports in hosts.values():
        _check_host(reports)


def _check_host(reports: Collection[_Memory]) -> None:
    needed, scarcest = sum(each.needed for each in reports), min(reports, key=lambda each: each.available)
    if not memory.fits(needed, scarcest.available):
        raise CheckpointError(
            f"they need {format_size(needed)} more memory on {scarcest.name}, "
            f"where {format_size(scarcest.available)} are available"
        )
