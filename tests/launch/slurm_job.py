"""A job for test_slurm.py: FOLDER [SECONDS TO ITS DEADLINE]. Rank 1 dies if it finds the file `die` in FOLDER."""

import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import distckpt

folder = Path(sys.argv[1])
deadline = timedelta(seconds=float(sys.argv[2])) if sys.argv[2:] else None
dist.init_process_group("gloo")
rank = dist.get_rank()


def say(text):
    if rank == 0:
        print(text, flush=True)


say(f"ends at {os.environ['SLURM_JOB_END_TIME']}")
state = {"total": torch.zeros(1)}
try:
    with distckpt.CheckpointManager(folder / "run", state, every=10**9, deadline=deadline) as manager:
        step = manager.resume()
        say(f"resumed step {step}")
        while True:
            step += 1
            dist.all_reduce(ones := torch.ones(1))
            state["total"] += ones
            manager.maybe_save(step)
            if step % 5 == 0:
                say(f"reached step {step}")
            if rank == 1 and (folder / "die").exists():
                (folder / "die").unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.05)
except distckpt.Preempted as stop:
    say(f"stopped after step {stop.step}: {stop.reason}")
    raise
