"""All-gathers of many megabytes: by the job's own process group, or around a ring of distckpt's connections."""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from distckpt.background import Workers, spawn
from distckpt.comm.group import Group
from distckpt.comm.sockets import POLL_SECONDS
from distckpt.comm.torch_groups import DeviceGather

if TYPE_CHECKING:
    import torch

_STOP_SECONDS = 2.0


@dataclass(frozen=True)
class _Usable:
    """A kind of device whose tensors the process group can carry for one rank."""

    kind: str


class BulkGather:
    """Fills the others' portions of a buffer that has an equal portion for each of `ranks`, who all make and call it.

    It belongs to the group's thread. Among all ranks, the job's process group carries the bytes, on the first of
    `devices` that serves on every rank. So name a device only while nothing else uses that group. Without one, and
    among fewer ranks, distckpt's connections do.
    """

    def __init__(self, group: Group, ranks: Sequence[int], devices: Sequence["torch.device"]) -> None:
        self._group, self._ranks = group, ranks
        device = _choose_device(group, devices) if len(ranks) == group.world else None
        self._gather = DeviceGather(group.job, device, group.rank, group.world) if group.job and device else None

    def __call__(self, buffer: memoryview) -> None:
        if self._gather is None:
            self._by_own_connections(buffer)
        else:
            self._by_process_group(buffer, self._gather)

    def _by_own_connections(self, buffer: memoryview) -> None:
        channel, count, position = self._group.channel, len(self._ranks), self._ranks.index(self._group.rank)
        before, after = self._ranks[position - 1], self._ranks[(position + 1) % count]
        size = len(buffer) // count
        portions = [
            buffer[(position - back) % count * size :][:size] for back in range(count)
        ]  # in the order of arrival
        with closing(Workers("send")) as sender:
            sends: list[Future[None]] = []
            for back in range(count - 1):
                sends.append(sender.submit(partial(channel.send, after, portions[back])))
                channel.receive(before, portions[back + 1])
            with channel.broken_if_interrupted():
                for send in sends:
                    send.result()

    def _by_process_group(self, buffer: memoryview, gather: DeviceGather) -> None:
        """A collective of torch's cannot be taken back, and does not always notice that a rank has died.

        So none begins until every rank is ready: whatever goes wrong between two of them leaves the job's group as it
        was. And it runs on a thread of its own, since NCCL's first one blocks, while this thread hears of failures.
        """
        group, channel = self._group, self._group.channel
        group.run_on_all("ready to pass blocks", partial(gather.prepare, len(buffer)))
        # Until gloo gives up on a frozen rank, the process cannot exit. The failure detector is to speak first.
        timeout = channel.detector.timeout + 10
        done = spawn(lambda: gather.run(buffer, timeout, lambda: channel.detector.failure))
        waiting = channel.detector.waiting(channel.name, channel.operation, (group.rank - 1) % group.world)
        with channel.broken_if_interrupted(), waiting as check:
            try:
                while not wait([done], POLL_SECONDS).done:
                    check()
            finally:
                wait([done], _STOP_SECONDS)  # a thread that is left inside torch would abort the process at exit
            if error := done.exception():
                reason = f"torch's all-gather failed on rank {group.rank} in {channel.operation}: {error}"
                channel.detector.fail_after_news(channel.operation, reason)
        group.report_progress()


def _choose_device(group: Group, devices: Sequence["torch.device"]) -> "torch.device | None":
    """Collective."""
    usable = [device for device in devices if group.job and group.job.can_carry(device)]
    offers = group.all_gather("choose a transport", lambda: [_Usable(device.type) for device in usable])
    kinds = {offer.kind for offer, ranks in offers.with_ranks(_Usable) if ranks == group.everyone}
    return next((device for device in usable if device.type in kinds), None)
