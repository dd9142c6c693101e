"""torchtitan's trainer with its own asynchronous checkpointer and with distckpt: how long a save stalls training.

scripts/setup-framework torchtitan
.tools/torchtitan/bin/python -m torch.distributed.run --standalone --nproc-per-node 2 -m -- benchmarks.titan

Each save begins once the one before is durable, so a stall includes no wait for the disk.
"""

import argparse
import gc
import json
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.titan_setup import llama_config, make_assets

# isort: split
import torchtitan
from torchtitan.components.checkpointer import CheckpointManager as DcpManager

from distckpt import list_checkpoints
from distckpt.integrations.torchtitan import CheckpointManager

CONTENDERS = {"torchtitan async": (DcpManager, "async"), "distckpt": (CheckpointManager, "async")}
if torch.cuda.is_available():
    CONTENDERS["torchtitan pinned"] = DcpManager, "async_with_pinned_mem"
SIZES = {"full": {"dim": 768, "layers": 4, "vocabulary": 8192}, "tiny": {"dim": 32, "layers": 2}}


class Clock:
    """Stands between the trainer and its checkpointer, and adds up the time that each save takes from the loop."""

    def __init__(self, checkpointer: Any, every: int) -> None:
        self.stalls: list[float] = []
        self.load, self.close = checkpointer.load, checkpointer.close
        self._checkpointer, self._every = checkpointer, every

    def save(self, step: int, last_step: bool) -> None:
        if step % self._every == 0 or last_step:
            self._checkpointer.maybe_wait_for_saving()
            dist.barrier()
        if last_step:  # no step follows, so there is no stall to measure
            return
        start = self._now()
        if self._checkpointer.save(step):
            self.stalls.append(0.0)
        self._count_since(start)

    def maybe_wait_for_staging(self) -> None:
        start = self._now()
        self._checkpointer.maybe_wait_for_staging()
        self._count_since(start)

    def _count_since(self, start: float) -> None:
        if self.stalls:
            self.stalls[-1] += self._now() - start

    def _now(self) -> float:
        if torch.cuda.is_available():
            torch.cuda.current_stream().synchronize()
        return time.perf_counter()


def slowest(seconds: list[float]) -> list[float]:
    """Training goes on when the last rank does."""
    of_ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(of_ranks, seconds)
    return [max(each) for each in zip(*of_ranks, strict=True)]


def measure_saves(contender: str, root: Path, args: argparse.Namespace) -> tuple[list[float], list[float]]:
    """The stalls, and the weights at the end."""
    gc.collect()
    manager, mode = CONTENDERS[contender]
    config = llama_config(root / "assets", **SIZES[args.size])
    config.dump_folder, config.training.steps = str(root / contender), args.saves * args.every + 1
    config.checkpoint = manager.Config(enable=True, interval=args.every, keep_latest_k=2, async_mode=mode)
    trainer = config.build()
    trainer.checkpointer = clock = Clock(trainer.checkpointer, args.every)
    trainer.train()
    trainer.close()
    if len(clock.stalls) != args.saves:
        raise RuntimeError(f"{contender} saved {len(clock.stalls)} times, not {args.saves}")
    return slowest(clock.stalls), [
        each.to_local().double().sum().item() for each in trainer.model_parts[0].parameters()
    ]


def measure(root: Path, args: argparse.Namespace) -> dict[str, list[float]]:
    stalls, weights = {}, {}
    for name in CONTENDERS:
        stalls[name], weights[name] = measure_saves(name, root, args)
        os.sync()  # one contender's writes must not slow the next
    if not torch.cuda.is_available() and weights["distckpt"] != weights["torchtitan async"]:
        raise RuntimeError("the two runs ended with different weights")
    return stalls


def report(stalls: dict[str, list[float]], nbytes: int, args: argparse.Namespace) -> None:
    medians = {name: statistics.median(values) for name, values in stalls.items()}
    ratios = {name: median / medians["torchtitan async"] for name, median in medians.items()}
    print(f"Llama with FSDP2 on {dist.get_world_size()} ranks, {nbytes / 1e6:.1f} MB of state\n")
    print("| Checkpointer | First stall | Median stall | Ratio |\n|---|---|---|---|")
    for name, values in stalls.items():
        print(f"| {name} | {values[0]:.3f} s | {medians[name]:.3f} s | {ratios[name]:.3f} |")
    if args.json:
        setup = {"model": SIZES[args.size], "bytes": nbytes, "ranks": dist.get_world_size(), "cores": os.cpu_count()}
        setup |= {"every": args.every, "torchtitan": torchtitan.__version__}
        args.json.write_text(json.dumps({**setup, "seconds": {"stall": stalls}, "ratios": ratios}, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", dest="size", action="store_const", const="tiny", default="full", help="a rehearsal")
    parser.add_argument("--saves", type=int, default=5)
    parser.add_argument("--every", type=int, default=2, help="steps between saves")
    parser.add_argument("--folder", type=Path, help="where checkpoints go meanwhile; by default a temporary folder")
    parser.add_argument("--json", type=Path, help="write the report here")
    args = parser.parse_args()
    if not dist.is_torchelastic_launched() or os.environ["WORLD_SIZE"] == "1":
        parser.error("start it with torchrun, on two ranks or more")
    if min(args.saves, args.every - 1) < 1:
        parser.error("--saves must be at least 1, and --every at least 2")

    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    is_first = dist.get_rank() == 0
    root = [tempfile.mkdtemp(dir=args.folder, prefix="titan-") if is_first else ""]
    if is_first:
        make_assets(Path(root[0], "assets"))
    dist.broadcast_object_list(root)
    try:
        stalls = measure(Path(root[0]), args)
        if is_first:
            report(stalls, list_checkpoints(Path(root[0], "distckpt/checkpoint"))[-1].nbytes, args)
    finally:
        if is_first:
            shutil.rmtree(root[0])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
