"""A `Trainable` whose frozen base has every kind of parameter that its stored fingerprints treat differently.

`python -m tests.format.trainable FOLDER` saves it. fixtures/v1-trainable is what version 0.1.0 wrote.
"""

import math
import pathlib
import socket
import sys

import torch
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import distckpt
from tests.support.ranks import run_ranks

FIXTURE = pathlib.Path(__file__).parent / "fixtures" / "v1-trainable"
STEP = 3
SHAPES = {"scalar": (), "vector": (7,), "column": (5, 1), "matrix": (3, 6), "kernel": (2, 5, 3, 2)}
DTYPES = ["uint8", "int8", "float8_e4m3fn", "bfloat16", "float32", "int64", "float64", "complex64", "complex128"]


def scrambled(shape, dtype):
    """Bytes of all values, from no generator."""
    positions = torch.arange(math.prod(shape) * dtype.itemsize)
    return ((positions * positions // 7 + 151 * positions + 200) % 256).to(torch.uint8).view(dtype).reshape(shape)


def model(place=lambda name, tensor: tensor):
    base = {
        f"{kind}_{dtype}": scrambled(shape, getattr(torch, dtype)) for kind, shape in SHAPES.items() for dtype in DTYPES
    }
    base["empty"] = torch.empty(0, 2)
    base["transposed"] = scrambled((4, 5), torch.float64).t()
    base["large"] = scrambled((1100, 1001), torch.bfloat16)
    base["long"] = scrambled((1_100_000,), torch.uint8)
    module = nn.Module()
    for name, tensor in base.items():
        module.register_parameter(name, nn.Parameter(place(name, tensor), requires_grad=False))
    module.adapter = nn.Parameter(torch.zeros(2))
    return module


def sharded_model():
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    cuts = {"large": Shard(1), "long": Shard(0), "kernel_float64": Shard(1), "matrix_float32": Shard(0)}
    return model(lambda name, tensor: distribute_tensor(tensor, mesh, [cuts[name]]) if name in cuts else tensor)


def _save(rank, folder):
    socket.gethostname = lambda: "node"  # shards name their host
    module = sharded_model()
    nn.init.constant_(module.adapter, 1.5)
    with distckpt.CheckpointManager(folder, {"model": distckpt.Trainable(module)}) as manager:
        manager.save(STEP)


if __name__ == "__main__":
    folder = pathlib.Path(sys.argv[1]).absolute()
    run_ranks(2, _save, folder)
    (folder / ".distckpt.lock").unlink(missing_ok=True)
