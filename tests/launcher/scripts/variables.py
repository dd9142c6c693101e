"""Sets a variable that torch, or its compiler, reads when it is imported."""

import os
import sys

from records import RESTARTS, record

print("first lines")
os.environ["TORCH_NCCL_BLOCKING_WAIT"] = os.environ["CUDA_VISIBLE_DEVICES"] = "0"  # these are read later
if sys.argv[1] == "torch":
    os.environ["PYTORCH_JIT"] = "0"

import torch  # noqa: E402

os.environ["OMP_NUM_THREADS"] = "3"  # too late under any launcher
print("torch is imported")
if sys.argv[1] == "torch":
    record(f"attempt-{RESTARTS}", not torch.jit._state._enabled)
else:
    os.environ["TORCHDYNAMO_VERBOSE"] = "1"
    record(f"attempt-{RESTARTS}", torch._dynamo.config.verbose)
sys.exit(int(os.environ["TORCHELASTIC_MAX_RESTARTS"]) > RESTARTS)
