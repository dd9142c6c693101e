"""Records what a script can see of how it was started. The first attempt fails, once all ranks are done."""

import atexit
import builtins
import importlib.util
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

from records import FOLDER, FORKED, RANK, RESTARTS, record

seen = {
    "globals": {name: type(value).__name__ for name, value in list(globals().items()) if name.startswith("__")},
    "names": [name for name in list(globals()) if not name.startswith("__")],
    "main": [__name__, __file__, __package__, __spec__ and __spec__.name, vars(sys.modules["__main__"]) is globals()],
    "arguments": [sys.argv, sys.orig_argv],
    "torch": ["torch" in sys.modules, importlib.util.find_spec("torch").origin, "torch" in sys.modules],
    "path": list(sys.path),
    "name": Path("/proc/self/comm").read_text(),
    "folder": os.getcwd(),
    "environment": dict(os.environ),
    "files": sorted(os.listdir("/proc/self/fd")),
    "unbuffered": sys.stdout.write_through,
    "leads": [os.getsid(0) == os.getpid(), os.getpgid(0) == os.getpid()],
    "handlers": {int(number): str(signal.getsignal(number)) for number in signal.valid_signals()},
    "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    "start method": multiprocessing.get_start_method(allow_none=True),
    "threads": [thread.name for thread in threading.enumerate()],
}
own = {"forked": FORKED, "parent": os.getppid()}

import numpy  # noqa: E402
import torch  # noqa: E402

own["random"] = [random.random(), numpy.random.rand(), torch.rand(1, dtype=torch.float64).item()]
seen["torch threads"] = torch.get_num_threads()
torch.manual_seed(1)
seen["seeded"] = torch.rand(2).tolist()
seen["batches"] = [batch.tolist() for batch in torch.utils.data.DataLoader(range(4), 2, num_workers=1)]
torch.optim.SGD([torch.ones(1, requires_grad=True)])
seen["builtins"] = [str(function) for function in (builtins.__import__, os.putenv, os.unsetenv)]
print(f"out of rank {RANK}")
print(f"error of rank {RANK}", file=sys.stderr)


def outlive_the_script():
    threading.main_thread().join()
    seen["ending"] = ["thread"]


def at_exit():
    seen["ending"].append("atexit")
    record(f"rank-{RANK}-{RESTARTS}", [seen, own])
    while len(list(FOLDER.glob(f"rank-*-{RESTARTS}.json"))) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.01)


threading.Thread(target=outlive_the_script).start()
atexit.register(at_exit)
sys.exit(RESTARTS == 0)
