"""A training loop that crashes on demand, and launchers in name only: processes whose lives the keepers share."""

import hashlib
import os
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from distckpt import CheckpointManager
from distckpt.checkpointer import process
from distckpt.processes import ProcessId
from distckpt.snapshots.keeper import client
from tests.launcher.jobs import running
from tests.support.faults import Job, die, weights_of
from tests.support.ranks import try_ranks
from tests.support.training import seed_everything

SNAPSHOTS = ".distckpt-snapshots"


@dataclass(frozen=True)
class Loop:
    kind: str = "ddp"
    steps: int = 8
    width: int = 16
    accumulate: int = 1
    overflows: tuple = ()  # the steps that a GradScaler skips; if there are none, there is no scaler


class Training:
    def __init__(self, loop):
        self.loop = loop
        torch.manual_seed(0)
        width = loop.width
        self.model = nn.Sequential(nn.Linear(4, width), nn.Dropout(0.2), nn.Linear(width, width), nn.Linear(width, 2))
        if loop.kind == "ddp":
            self.model = DistributedDataParallel(self.model)
        elif loop.kind == "fsdp":
            fully_shard(self.model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.scaler = torch.amp.GradScaler("cpu", enabled=bool(loop.overflows))
        self.progress = {"losses": []}
        self.state = {"model": self.model, "optimizer": self.optimizer, "progress": self.progress}
        if loop.overflows:
            self.state["scaler"] = self.scaler
        seed_everything(100 + (dist.get_rank() if dist.is_initialized() else 0))

    def step(self, step, between=lambda: None):
        """Complete the step of this number. `between` is called inside a gradient accumulation."""
        for part in range(self.loop.accumulate):
            if part:
                between()
            loss = self.model(torch.randn(6, 4)).square().mean()
            self.scaler.scale(loss * (float("inf") if step in self.loop.overflows else 1)).backward()
            self.progress["losses"].append(loss.item())
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def digest(self):
        """Of this rank's weights, moments, losses and scale."""
        moments = [value for each in self.optimizer.state.values() for value in each.values()]
        digest = hashlib.sha256(repr((self.progress, self.scaler.get_scale())).encode())
        for tensor in (*self.model.parameters(), *moments):
            digest.update((tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().numpy().tobytes())
        return digest.hexdigest()


def uninterrupted(rank, loop):
    """The oracle, which does not use distckpt."""
    training = Training(loop)
    for step in range(1, loop.steps + 1):
        training.step(step)
    return training.digest()


@dataclass(frozen=True)
class Crash:
    """On `ranks`, once `step` is complete and before `maybe_save`; or with `inside`, in its gradient accumulation."""

    step: int
    ranks: tuple = (0, 1)
    inside: bool = False
    how: object = die
    waits_at: int | None = None  # an earlier step, after which all that is in the background is waited for


def train(rank, directories, loop, options, crash=None, launchers=None, record=None):
    """Returns the step that was resumed, and the final digest. `record` is a file for the stats after each step."""
    if launchers:
        join_launcher(launchers[rank])
    training = Training(loop)
    directory = directories[rank] if isinstance(directories, list) else directories

    def crash_if_due(step, inside):
        if crash and (crash.step, crash.inside) == (step, inside) and rank in crash.ranks:
            crash.how()

    with CheckpointManager(directory, training.state, **{"snapshot_every": 1, **options}) as manager:
        first = manager.resume()
        if record and rank == 0:
            append(record, {"first": first})
        for step in range(first + 1, loop.steps + 1):
            training.step(step, lambda: (manager.maybe_save(step - 1), crash_if_due(step, True)))  # noqa: B023
            crash_if_due(step, False)
            manager.maybe_save(step)
            if crash and crash.waits_at == step:
                manager.wait()
            if record and rank == 0:
                append(record, manager.stats())
    return first, training.digest()


class Stepper(Job):
    """A manager with snapshots, of a state whose every byte tells its step. It has no optimizer."""

    def __init__(self, directory, launcher=None, **options):
        if launcher:
            join_launcher(launcher)
        super().__init__(directory, **{"snapshot_every": 1, **options})

    def advance(self, *steps):
        for step in steps:
            self.state["progress"]["mark"] = step
            self.state["weights"].copy_(weights_of(step, len(self.state["weights"])))
            self.maybe_save(step)


def crash_after(rank, directory, launcher, steps, options=None):
    """Resume, take these steps, and die on all ranks."""
    job = Stepper(directory, launcher, **options or {})
    job.get()
    job.advance(*steps)
    die_together()


def die_together():
    dist.barrier()
    die()


def crashed(world, function, *arguments):
    outcomes = try_ranks(world, function, *arguments)
    assert [(each.error, each.status) for each in outcomes] == [(None, -signal.SIGKILL)] * world, outcomes[0].error


def append(path, value):
    with open(path, "a") as file:
        file.write(f"{value!r}\n")


def records(path):
    return list(map(eval, Path(path).read_text().splitlines()))


def join_launcher(pid):
    process.launcher = lambda: psutil.Process(pid)


class Launcher:
    def __init__(self):
        self._process = subprocess.Popen(["sleep", "600"])
        self.pid = self._process.pid
        self.name = client.keeper_name(ProcessId.of(self.pid))

    def keeper(self):
        return next(iter(keepers_of(self.pid)), None)

    def end(self):
        """And wait for its keeper."""
        keepers = keepers_of(self.pid)
        self._process.kill()
        self._process.wait()
        assert not running(keepers)

    def lose_memory(self):
        for keeper in keepers_of(self.pid):
            with suppress(psutil.NoSuchProcess):
                keeper.kill()
            assert not running([keeper])


def keepers_of(owner):
    """A keeper's last argument is the pid of the process whose life it shares."""
    commands = ((each, each.info["cmdline"] or [""]) for each in psutil.process_iter(["cmdline"]))
    return [each for each, command in commands if command[-1] == str(owner) and "keeper.server" in "".join(command)]


def slot_bytes(pid):
    """The memory of each slot that a process holds."""
    slots = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # another thread has closed it since the listing
            status = path.stat()
            if "distckpt-slot" in os.readlink(path):
                slots[status.st_ino] = status.st_blocks * 512
    return list(slots.values())


def written(directory):
    """The steps of the snapshots in a run folder."""
    return sorted(int(path.name.split("-")[1]) for path in Path(directory, SNAPSHOTS).glob("snapshot-*"))
