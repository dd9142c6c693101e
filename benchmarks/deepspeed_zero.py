"""DeepSpeed's own checkpoints beside distckpt's: GPT-2 in bfloat16 under ZeRO-2 and ZeRO-3, on two ranks on the CPU.

.tools/deepspeed/bin/python -m benchmarks.deepspeed_zero --json deepspeed.json

It starts the ranks itself, anew for each resume, since some of the jobs go on with one rank.
"""

import argparse
import json
import logging
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# DeepSpeed chooses its accelerator, and what to compile, when it is imported.
os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1", GLOO_SOCKET_IFNAME="lo")

import deepspeed
import torch
import torch.distributed as dist
import transformers
from deepspeed.checkpoint import ds_to_universal

from benchmarks.meters import Memory, evict, start_together
from distckpt import CheckpointManager, list_checkpoints
from distckpt.integrations.deepspeed import state_of

CPU = torch.device("cpu")
WORLD = 2
MB = 10**6
TARGETS = {"stall": 0.2, "resume": 1.0}  # the most that distckpt may take, as a share of DeepSpeed's time
MEMORY_ALLOWANCE = 64 * MB  # beyond a rank's share of the state
TINY = {"n_layer": 1, "n_head": 2, "n_embd": 16, "n_positions": 16, "vocab_size": 64}
TOKENS = torch.arange(8).unsqueeze(0)

Figures = dict[str, dict[str, list[float]]]  # by figure and contender


@dataclass(frozen=True)
class Job:
    model: torch.nn.Module  # untrained; each forked rank has a copy
    stage: int
    root: Path

    def engine(self, **more: Any) -> Any:
        config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}
        config["zero_optimization"] = {"stage": self.stage, "reduce_bucket_size": 10**7, "allgather_bucket_size": 10**7}
        optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        return deepspeed.initialize(model=self.model, optimizer=optimizer, config=config | more)[0]

    def state_bytes(self) -> int:
        """The master weights and Adam's two moments."""
        return 12 * sum(parameter.numel() for parameter in self.model.parameters())


def on_ranks(world: int, function: Callable[..., Any], job: Job, *args: Any) -> Any:
    """What `function(job, *args)` returns on rank 0 of a new job."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = world, Path(folder), function, job, args
        torch.multiprocessing.start_processes(_rank_main, arguments, world, start_method="fork")
        return json.loads(Path(folder, "result").read_text())


def _rank_main(rank: int, world: int, folder: Path, function: Callable[..., Any], job: Job, args: Any) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=world)
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
        result = function(job, *args)
    if rank == 0:
        Path(folder, "result").write_text(json.dumps(result))
    dist.barrier()


def highest(value: float) -> float:
    dist.all_reduce(values := torch.tensor(value, dtype=torch.float64), dist.ReduceOp.MAX)
    return values.item()


def timed(action: Callable[..., Any], *args: Any) -> float:
    """Training goes on when the last rank does."""
    start = start_together(CPU)
    action(*args)
    return highest(time.perf_counter() - start)


def train(engine: Any) -> None:
    tokens = TOKENS + dist.get_rank() + engine.global_steps % 8
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()


def digest(engine: Any) -> list[float]:
    """The sums of the bits of the master weights and of each moment, which no cut changes, and the model's loss."""
    sums = torch.zeros(3, dtype=torch.int64)
    for master, state in engine.optimizer.optimizer.state.items():
        for index, flat in enumerate((master.detach(), state["exp_avg"], state["exp_avg_sq"])):
            sums[index] += sum(part.sum() for part in flat.view(torch.int32).split(1 << 20))
    dist.all_reduce(sums)
    engine.eval()
    with torch.no_grad():
        return [*sums.tolist(), engine(TOKENS, labels=TOKENS).loss.item(), engine.global_steps]


def measure_saves(job: Job, saves: int) -> tuple[Figures, list[float]]:
    """Both save the same steps, each with the machine to itself. Also returns the digest of the last."""
    share = job.state_bytes() // WORLD
    train(engine := job.engine())
    memory = Memory(CPU)
    manager = CheckpointManager(job.root / "distckpt", state_of(engine), keep=1)
    manager.save(engine.global_steps).result()  # the first save takes the memory that the others use
    extra = {"distckpt": memory.extra("save", 0)["save_memory"], "deepspeed": []}
    stalls: dict[str, list[float]] = {"deepspeed": [], "distckpt": []}
    for _ in range(saves):
        train(engine)
        stalls["distckpt"].append(timed(manager.save, engine.global_steps))
        manager.wait()
        if dist.get_rank() == 0:
            shutil.rmtree(job.root / "deepspeed", ignore_errors=True)
        (memory := Memory(CPU)).warm(share)
        stalls["deepspeed"].append(timed(engine.save_checkpoint, job.root / "deepspeed"))
        extra["deepspeed"] += memory.extra("save", 0)["save_memory"]
        os.sync()  # DeepSpeed leaves its writes to the kernel, which must not slow the next contender
    manager.close()
    return {"stall": stalls, "memory": {name: [highest(max(each))] for name, each in extra.items()}}, digest(engine)


