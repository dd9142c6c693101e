"""The job that is killed: a GPT under DDP, which prints a line for each completed step and never ends."""

import itertools
import os
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import distckpt
from launch.model import GPT, SIZES

folder, size, every = sys.argv[1:]
dist.init_process_group("gloo")
model = DistributedDataParallel(GPT(SIZES[size]))
optimizer = torch.optim.AdamW(model.parameters())
with distckpt.CheckpointManager(folder, {"model": model, "optimizer": optimizer}, keep=2, every=int(every)) as manager:
    for step in itertools.count(manager.resume() + 1):
        tokens = torch.randint(SIZES[size].vocabulary, (4, SIZES[size].context + 1))
        F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        os.write(1, f"completed {dist.get_rank()} {os.getpid()} {step} {time.monotonic()}\n".encode())
        manager.maybe_save(step)
