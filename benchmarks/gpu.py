"""The stalls of GPT-2's training state on one GPU, against a bare copy: `python -m benchmarks.gpu`.

It needs no peer and no NCCL. Without a GPU it rehearses with a tiny state on the stand-in, whose times mean nothing.
"""

import logging
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch

from benchmarks.cases import CASES
from benchmarks.states import State, build
from distckpt import CheckpointManager
from distckpt.check import check
from tests.support.cuda import run_on_cuda

SAMPLES = 4
WAYS = {
    "save": {"every": 1},
    "save with overlap": {"every": 1, "overlap": True},
    "snapshot": {"snapshot_every": 1},
    "snapshot with overlap": {"snapshot_every": 1, "overlap": True},
}


def seconds_of(function: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def bare_copy(state: State) -> float:
    sources = list(state.tensors().values())
    targets = [torch.empty(source.shape, pin_memory=True) for source in sources]

    def copy() -> None:
        torch._foreach_copy_(targets, sources, non_blocking=True)
        torch.cuda.synchronize()

    return median(seconds_of(copy) for _ in range(SAMPLES))


def one_way(state: State, folder: Path, options: dict) -> dict[str, float]:
    """Medians of the steady calls, in seconds, and then a resume that must give the saved values."""
    entries, flag = {"model": state.model, "optimizer": state.optimizer}, torch.ones((), device=state.device)
    counter, samples, step = "snapshots" if "snapshot_every" in options else "saves", defaultdict(list), 0
    torch.cuda.reset_peak_memory_stats()
    with CheckpointManager(folder, entries, keep=1, **options) as manager:
        state.optimizer.step()  # it has no gradients, so it only runs the hooks
        while manager.stats().get(counter, 0) < SAMPLES + 2:
            if (step := step + 1) > 1000:
                raise RuntimeError(f"it takes no {counter}")
            state.advance()
            torch.cuda.synchronize()
            samples["stall"].append(seconds_of(manager.maybe_save, step))
            time.sleep(0.005)  # so that the copies behind training have begun
            samples["an .item() after it"].append(seconds_of(flag.item))
            samples["the next step's wait"].append(seconds_of(state.optimizer.step))
            manager.wait()
    figures = {"longest stall": max(samples["stall"])}
    figures |= {name: median(values[-SAMPLES:]) for name, values in samples.items()}
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    expected = state.digest()
    state.advance()
    with CheckpointManager(folder, entries) as manager:
        figures["resume"] = seconds_of(manager.resume)
    if state.digest() != expected:
        raise RuntimeError("the resume gave other values")
    return {name: 1000 * seconds for name, seconds in figures.items()} | {"device memory (MB)": extra / 1e6}


def round_trip(rank: int, folder: Path) -> None:
    for finding in check(folder / "check").findings["gpus"]:
        print(f"distckpt check, {finding.name}: {finding.status}: {finding.text}", flush=True)
        assert finding.status == "ok"


def measure(rank: int, folder: Path, tiny: bool) -> None:
    logging.getLogger("distckpt").setLevel(logging.WARNING)
    case = replace(CASES["gpt2"], layout="plain")
    state = build(case.tiny() if tiny else case, torch.device("cuda"), seed=0)
    state.fill_optimizer()
    print(f"{state.nbytes() / 1e6:.0f} MB, of which a bare copy takes {1000 * bare_copy(state):.1f} ms", flush=True)
    for way, options in WAYS.items():
        figures = one_way(state, folder / way, options)
        print(f"{way}, in ms:", ", ".join(f"{name} {value:.1f}" for name, value in figures.items()), flush=True)


if __name__ == "__main__":
    rehearsal = not torch.cuda.device_count()
    print("No GPU: a rehearsal on the stand-in" if rehearsal else torch.cuda.get_device_name(), flush=True)
    with tempfile.TemporaryDirectory() as name:
        run_on_cuda(1, round_trip, Path(name))
        run_on_cuda(1, measure, Path(name), rehearsal)
