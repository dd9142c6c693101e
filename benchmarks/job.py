"""Runs each measurement in fresh processes under torchrun's workers, so that none inherits another's memory."""

import json
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from datetime import timedelta

import torch
import torch._dynamo  # the first optimizer imports it; done here, the forks need not
import torch.distributed as dist

TIMEOUT = timedelta(minutes=10)


class Job:
    """The workers only share a store. They have no process group and never touch a GPU, so they are safe to fork."""

    def __init__(self, device: str) -> None:
        self.store, self.rank, self.world = next(dist.rendezvous("env://", timeout=TIMEOUT))
        self.device = device
        self.calls = 0

    def share(self, value: object = None) -> object:
        """Rank 0's value."""
        key = self._key()
        if self.rank == 0:
            self.store.set(key, json.dumps(value))
        return json.loads(self.store.get(key))

    def barrier(self) -> None:
        key = self._key()
        if self.store.add(key, 1) == self.world:
            self.store.set(f"{key}/open", "")
        self.store.wait([f"{key}/open"])

    def run(self, measure: Callable, trial: object, *arguments: object, world: int | None = None) -> dict[str, list]:
        """Run `measure` on the first `world` ranks. Each sample is the worst rank's; CPU seconds are added up."""
        key, world = self._key(), world or self.world
        if self.rank < world:
            context = multiprocessing.get_context("fork" if self.device == "cpu" else "spawn")
            child = context.Process(target=_child, args=(key, self.rank, world, self.device, measure, trial, arguments))
            child.start()
            child.join()
            if child.exitcode:
                sys.exit(f"{measure.__name__} failed on rank {self.rank} with status {child.exitcode}: {trial}")
        self.barrier()
        ranks = [json.loads(self.store.get(f"{key}/figures/{rank}")) for rank in range(world)]
        return {
            name: list(map(sum if name.endswith("cpu") else max, zip(*(rank[name] for rank in ranks), strict=True)))
            for name in ranks[0]
        }

    def _key(self) -> str:
        self.calls += 1
        return f"benchmark/{self.calls}"


def _child(key: str, rank: int, world: int, kind: str, measure: Callable, trial: object, arguments: tuple) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=TIMEOUT)
    device, backend = torch.device("cpu"), "gloo"
    if kind == "cuda":
        device, backend = torch.device("cuda", int(os.environ["LOCAL_RANK"])), "cpu:gloo,cuda:nccl"
        torch.cuda.set_device(device)
    dist.init_process_group(backend, store=dist.PrefixStore(key, store), rank=rank, world_size=world, timeout=TIMEOUT)
    figures = json.dumps(measure(trial, device, *arguments))
    dist.all_reduce(torch.zeros(1))
    store.set(f"{key}/figures/{rank}", figures)
    store.get(f"{key}/figures/{rank}")  # `set` does not wait for the server
    dist.destroy_process_group()
