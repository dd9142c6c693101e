"""All-reduces until the test leaves a file named `finish`. The test names each attempt by a file `attempt`."""

import os
import time

import torch
import torch.distributed as dist
from records import FOLDER, FORKED, RANK, record

attempt = (FOLDER / "attempt").read_text()
dist.init_process_group("gloo")
dist.barrier()
record(f"{attempt}-{RANK}", {"pid": os.getpid(), "forked": FORKED})
finish = torch.zeros(1)
while not finish:
    time.sleep(0.05)
    finish += (FOLDER / "finish").exists()
    dist.all_reduce(finish)
dist.destroy_process_group()