def measure_resume(job: Job, way: str, expected: list[float]) -> float:
    """From a cold page cache. Making the manager is part of the time."""
    engine = job.engine(checkpoint={"load_universal": way == "universal"})
    size, managers = 2 * job.state_bytes() // dist.get_world_size(), []

    def resume() -> None:
        if way in ("deepspeed", "universal"):
            engine.load_checkpoint(job.root / "deepspeed")
        elif way == "distckpt":
            managers.append(CheckpointManager(job.root / "distckpt", state_of(engine)))
            managers[0].resume()
        else:
            managers.append(CheckpointManager(job.root / "new", state_of(engine)))
            managers[0].load(job.root / "deepspeed")

    evict(str(job.root))
    Memory(CPU).warm(size)
    seconds = timed(resume)
    for manager in managers:
        manager.close()
    if (found := digest(engine)) != expected:
        raise RuntimeError(f"the resume by {way} gave the digest {found}, and the saved state has {expected}")
    return seconds


def measure_conversion(job: Job) -> float:
    """DeepSpeed's script, with its default numbers of workers, less the time that it takes to import."""
    multiprocessing.set_start_method("fork", force=True)
    folder = job.root / "deepspeed"
    tag = folder / (folder / "latest").read_text()
    sys.argv[1:] = ["--input_folder", str(tag), "--output_folder", f"{tag}_universal", "--inject_missing_state"]
    evict(str(job.root))
    with open(os.devnull, "w") as nowhere, redirect_stderr(nowhere):
        return timed(ds_to_universal.main, ds_to_universal.parse_arguments())


def measure(job: Job, args: argparse.Namespace) -> Figures:
    figures, expected = on_ranks(WORLD, measure_saves, job, args.saves)
    figures["memory"]["share"] = [list_checkpoints(job.root / "distckpt")[-1].nbytes / WORLD]
    figures["resume"] = {"deepspeed": [], "distckpt": []}
    for _ in range(args.resumes):
        for way, seconds in figures["resume"].items():
            seconds.append(on_ranks(WORLD, measure_resume, job, way, expected))
    figures["one rank"] = {way: [on_ranks(1, measure_resume, job, way, expected)] for way in ("distckpt", "takeover")}
    figures["one rank"]["conversion"] = [on_ranks(1, measure_conversion, job)]
    figures["one rank"]["universal"] = [on_ranks(1, measure_resume, job, "universal", expected)]
    return figures


def rows_of(figures: Figures) -> list[list[str]]:
    median = {name: {way: statistics.median(each) for way, each in ways.items()} for name, ways in figures.items()}

    def times(label: str, theirs: float, ours: float, target: float | None = None) -> list[str]:
        goal = f"at most {target}: {verdict(ours <= target * theirs)}" if target else ""
        return [label, f"{theirs:.3f} s", f"{ours:.3f} s", f"{ours / theirs:.3f}", goal]

    rows = [times(name, median[name]["deepspeed"], median[name]["distckpt"], most) for name, most in TARGETS.items()]
    alone, memory = median["one rank"], median["memory"]
    converted = alone["conversion"] + alone["universal"]
    rows.append(times("resume on one rank, with DeepSpeed's conversion", converted, alone["distckpt"]))
    rows.append(times("the same, both from DeepSpeed's folder", converted, alone["takeover"]))
    is_met = memory["distckpt"] <= memory["share"] + MEMORY_ALLOWANCE
    goal = f"a share ({memory['share'] / MB:.0f} MB) + {MEMORY_ALLOWANCE // MB} MB: {verdict(is_met)}"
    sizes = [f"{memory[name] / MB:.0f} MB" for name in ("deepspeed", "distckpt")]
    return [*rows, ["extra memory of a rank", *sizes, "", goal]]


def verdict(is_met: bool) -> str:
    return "met" if is_met else "missed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stages", type=int, nargs="+", choices=(1, 2, 3), default=(2, 3))
    parser.add_argument("--saves", type=int, default=3)
    parser.add_argument("--resumes", type=int, default=2)
    parser.add_argument("--tiny", action="store_true", help="a model of a few kilobytes, to see that all of it runs")
    parser.add_argument("--folder", type=Path, help="where checkpoints go meanwhile; by default a temporary folder")
    parser.add_argument("--json", type=Path, help="write the report here")
    args = parser.parse_args()
    if min(args.saves, args.resumes) < 1:
        parser.error("--saves and --resumes must be at least 1")

    warnings.simplefilter("ignore", FutureWarning)  # DeepSpeed's use of torch would break up the table
    transformers.logging.set_verbosity_error()
    deepspeed.utils.logger.setLevel(logging.ERROR)
    logging.getLogger("distckpt").setLevel(logging.WARNING)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles an all-reduce of its own
    torch.set_num_threads(1)  # as torchrun would, and a fork is not safe once there is a pool of threads
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**TINY if args.tiny else {})).bfloat16()
    report = {"parameters": model.num_parameters(), "ranks": WORLD, "cores": os.cpu_count()}
    report["deepspeed"] = deepspeed.__version__
    print("| ZeRO | Median | DeepSpeed | distckpt | Ratio | Target |\n|---|---|---|---|---|---|", flush=True)
    for stage in args.stages:
        with tempfile.TemporaryDirectory(dir=args.folder, prefix="deepspeed-") as root:
            report[f"zero{stage}"] = figures = measure(Job(model, stage, Path(root)), args)
        for row in rows_of(figures):
            print(f"| {stage} | {' | '.join(row)} |", flush=True)
        if args.json:
            args.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
