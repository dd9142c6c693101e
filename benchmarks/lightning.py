"""GPT-2 under Lightning with FSDP2: how long a save stalls training, with `ModelCheckpoint` and with distckpt.

torchrun --standalone --nproc-per-node 2 -m -- benchmarks.lightning --json lightning.json
"""

import argparse
import gc
import json
import logging
import os
import shutil
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

from distckpt import list_checkpoints
from distckpt.integrations.lightning import DistckptCheckpoint

CONTENDERS = {
    "ModelCheckpoint": lambda folder, every: ModelCheckpoint(folder, every_n_train_steps=every),
    "distckpt": lambda folder, every: DistckptCheckpoint(folder, every=every, keep=2),
}
TARGET = 0.2  # the most that distckpt may stall, as a share of ModelCheckpoint's stall
CONTEXT = 16
TINY = {"n_layer": 2, "n_embd": 32, "n_head": 2, "vocab_size": 128, "bos_token_id": 0, "eos_token_id": 0}


class Language(pl.LightningModule):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        self.model = GPT2LMHeadModel(config)

    def configure_model(self) -> None:
        for part in (*self.model.transformer.h, self.model):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def training_step(self, tokens: torch.Tensor, _: int) -> torch.Tensor:
        return self.model(tokens, labels=tokens, use_cache=False).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-4)


class Clock(pl.Callback):
    """When each step began and ended. Both contenders save between the end of one and the beginning of the next."""

    def __init__(self) -> None:
        self.began: dict[int, float] = {}
        self.ended: dict[int, float] = {}

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any) -> None:
        self.began[trainer.global_step + 1] = self._now(trainer)

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        self.ended[trainer.global_step] = self._now(trainer)

    def _now(self, trainer: pl.Trainer) -> float:
        """Once every rank is there: training goes on when the last does."""
        if torch.cuda.is_available():
            torch.cuda.current_stream().synchronize()
        trainer.strategy.barrier()
        return time.perf_counter()


def measure(contender: str, folder: Path, args: argparse.Namespace) -> tuple[list[float], list[float]]:
    """The stalls, and sums of this rank's weights at the end."""
    gc.collect()
    torch.manual_seed(0)
    config, world = GPT2Config(**TINY if args.tiny else {}), dist.get_world_size()
    module, clock = Language(config), Clock()
    steps = range(args.every, args.saves * args.every + 1, args.every)
    trainer = pl.Trainer(
        strategy=ModelParallelStrategy(data_parallel_size=world, tensor_parallel_size=1),
        devices=world,
        max_steps=steps[-1] + 1,
        callbacks=[clock, CONTENDERS[contender](folder, args.every)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, DataLoader(torch.randint(config.vocab_size, (1000, CONTEXT))))
    is_saved = any(folder.glob(f"*step={steps[-1]}.ckpt")) or steps[-1] in [i.step for i in list_checkpoints(folder)]
    if not is_saved:
        raise RuntimeError(f"{contender} did not save step {steps[-1]}")
    weights = [parameter.to_local().double().sum().item() for parameter in module.parameters()]
    return [clock.began[step + 1] - clock.ended[step] for step in steps], weights


def measure_all(root: Path, args: argparse.Namespace) -> dict[str, list[float]]:
    stalls, weights = {}, {}
    for name in CONTENDERS:
        stalls[name], weights[name] = measure(name, root / name, args)
        os.sync()  # what one contender has left to the kernel must not slow the next
    if not torch.cuda.is_available() and weights["distckpt"] != weights["ModelCheckpoint"]:
        raise RuntimeError("the two runs ended with different weights")
    return stalls


def report(stalls: dict[str, list[float]], args: argparse.Namespace) -> None:
    stock, ours = (statistics.median(stalls[name]) for name in CONTENDERS)
    ratio = ours / stock
    verdict = "met" if ratio <= TARGET else "missed"
    print("| Median | ModelCheckpoint | distckpt | Ratio | Target |\n|---|---|---|---|---|")
    print(f"| stall | {stock:.3f} s | {ours:.3f} s | {ratio:.3f} | at most {TARGET}: {verdict} |")
    if args.json:
        setup = {"model": "tiny" if args.tiny else "gpt2", "ranks": dist.get_world_size(), "cores": os.cpu_count()}
        setup |= {"every": args.every, "lightning": pl.__version__}
        figures = {"seconds": {"stall": stalls}, "ratios": {"stall": ratio}}
        args.json.write_text(json.dumps(setup | figures, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a toy model, only to see that the benchmark runs")
    parser.add_argument("--saves", type=int, default=3)
    parser.add_argument("--every", type=int, default=2, help="steps between saves: enough for one to be written")
    parser.add_argument("--folder", type=Path, help="where checkpoints go meanwhile; by default a temporary folder")
    parser.add_argument("--json", type=Path, help="write the report here")
    args = parser.parse_args()
    if not dist.is_torchelastic_launched():
        parser.error("start it with torchrun")
    if min(args.saves, args.every - 1) < 1:
        parser.error("--saves must be at least 1, and --every at least 2")

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    is_first = dist.get_rank() == 0
    root = [tempfile.mkdtemp(dir=args.folder, prefix="lightning-") if is_first else ""]
    dist.broadcast_object_list(root)
    try:
        stalls = measure_all(Path(root[0]), args)
        dist.barrier()
    finally:
        if is_first:
            shutil.rmtree(root[0])
    if is_first:
        report(stalls, args)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
