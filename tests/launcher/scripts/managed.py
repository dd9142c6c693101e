"""Trains with a manager, until a deadline that is given in seconds from now, or until the test leaves `finish`."""

import os
import sys
import time
from datetime import datetime, timedelta

import torch
import torch.distributed as dist
from records import FOLDER, RANK, record

import distckpt
from distckpt.checkpointer.process import launcher

if (child := os.fork()) == 0:  # as a DataLoader's worker would
    os._exit(launcher().pid != int(os.environ["DISTCKPT_LAUNCHER_PID"]))
assert os.waitpid(child, 0)[1] == 0
attempt = (FOLDER / "attempt").read_text()
dist.init_process_group("gloo")
deadline = datetime.now() + timedelta(seconds=float(sys.argv[1]))
finish = torch.zeros(1)
state = {"model": torch.nn.Linear(2, 2)}
with distckpt.CheckpointManager(FOLDER / "run", state, deadline=deadline, step_timeout=timedelta(seconds=3)) as manager:
    step = first = manager.resume()
    while not finish:
        time.sleep(0.05)
        finish += (FOLDER / "finish").exists()
        dist.all_reduce(finish)
        step += 1
        manager.maybe_save(step)
        if step == first + 3:
            record(f"{attempt}-{RANK}", {"pid": os.getpid(), "port": os.environ["MASTER_PORT"]})
dist.destroy_process_group()
