"""The job that is killed: a GPT under DDP, which prints a line for each completed step and never ends.

A step's data and dropout depend only on its number, so every contender must give the same loss at the same step.
"""

import itertools
import json
import os
import sys
import time
from importlib import import_module

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

from launch.model import GPT, SIZES

BATCH = 4  # sequences for each rank


def main(saver_name: str, folder: str, size: str, interval: int, compiled: bool) -> None:
    dist.init_process_group("gloo")
    rank, config = dist.get_rank(), SIZES[size]
    torch.manual_seed(0)
    model = DistributedDataParallel(GPT(config), gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    # Each contender imports only its own library, since imports are part of a restart.
    saver = import_module(f"benchmarks.goodput.savers.{saver_name}").Saver(folder, model, optimizer, interval)
    forward = torch.compile(model) if compiled else model
    with saver:
        saved = False
        for step in itertools.count(saver.resume() + 1):
            writing = saver.is_writing()
            torch.default_generator.manual_seed(step * dist.get_world_size() + rank)
            tokens = torch.randint(config.vocabulary, (BATCH, config.context + 1))
            loss = F.cross_entropy(forward(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            fields = [rank, os.getpid(), step, time.monotonic(), loss.item(), saved, writing]
            os.write(1, f"completed {json.dumps(fields)}\n".encode())
            saved = saver.after_step(step)


if __name__ == "__main__":
    main(*sys.argv[1:4], int(sys.argv[4]), sys.argv[5] == "compiled")
