"""Bring the ranks of a process group together on connections of their own.

Rank 0 leaves its address and a fresh nonce in the group's store. The training group itself carries nothing, so its
backend, its later destruction and an earlier attempt's keys do not matter.
"""

import json
import resource
import secrets
import socket
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from distckpt.comm.call_counter import CallCounter
from distckpt.comm.channel import Channel
from distckpt.comm.failure_detector import FailureDetector
from distckpt.comm.group import Group
from distckpt.comm.ranks import describe, mask_of
from distckpt.comm.torch_groups import TrainingGroups, store_of
from distckpt.comm.transport import POLL_SECONDS, Links, is_loopback, own_addresses
from distckpt.errors import InvalidArgumentError, PeerError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.distributed_c10d import Store

_ADVICE = "Every rank of the group must make the call: is it under `if rank == 0`?"


class Cluster:
    """The ranks that checkpoint together. One process is a world of one."""

    def __init__(self, detector: FailureDetector, links: Links | None, ranks: list[int] | None) -> None:
        self.detector = detector
        self.rank, self.world = detector.rank, detector.world
        self.nonce = links.nonce if links else secrets.token_hex(16)
        self.global_ranks = ranks  # each rank's number in the default group; None without torch.distributed
        self._links = links
        # Each thread that communicates has a group of its own.
        self.caller = Group(Channel("caller", links, detector, in_background=False, times_out=True))
        self.writer = Group(Channel("writer", links, detector, in_background=True, times_out=True))
        # A mirror that hangs must not end the training. Whoever waits for the mirror has the timeout.
        self.mirror = Group(Channel("mirror", links, detector, in_background=True, times_out=False))
        self.calls = CallCounter(detector)
        self._training_groups = TrainingGroups()
        if links:
            detector.start(links.watch_links())

    @staticmethod
    def alone(timeout: float = 600) -> "Cluster":
        return Cluster(FailureDetector(0, 1, timeout), None, None)

    @staticmethod
    def join(group: "ProcessGroup | None", timeout: float) -> "Cluster":
        import torch.distributed as dist

        if not (dist.is_available() and dist.is_initialized()):
            return Cluster.alone(timeout)
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise InvalidArgumentError(f"rank {dist.get_rank()} is not a member of process_group")
        ranks = dist.get_process_group_ranks(group)
        detector = FailureDetector(dist.get_rank(group), len(ranks), timeout)
        links = connect(detector, store_of(group), f"distckpt/{ranks[0]}") if len(ranks) > 1 else None
        return Cluster(detector, links, ranks)

    def check_training_groups(self) -> None:
        """Raise CheckpointError if a torch process group of this process has reported an error. Not collective.

        A destroyed group still counts, if it existed when the ranks joined or at an earlier check.
        """
        self._training_groups.check()

    def forget_destroyed_training_groups(self) -> None:
        """Call it once the state has been restored: the errors of groups that are gone no longer bear on it."""
        self._training_groups.forget_destroyed()

    def close(self) -> None:
        self.detector.close()
        if self._links:
            self._links.close()

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def connect(detector: FailureDetector, store: "Store", key: str) -> Links:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (needed := 4 * detector.world + 256):
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard))
    links, deadline = Links(detector.rank), time.monotonic() + detector.timeout
    try:
        if detector.rank == 0:
            _lead(links, store, key, detector.world, deadline)
        else:
            _follow(links, store, key, deadline)
    except BaseException as error:
        links.close()
        if isinstance(error, OSError | RuntimeError):  # the store raises RuntimeError
            raise PeerError(f"rank {detector.rank} could not meet the other ranks: {error}") from error
        raise
    return links


def _lead(links: Links, store: "Store", key: str, world: int, deadline: float) -> None:
    links.admit(secrets.token_hex(16))
    store.set(key, json.dumps([[links.address] if links.address else own_addresses(), links.port, links.nonce]))
    with links.arrival:
        links.arrival.wait_for(lambda: len(links.incoming) == world - 1, deadline - time.monotonic())
        others = {rank: link for (_, rank), link in links.incoming.items()}
    failure = None
    if absent := mask_of(rank for rank in range(1, world) if rank not in others):
        failure = (
            f"{describe(absent)} did not arrive in time, or cannot reach rank 0 (set GLOO_SOCKET_IFNAME). {_ADVICE}"
        )
    else:
        links.peers = [("", links.port), *(tuple(_read(others[rank], rank, deadline + 5)) for rank in range(1, world))]
    for link in others.values():
        _write(link, [failure, links.peers])
    if failure:
        raise PeerError(failure)


def _follow(links: Links, store: "Store", key: str, deadline: float) -> None:
    pause, began = 0.002, time.monotonic()
    while not (found := _find_leader(links, store, key)):
        if time.monotonic() > deadline:
            raise PeerError(f"rank 0 did not arrive in time, or cannot be reached (set GLOO_SOCKET_IFNAME). {_ADVICE}")
        time.sleep(pause := min(1.5 * pause, POLL_SECONDS))
    link, leader, nonce = found
    links.outgoing["watch", 0] = link
    links.admit(nonce)
    _write(link, [links.address or link.getsockname()[0], links.port])
    failure, peers = _read(link, 0, time.monotonic() + deadline - began + 5)
    if failure:
        raise PeerError(failure)
    # A rank that reached rank 0 over loopback is on rank 0's host.
    links.peers = [(leader if not host or is_loopback(host) else host, port) for host, port in peers]


def _find_leader(links: Links, store: "Store", key: str) -> tuple[socket.socket, str, str] | None:
    if store.check([key]):
        addresses, port, nonce = json.loads(store.get(key))
        for address in addresses:
            with suppress(OSError):
                return links.dial((address, port), nonce, "watch"), address, nonce
    return None


def _write(link: socket.socket, value: Any) -> None:
    text = json.dumps(value).encode()
    link.sendall(len(text).to_bytes(8, "little") + text)


def _read(link: socket.socket, peer: int, deadline: float) -> Any:
    def exactly(count: int) -> bytes:
        data = b""
        while len(data) < count:
            if time.monotonic() > deadline:
                raise PeerError(f"rank {peer} froze while the ranks were connecting")
            with suppress(BlockingIOError):
                if not (more := link.recv(count - len(data))):
                    raise PeerError(f"rank {peer} died while the ranks were connecting")
                data += more
        return data

    return json.loads(exactly(int.from_bytes(exactly(8), "little")))
