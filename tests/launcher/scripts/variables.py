"""Sets variables that torch, tqdm and the compiler read when they are imported. The argument says how they vary."""

import importlib.util
import os
import sys

from records import FORKED, RESTARTS, record

print("first lines")
importlib.util.find_spec("torch")  # as libraries do
threads = 1 + (sys.argv[1] == "varying" and RESTARTS > 0)
os.environ["TQDM_DISABLE"] = "1"
os.environ["PYTORCH_JIT"] = "0"
os.putenv("OMP_NUM_THREADS", str(threads))
os.environ["CUDA_VISIBLE_DEVICES"] = str(RESTARTS)  # read later

import torch  # noqa: E402
import tqdm  # noqa: E402

os.environ["TORCHDYNAMO_VERBOSE"] = "1"
held = [not torch.jit._state._enabled, tqdm.tqdm([]).disable, torch._dynamo.config.verbose]
record(f"attempt-{RESTARTS}", {"held": held, "forked": FORKED, "threads": torch.get_num_threads()})
sys.exit(int(os.environ["TORCHELASTIC_MAX_RESTARTS"]) > RESTARTS)
