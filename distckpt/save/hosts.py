"""Whether each host has the memory that its ranks are about to take.

The kernel cannot be left to say so: within a cgroup's limit it answers with the OOM killer.
"""

import socket
from dataclasses import dataclass

from distckpt.comm import Group
from distckpt.comm.host import host_id
from distckpt.save import memory
from distckpt.sizes import format_size


@dataclass(frozen=True)
class Shortage:
    """A host whose ranks need more than fits."""

    host: str
    ranks: list[int]
    needed: int
    available: int

    def __str__(self) -> str:
        return (
            f"{format_size(self.needed)} more memory on {self.host}, where {format_size(self.available)} are available"
        )


@dataclass(frozen=True)
class _Memory:
    host: str
    name: str
    needed: int
    available: int


def find_shortages(group: Group, needed: int) -> list[Shortage]:
    """Collective. `needed` is in bytes, beyond those that this rank has already."""
    gathered = group.all_gather(
        "host memory", lambda: [_Memory(host_id(), socket.gethostname(), needed, max(memory.available_memory(), 0))]
    )
    reports = gathered.by_rank(_Memory)
    hosts: dict[str, list[int]] = {}
    for rank, report in reports.items():
        hosts.setdefault(report.host, []).append(rank)
    shortages = []
    for ranks in hosts.values():
        total, available = sum(reports[rank].needed for rank in ranks), min(reports[rank].available for rank in ranks)
        if not memory.fits(total, available):
            shortages.append(Shortage(reports[ranks[0]].name, ranks, total, available))
    return shortages
