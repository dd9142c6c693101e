"""Hugging Face's Trainer with and without distckpt: how long a save stalls training, and how long a resume takes.

torchrun --standalone --nproc-per-node 2 -m -- benchmarks.trainer --json trainer.json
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
import transformers

from benchmarks.meters import evict
from distckpt import list_checkpoints
from distckpt.integrations.transformers import Trainer

CONTENDERS = {"stock": transformers.Trainer, "distckpt": Trainer}
TARGETS = {"stall": 0.1, "resume": 1.0}  # the most that distckpt may take, as a share of the stock Trainer's time
CONTEXT = 32


class Clock(transformers.TrainerCallback):
    """When each step began and ended. A save lies between the end of one and the beginning of the next."""

    def __init__(self) -> None:
        self.began: dict[int, float] = {}
        self.ended: dict[int, float] = {}

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.began[state.global_step + 1] = self._now()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.ended[state.global_step] = self._now()
        if state.global_step == state.max_steps:
            control.should_save = False  # no step follows, so there is no stall to measure

    def _now(self) -> float:
        if torch.cuda.is_available():
            torch.cuda.current_stream().synchronize()
        return time.perf_counter()


def build(contender: str, folder: Path, args: argparse.Namespace, clock: Clock) -> transformers.Trainer:
    gc.collect()
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
    rows = torch.randint(model.config.vocab_size, (1000, CONTEXT), generator=torch.Generator().manual_seed(0))
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=args.saves * args.every + 1,
        save_steps=args.every,
        save_total_limit=2,
        per_device_train_batch_size=1,
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = CONTENDERS[contender](model, arguments, train_dataset=data, callbacks=[clock])
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def slowest(seconds: list[float]) -> list[float]:
    """Training goes on when the last rank does."""
    of_ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(of_ranks, seconds)
    return [max(each) for each in zip(*of_ranks, strict=True)]


def weights(trainer: transformers.Trainer) -> list[float]:
    return [parameter.double().sum().item() for parameter in trainer.model.parameters()]


def measure_saves(contender: str, folder: Path, args: argparse.Namespace) -> tuple[list[float], list[float]]:
    """The stalls, and the weights that a resume must arrive at."""
    trainer = build(contender, folder, args, clock := Clock())
    trainer.train()
    if dist.get_rank() == 0:  # distckpt saves the last step as it closes, and a resume is to train that step
        for info in list_checkpoints(folder):
            if info.step == trainer.state.max_steps:
                shutil.rmtree(info.path)
    steps = range(args.every, args.saves * args.every + 1, args.every)
    return slowest([clock.began[step + 1] - clock.ended[step] for step in steps]), weights(trainer)


def measure_resume(contender: str, folder: Path, args: argparse.Namespace, expected: list[float]) -> float:
    """From `train` to the end of its first step, since the stock Trainer maps files and reads them as it goes."""
    trainer = build(contender, folder, args, clock := Clock())
    evict(str(folder))
    dist.barrier()
    start = time.perf_counter()
    trainer.train(resume_from_checkpoint=True)
    if len(clock.ended) != 1 or weights(trainer) != expected:
        raise RuntimeError(f"the {contender} Trainer did not resume to the weights of its uninterrupted run")
    return slowest([clock.ended[trainer.state.max_steps] - start])[0]


def measure(root: Path, args: argparse.Namespace) -> dict[str, dict[str, list[float]]]:
    seconds: dict[str, dict[str, list[float]]] = {"stall": {}, "resume": {name: [] for name in CONTENDERS}}
    expected = {}
    for name in CONTENDERS:
        seconds["stall"][name], expected[name] = measure_saves(name, root / name, args)
        os.sync()  # the stock Trainer leaves its writes to the kernel, which must not slow the next contender
    for _ in range(args.resumes):
        for name in CONTENDERS:
            seconds["resume"][name].append(measure_resume(name, root / name, args, expected[name]))
    return seconds


def report(seconds: dict[str, dict[str, list[float]]], args: argparse.Namespace) -> None:
    print("| Median | Stock Trainer | distckpt | Ratio | Target |\n|---|---|---|---|---|")
    ratios = {}
    for figure, values in seconds.items():
        stock, ours = (statistics.median(values[name]) for name in CONTENDERS)
        ratios[figure] = ratio = ours / stock
        verdict = "met" if ratio <= TARGETS[figure] else "missed"
        print(f"| {figure} | {stock:.3f} s | {ours:.3f} s | {ratio:.3f} | at most {TARGETS[figure]}: {verdict} |")
    if args.json:
        setup = {"model": args.model, "ranks": dist.get_world_size(), "cores": os.cpu_count()}
        setup |= {"every": args.every, "transformers": transformers.__version__}
        args.json.write_text(json.dumps({**setup, "seconds": seconds, "ratios": ratios}, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="its name on the Hub, or a folder")
    parser.add_argument("--saves", type=int, default=5)
    parser.add_argument("--every", type=int, default=4, help="steps between saves: enough for one to be written")
    parser.add_argument("--resumes", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="where checkpoints go meanwhile; by default a temporary folder")
    parser.add_argument("--json", type=Path, help="write the report here")
    args = parser.parse_args()
    if not dist.is_torchelastic_launched():
        parser.error("start it with torchrun")
    if min(args.saves, args.every - 1, args.resumes) < 1:
        parser.error("--saves and --resumes must be at least 1, and --every at least 2")

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    is_first = dist.get_rank() == 0
    root = [tempfile.mkdtemp(dir=args.folder, prefix="trainer-") if is_first else ""]
    dist.broadcast_object_list(root)
    try:
        seconds = measure(Path(root[0]), args)
    finally:
        if is_first:
            shutil.rmtree(root[0])
    if is_first:
        report(seconds, args)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
