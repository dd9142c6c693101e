"""Bring the ranks of a process group together on connections of their own."""

import os
import secrets
from datetime import timedelta
from typing import TYPE_CHECKING

from distckpt.comm.call_counter import CallCounter
from distckpt.comm.channel import Channel
from distckpt.comm.failure_detector import FailureDetector
from distckpt.comm.group import Group
from distckpt.comm.rendezvous import meet
from distckpt.comm.torch_groups import JobGroup, TrainingGroups, store_of
from distckpt.comm.transport import Links
from distckpt.errors import InvalidArgumentError, PeerError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.distributed_c10d import Store


class Cluster:
    """The ranks that checkpoint together. One process is a world of one.

    It owns the connections, the failure detector, and a Group for each of the three threads that communicate. Only
    `join` is collective.
    """

    def __init__(self, detector: FailureDetector, links: Links | None, ranks: list[int] | None) -> None:
        self.detector = detector
        self.rank = detector.rank
        self.world = detector.world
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
            detector.start(links.star_links())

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
        cluster = Cluster(detector, links, ranks)
        cluster.caller.job = JobGroup(group)
        return cluster

    @staticmethod
    def of_launcher(key: str, timeout: float) -> "Cluster":
        """The ranks that a launcher has started, with no process group. `key` names their entry in its store.

        A shell in a running job's pod may have the job's RANK and MASTER_ADDR, but only a rank has LOCAL_RANK.
        """
        if "LOCAL_RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
            return Cluster.alone(timeout)
        from torch.distributed.rendezvous import rendezvous

        try:
            store, rank, world = next(rendezvous("env://", timeout=timedelta(seconds=timeout)))
        except (RuntimeError, ValueError) as error:
            raise PeerError(f"rank {os.environ.get('RANK')} cannot reach the launcher's store: {error}") from error
        detector = FailureDetector(rank, world, timeout)
        return Cluster(detector, connect(detector, store, key), None)

    def interface_to(self, peer: int) -> str:
        """The interface over which `caller` has sent to that rank."""
        assert self._links
        return self._links.interface_to(self.caller.channel.name, peer)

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
    """Collective. The connections for a Cluster of the ranks that share `store` and `key`."""
    return meet(detector.rank, detector.world, store, key, detector.timeout)
