"""Train a GPT on the bytes of a text. Stop it or kill it at any time: the same command continues bit for bit.

python launch/train.py
distckpt run --standalone --nproc-per-node 2 --max-restarts 3 launch/train.py --fsdp

It takes its GPT from model.py beside it. For one file to copy, see example.py.
"""

import argparse
import itertools
import logging
import os
import time
from datetime import timedelta
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from model import GPT, SIZES, digest
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import distckpt

log = logging.getLogger("train")


def steps_or_auto(text: str) -> int | str:
    return text if text == "auto" else int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--folder", default="checkpoints", help="where checkpoints go: a path or a URL")
    add("--steps", type=int, default=1000, help="train until this step")
    add("--every", type=int, default=100, help="steps between checkpoints")
    add("--snapshot-every", type=steps_or_auto, default=1, help="steps between snapshots in memory, auto, or 0: none")
    add("--keep", type=int, default=3, help="checkpoints to keep")
    add("--copies", type=int, help="disks that hold each file, where nodes have their own")
    add("--mirror", help="a second home for checkpoints, such as s3://bucket/run")
    add("--size", choices=SIZES, default="tiny", help="gpt2 has 124M parameters")
    add("--text", type=Path, help="a file to train on; by default Python's language reference")
    add("--batch-size", type=int, default=8, help="per rank")
    add("--workers", type=int, default=1, help="data loading processes per rank")
    add("--fsdp", action="store_true", help="shard with FSDP2 instead of replicating with DDP")
    add("--fused", action="store_true", help="use AdamW's fused kernel, which is faster")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--timeout", type=float, default=600, help="seconds to wait for a silent rank")
    add("--step-timeout", type=float, help="seconds without a step until the job ends; by default half of --timeout")
    add("--log-every", type=int, default=10, help="steps between lines of progress")
    args = parser.parse_args()
    if args.step_timeout is None:
        args.step_timeout = args.timeout / 2
    if args.fsdp and not dist.is_torchelastic_launched():
        parser.error("--fsdp needs torchrun")
    if args.text and not (args.text.is_file() and args.text.stat().st_size > SIZES[args.size].context):
        parser.error(f"--text must be a file of more than {SIZES[args.size].context} bytes")
    return args


def read_windows(path: Path | None, context: int) -> torch.Tensor:
    """Cut the text into rows of `context` bytes and the one that follows them."""
    text = path.read_bytes() if path else "\n".join(topics.values()).encode()
    return torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, context + 1, context)


def parallelize(model: GPT, fsdp: bool) -> torch.nn.Module:
    if fsdp:
        mesh = dist.device_mesh.init_device_mesh(model.head.weight.device.type, (dist.get_world_size(),))
        for block in model.blocks:
            fully_shard(block, mesh=mesh)
        return fully_shard(model, mesh=mesh)
    return DistributedDataParallel(model) if dist.is_initialized() else model


def report(save: distckpt.PendingSave) -> None:
    step, stats = save.result().step, save.stats
    log.info(
        "saved step %d: stall %.1f ms, durable after %.1f ms",
        step,
        stats.stall_seconds * 1e3,
        stats.total_seconds * 1e3,
    )


def train(args: argparse.Namespace, rank: int) -> None:
    torch.manual_seed(0)
    gpt = GPT(SIZES[args.size]).to(args.device)
    model = parallelize(gpt, args.fsdp)
    torch.manual_seed(1 + rank)  # the same weights everywhere, but each rank its own dropout
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=args.fused or None)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=50)
    windows = read_windows(args.text, gpt.config.context)
    loader = distckpt.ResumableLoader(windows, args.batch_size, num_workers=args.workers)

    began = time.perf_counter()
    with distckpt.CheckpointManager(
        args.folder,
        {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader},
        keep=args.keep,
        every=args.every,
        snapshot_every=args.snapshot_every or None,
        copies=args.copies,
        mirror=args.mirror,
        overlap=True,  # the weights change only in optimizer.step(), so their copy can run behind the next pass
        timeout=timedelta(seconds=args.timeout),
        step_timeout=timedelta(seconds=args.step_timeout),
    ) as manager:
        start = manager.resume()
        log.info("starting after step %d (resume took %.3f s)", start, time.perf_counter() - began)

        saves = []
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        # The steps come first in zip, so that no batch is taken after the last of them.
        for step, batch in zip(range(start + 1, args.steps + 1), batches, strict=False):
            tokens = batch.to(args.device).long()
            loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            if step % args.log_every == 0:
                log.info("step %d: epoch %d, loss %.4f", step, loader.epoch, loss.item())

            # After SIGTERM or a request to stop, maybe_save saves this step and raises distckpt.Preempted.
            if save := manager.maybe_save(step) if step < args.steps else manager.save(step, blocking=True):
                saves.append(save)
            while saves and saves[0].done():
                report(saves.pop(0))
    log.info("final weights %s", digest(gpt.state_dict()))


def main() -> None:
    args = parse_arguments()
    rank = int(os.environ.get("RANK", 0))
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO if rank == 0 else logging.WARNING)
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        # Bit for bit needs deterministic kernels. Without these two lines training is faster, and resumes as well.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if args.device == "cuda" else "gloo", timeout=timedelta(seconds=args.timeout))
    try:
        train(args, rank)
    except distckpt.Preempted as stop:
        log.info("stopped after step %d: %s", stop.step, stop.reason)
        raise
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
