"""All-reduces until the test leaves a file named `finish`. The test names each attempt by a file `attempt`."""

import os
import sys
import time

from records import FOLDER, RANK, record

forked = "torch" in sys.modules

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

attempt = (FOLDER / "attempt").read_text()
dist.init_process_group("gloo")
dist.barrier()
record(f"{attempt}-{RANK}", {"pid": os.getpid(), "forked": forked})
finish = torch.zeros(1)
while not finish:
    time.sleep(0.05)
    finish += (FOLDER / "finish").exists()
    dist.all_reduce(finish)
dist.destroy_process_group()
