"""A real round trip on each GPU: save a small training state in each way, resume it, and compare the bytes."""

import logging
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from distckpt.check.findings import FAILED, OK, WARNING, Finding, format_seconds, gather
from distckpt.check.hosts import Host
from distckpt.checkpointer import ending, resuming, stepping
from distckpt.checkpointer.core import Checkpointer
from distckpt.checkpointer.options import Options
from distckpt.checkpointer.tracked import TrackedState
from distckpt.comm import Cluster, Group
from distckpt.errors import CheckpointError
from distckpt.sizes import format_size

_ROWS = 2000  # of each matrix, which makes a state that takes more than one batch of copies
_STEPS = 3  # the last is timed: the first two allocate, and check their own copies
_REMEDY = "Do not train on this GPU with distckpt until that is explained: check the driver, and try another node."
_NO_GPU = Finding("none", OK, "torch sees no GPU, so none was tried")


def check_gpus(group: Group, hosts: list[Host]) -> list[Finding]:
    """Collective. A host's ranks share out its GPUs."""
    host = next(host for host in hosts if group.rank in host.ranks)

    def try_own() -> Iterator[Finding]:
        count = torch.cuda.device_count()
        for index in range(host.ranks.index(group.rank) % count, count, len(host.ranks)) if count else ():
            finding = group.with_timeout(partial(_try_gpu, torch.device("cuda", index)))
            yield replace(finding, name=f"{host.name} {finding.name}") if len(hosts) > 1 else finding

    return gather(group, "try the GPUs", lambda: list(try_own())) or [_NO_GPU]


def _try_gpu(device: torch.device) -> Finding:
    ways = {"save": Options(every=1), "save with overlap": Options(every=1, overlap=True)}
    if sys.platform == "linux":
        ways["snapshot"] = Options(snapshot_every=1)
    stalls: dict[str, float] = {}
    for way, options in ways.items():
        try:
            with torch.cuda.device(device), tempfile.TemporaryDirectory(prefix="distckpt-check-") as folder, _quiet():
                stalls[way], nbytes = _round_trip(device, folder, replace(options, keep=1, record_attempts=False))
        except (CheckpointError, RuntimeError, OSError) as error:  # CUDA's own are RuntimeErrors
            if any(isinstance(each, OSError | torch.OutOfMemoryError) for each in (error, error.__cause__)):
                remedy = "Run the check while the GPU is free, and with room in the folder that TMPDIR names."
                return Finding(str(device), WARNING, f"a {way} could not be tried: {error}", remedy)
            return Finding(str(device), FAILED, f"after a {way}: {error}", _REMEDY)
    times = ", ".join(f"a {way} {format_seconds(seconds)}" for way, seconds in stalls.items())
    values = {f"{way.replace(' ', '_')}_stall_seconds": seconds for way, seconds in stalls.items()}
    return Finding(str(device), OK, f"{format_size(nbytes)} come back bit for bit. Stalls: {times}", values=values)


def _round_trip(device: torch.device, folder: str, options: Options) -> tuple[float, int]:
    """The stall, and the bytes of the state. Nothing waits for the GPU before a save, and a step follows at once."""
    state = _training_state(device, seed=0)
    with _opened(folder, state, options) as (attempt, tracked):
        _step(state)
        for step in range(1, _STEPS + 1):
            expected = [tensor.clone() for tensor in _tensors(state)]
            stepping.maybe_save(attempt, tracked, step, None)
            stall = attempt.stats().get("snapshot_seconds" if options.snapshot_every else "stall_seconds")
            _step(state)
            attempt.await_writer()
    if stall is None:
        raise OSError("the host has too little memory")

    state = _training_state(device, seed=1)
    with _opened(folder, state, replace(options, snapshot_every=None)) as (attempt, tracked):
        resumed = resuming.resume(attempt, tracked, None, ())
    if not resumed or resumed.step != _STEPS or list(map(_bytes, _tensors(state))) != list(map(_bytes, expected)):
        raise CheckpointError("the state came back with other bytes")
    return stall, sum(tensor.nbytes for tensor in expected)


@contextmanager
def _opened(folder: str, state: dict[str, Any], options: Options) -> Iterator[tuple[Checkpointer, TrackedState]]:
    """For this process alone. Closing it writes the last snapshot, from the memory that it was taken in."""
    attempt = Checkpointer(Cluster.alone(), folder, state, options)
    tracked = attempt.track(state)
    try:
        yield attempt, tracked
        ending.close(attempt, tracked)
    finally:
        tracked.stop_watching()
        ending.shutdown(attempt)


def _training_state(device: torch.device, seed: int) -> dict[str, Any]:
    """With a second dtype, a tensor that is not contiguous, and a buffer, which `overlap` copies at once."""
    generator = torch.Generator().manual_seed(seed)
    first, second, third, fourth = (torch.randn(_ROWS, 1001, generator=generator).to(device) for _ in range(4))
    model = nn.ParameterList([first, second.t(), third.bfloat16()])
    model.register_buffer("buffer", fourth)
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)}


def _step(state: dict[str, Any]) -> None:
    for parameter in state["model"].parameters():
        parameter.grad = parameter.detach().clone()
    state["model"].buffer.add_(1)
    state["optimizer"].step()


def _tensors(state: dict[str, Any]) -> list[torch.Tensor]:
    moments = (each["momentum_buffer"] for each in state["optimizer"].state_dict()["state"].values())
    return [*state["model"].state_dict().values(), *moments]


def _bytes(tensor: torch.Tensor) -> bytes:
    return tensor.cpu().contiguous().view(torch.uint8).numpy().tobytes()


@contextmanager
def _quiet() -> Iterator[None]:
    """No line for each save. A warning still shows."""
    logger = logging.getLogger("distckpt")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
