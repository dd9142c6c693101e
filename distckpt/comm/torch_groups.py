"""What distckpt uses of torch's process groups: a store, errors and an all-gather. torch's private names are here."""

import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from distckpt.errors import CheckpointError, PeerError

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup, Work
    from torch.distributed.distributed_c10d import Store

_WORK_POLL_SECONDS = 0.0005


def store_of(group: "ProcessGroup") -> "Store":
    from torch.distributed import distributed_c10d

    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return distributed_c10d._get_process_group_store(group)  # an older torch has only the private way


class JobGroup:
    """The process group whose ranks checkpoint together. It is the user's, who may destroy it at any time."""

    _BACKENDS = (("cpu", "gloo"), ("cuda", "nccl"))  # gloo takes CUDA tensors too, but only by copying them back

    def __init__(self, group: "ProcessGroup") -> None:
        self._group = weakref.ref(group)

    def can_carry(self, device: "torch.device") -> bool:
        """Whether the group still works, and has an all-gather for tensors on this device."""
        import torch.distributed as dist

        group = self._group()
        if group is None or group not in dist.distributed_c10d._world.pg_names:
            return False
        pairs = (tuple(pair.split(":")) for pair in dist.get_backend_config(group).split(","))
        if not any(pair in self._BACKENDS and pair[0] == device.type for pair in pairs):
            return False
        backend = group._get_backend(device)
        return not (hasattr(backend, "get_error") and _error_of(backend))

    def start_all_gather(self, output: "torch.Tensor", own: "torch.Tensor", timeout: float) -> "Work":
        """Collective. `all_gather_into_tensor`, which takes no timeout and changes its name in torch 2.13."""
        from torch._C._distributed_c10d import AllgatherOptions

        options = AllgatherOptions()
        options.asyncOp = True
        options.timeout = timedelta(seconds=timeout)
        return self._alive()._allgather_base(output, own, options)

    def abort(self) -> None:
        """End the kernels that wait for a rank that is gone. It does nothing under gloo."""
        self._alive().abort()

    def _alive(self) -> "ProcessGroup":
        if (group := self._group()) is None:
            raise CheckpointError("the process group was destroyed while distckpt was using it")
        return group


class DeviceGather:
    """All-gathers of host memory by the job's group, through one device. One thread at a time may use it."""

    def __init__(self, job: JobGroup, device: "torch.device", rank: int, world: int) -> None:
        self._job, self._device, self._rank, self._world = job, device, rank, world
        self._on_gpu: torch.Tensor | None = None

    def prepare(self, nbytes: int) -> None:
        """Not collective. Allocate what `run` needs for a buffer of this size."""
        import torch

        if self._device.type == "cuda" and (self._on_gpu is None or len(self._on_gpu) != nbytes):
            self._on_gpu = torch.empty(nbytes, dtype=torch.uint8, device=self._device)

    def run(self, buffer: memoryview, timeout: float, failure: Callable[[], str | None]) -> None:
        """Collective. Fill the other ranks' portions, or raise PeerError once `failure` gives a reason."""
        import torch

        host = torch.frombuffer(buffer, dtype=torch.uint8)
        carrier = host if self._on_gpu is None else self._on_gpu
        size = len(host) // self._world
        own = slice(self._rank * size, (self._rank + 1) * size)
        with torch.inference_mode(carrier.is_inference()), torch.cuda.device(carrier.device if carrier.is_cuda else -1):
            if carrier.is_cuda:
                carrier[own].copy_(host[own])
            work = self._job.start_all_gather(carrier, carrier[own], timeout)
            while not work.is_completed():  # `wait` could not be interrupted
                if reason := failure():
                    self._job.abort()
                    raise PeerError(reason)
                time.sleep(_WORK_POLL_SECONDS)
            work.wait()
            if carrier.is_cuda:
                host.copy_(carrier)


@dataclass(frozen=True)
class _Backend:
    group_name: str
    backend: Any  # has `get_error`


class TrainingGroups:
    """The back ends of this process's torch groups that can report an error, as NCCL's can. Any thread may use it.

    When a collective fails, NCCL aborts it without an exception in the training loop, and the kernels queued behind
    it, such as an optimizer step, run on garbage. Asking a back end reads a flag, and sends nothing.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known = _live_backends()  # kept, because torch forgets a group when it is destroyed

    def check(self) -> None:
        """Raise CheckpointError if a group has reported an error, even one destroyed since an earlier check."""
        with self._lock:
            live = _live_backends()
            known = self._known | live
            errors = {key: error for key, each in known.items() if (error := _error_of(each.backend))}
            self._known = {key: each for key, each in known.items() if key in live or key in errors}
        if errors:
            key, error = next(iter(errors.items()))
            raise CheckpointError(
                f"torch's process group {known[key].group_name} has reported an error ({error}), so the state may "
                "hold the results of a failed collective and is not saved. Resume from the last checkpoint."
            )

    def forget_destroyed(self) -> None:
        """The state has been restored, so the errors of groups that no longer exist do not bear on it."""
        with self._lock:
            self._known = _live_backends()


def _live_backends() -> dict[int, _Backend]:
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    if world is None:
        return {}
    found = {}
    for group, name in world.pg_names.copy().items():
        # A back end that is written in Python is the group itself.
        for backend in (group, *map(group._get_backend, group._device_types)):
            if hasattr(backend, "get_error"):
                found[id(backend)] = _Backend(repr(name), backend)
    return found


def _error_of(backend: Any) -> str | None:
    try:
        name: str = backend.get_error().name
    except RuntimeError as error:
        if "does not support getError" in str(error):  # a wrapper has the method whatever it wraps
            return None
        raise
    return None if name == "SUCCESS" else name
