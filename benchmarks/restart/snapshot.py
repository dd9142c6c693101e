"""One rank of a job that takes snapshots of GPT-2's training state, in turn with bare copies of its share."""

import ctypes
import json
import mmap
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks import meters
from benchmarks.cases import CASES
from benchmarks.states import State, build
from distckpt import CheckpointManager

CPU = torch.device("cpu")
SAMPLES = 15
SETTLE_SECONDS = 0.1  # for work that goes on after a call has returned


class BareCopy:
    """`memmove` of this rank's part of each tensor into memory that is reused, with no checksum."""

    def __init__(self, state: State) -> None:
        rank, world = dist.get_rank(), dist.get_world_size()
        self.parts = [tensor.view(-1).tensor_split(world)[rank] for tensor in state.tensors().values()]
        self.nbytes = sum(part.nbytes for part in self.parts)
        self.memory = mmap.mmap(-1, self.nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self.memory.madvise(mmap.MADV_HUGEPAGE)
        self()

    def __call__(self) -> None:
        address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        for part in self.parts:
            ctypes.memmove(address, part.data_ptr(), part.nbytes)
            address += part.nbytes


def time_after_a_step(state: State, action: Callable[[], object]) -> tuple[float, float]:
    """The CPU time of all of this rank's threads, and the time until `action` returned."""
    state.advance()
    state.optimizer.step()  # With no gradients it does nothing, but a snapshot waits for it.
    began, cpu = meters.start_together(CPU), time.process_time()
    action()
    stall = time.perf_counter() - began
    time.sleep(SETTLE_SECONDS)
    return time.process_time() - cpu, stall


def measure(folder: Path, tiny: bool) -> dict:
    state = build(CASES["gpt2"].tiny() if tiny else CASES["gpt2"], CPU, seed=1)
    state.fill_optimizer()
    copy = BareCopy(state)
    time_after_a_step(state, copy)
    memory, steps = meters.Memory(CPU), iter(range(1, sys.maxsize))
    figures: dict = {"share": copy.nbytes, "snapshot_cpu": [], "copy_cpu": [], "stall": []}
    entries = {"model": state.model, "optimizer": state.optimizer}
    with CheckpointManager(folder / "run", entries, snapshot_every=1) as manager:

        def snapshot() -> tuple[float, float]:
            return time_after_a_step(state, partial(manager.maybe_save, next(steps)))

        manager.resume()
        while manager.stats().get("snapshots", 0) < 3:  # until the slots are prepared, and each has been used
            snapshot()
        for _ in range(SAMPLES):
            cpu, stall = snapshot()
            figures["snapshot_cpu"].append(cpu)
            figures["stall"].append(stall)
            figures["copy_cpu"].append(time_after_a_step(state, copy)[0])
        (figures["memory"],) = memory.extra("peak", 0)["peak_memory"]
        manager.save(next(steps))
        for _ in range(3):  # with no pause, so that the save still holds its slot
            state.optimizer.step()
            manager.maybe_save(next(steps))
        manager.wait()
        (figures["memory_with_save"],) = memory.extra("peak", 0)["peak_memory"]
    return figures


if __name__ == "__main__":
    dist.init_process_group("gloo")
    home = Path(sys.argv[1])
    (home / f"rank-{dist.get_rank()}.json").write_text(json.dumps(measure(home, sys.argv[2] == "tiny")))
    dist.destroy_process_group()
