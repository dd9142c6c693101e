"""Dies and leaves a child behind, as a rank leaves its DataLoader's workers. It also lists where the job listens."""

import os
import signal
import time

import psutil
import torch
import torch.distributed as dist
from records import FOLDER, RESTARTS, record

import distckpt
from distckpt.processes import ProcessId

dist.init_process_group("gloo")
with distckpt.CheckpointManager(FOLDER / "run", {"model": torch.nn.Linear(1, 1)}):
    launcher = psutil.Process().parent()
    links = [link for each in (launcher, *launcher.children()) for link in each.net_connections()]
    record(f"listening-{RESTARTS}", [link.laddr.ip for link in links if link.status == psutil.CONN_LISTEN])
if RESTARTS == 0:
    if (child := os.fork()) == 0:
        os.setpgrp()
        time.sleep(120)
        os._exit(0)
    (FOLDER / "child").write_text(str(child))
    os.kill(os.getpid(), signal.SIGKILL)
record("child runs", ProcessId.of(int((FOLDER / "child").read_text())).is_running())
dist.destroy_process_group()
