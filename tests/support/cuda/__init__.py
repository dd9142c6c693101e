"""Run a test's ranks with a `cuda` device: a real GPU where there is one, and otherwise a stand-in.

The stand-in gives a CPU-only torch two devices for which `is_cuda` is true. Their memory is the host's and their
kernels are the CPU's, but it keeps CUDA's rules: kernels and copies are queued on streams and run only when something
waits for them, freed memory is overwritten, memory has a limit, and each device has its own generator. It counts
kernels, transfers and synchronizations. Autograd, DDP, DTensors and FSDP2 work on it, with collectives over gloo.

It shows branches, placement, missing waits and memory use. It shows nothing about the driver, NCCL, CUDA graphs or
time, and knows only a few of the dtypes that CUDA's kernels lack.
"""

import pytest
import torch

from tests.support.cuda import build, device
from tests.support.cuda.device import counted, memory_limit
from tests.support.ranks import run_ranks, try_ranks

__all__ = ["counted", "memory_limit", "needs_stand_in", "run_on_cuda", "try_on_cuda"]

needs_stand_in = pytest.mark.skipif(build.obstacle() is not None, reason=build.obstacle() or "")


def run_on_cuda(world, function, *args):
    """`run_ranks`, with a `cuda` device in each rank. Skips the test where there can be none."""
    return run_ranks(world, _main, _stand_in(), function, args)


def try_on_cuda(world, function, *args):
    """The same for `try_ranks`."""
    return try_ranks(world, _main, _stand_in(), function, args)


def _stand_in():
    if torch.cuda.device_count():
        return None
    if reason := build.obstacle():
        pytest.skip(f"there is no GPU, and {reason}")
    return build.library()


def _main(rank, stand_in, function, args):
    if stand_in:
        device.install(stand_in)
    return function(rank, *args)
