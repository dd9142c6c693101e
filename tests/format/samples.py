"""The states that the fixtures hold, as formulas that give the same bits under any torch.

`python -m tests.format.samples FOLDER` saves them. A new format version gets a new folder; old ones are never remade.
"""

import argparse
import collections
import pathlib
import random
import socket
import sys
import types
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor, init_device_mesh

import distckpt
from tests.support.ranks import run_ranks

FIXTURES = pathlib.Path(__file__).parent / "fixtures" / "v1"
STEP = 7
DTYPES = [
    "bool", "uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float16", "bfloat16", "float32",
    "float64", "complex64", "complex128", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz",
]  # fmt: skip


@dataclass
class Point:
    x: int
    y: float


distckpt.register_type(Point, lambda point: (point.x, point.y), lambda fields: Point(*fields))


def ramp(*shape, start=0):
    return torch.arange(start, start + torch.Size(shape).numel(), dtype=torch.float32).reshape(shape) / 4


def plain_values():
    tied, matrix = ramp(3), ramp(2, 3)
    scales, zeros = torch.tensor([0.25, 0.125], dtype=torch.float64), torch.tensor([0, 1])
    return {
        "scalars": [None, True, 0, -(2**63), 2**100, -0.0, 0.1, float("inf"), float("nan"), 1 - 2j, "", "é\ud800"],
        "bytes": [b"\0\xff", bytes(range(256)) * 5, bytearray(b"ab")],
        "sequences": [(1, [2]), {1, 2}, frozenset("a"), collections.deque([1, 2], 3), torch.Size([2, 3])],
        "keys": {1: "int", (2, "b"): "tuple", None: "none"},
        "mappings": [
            collections.OrderedDict(b=1, a=2),
            collections.Counter({3: 1}),
            collections.defaultdict(list, a=[1]),
        ],
        "paths": [pathlib.Path("a/b"), pathlib.PurePosixPath("c"), pathlib.PureWindowsPath("d:/e")],
        "namespaces": [argparse.Namespace(a=1), types.SimpleNamespace(b=2)],
        "names": [torch.bfloat16, torch.device("cuda", 1), torch.per_tensor_affine, torch.sparse_coo],
        "custom": Point(1, 2.5),
        "dtypes": {name: (4 * ramp(3)).to(getattr(torch, name)) for name in DTYPES},
        "shapes": [ramp(), ramp(0, 3), ramp(2, 3, start=1).t(), ramp(1, 2, 2, 2).to(memory_format=torch.channels_last)],
        "tied": [tied, tied],
        "gradients": [nn.Parameter(ramp(2)), ramp(2, start=5).requires_grad_()],
        "sparse": [matrix.to_sparse(), matrix.to_sparse_csr()],
        "quantized": [
            torch.quantize_per_tensor(matrix, 0.25, 1, torch.quint8),
            torch.quantize_per_channel(matrix, scales, zeros, 0, torch.qint8),
        ],
        "arrays": [
            np.arange(6, dtype=">i2").reshape(2, 3),
            np.asfortranarray(np.arange(6.0).reshape(2, 3)),
            np.array([(1, b"ab")], dtype=[("n", "<u4"), ("s", "S2")]),
            np.float32(1.5),
        ],
    }


def odd_tensors():
    """Those that have no bytes to compare, or no one shape."""
    return {
        "meta": torch.empty(2, 3, device="meta"),
        "lazy": nn.UninitializedParameter(),
        "nested": torch.nested.nested_tensor([ramp(1), ramp(2)]),
    }


def generators(seed):
    return [torch.Generator().manual_seed(seed), random.Random(seed), np.random.default_rng(seed)]


def training_state(wrap=lambda model: model):
    model = wrap(nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 460)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)}


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))


def fill(state, rank=0):
    """Batch-norm's mean differs from rank to rank, as it does in training."""
    for number, parameter in enumerate(state["model"].parameters()):
        value, mean, variance = (_like(parameter, ramp(*parameter.shape, start=3 * number + k)) for k in range(3))
        with torch.no_grad():
            parameter.copy_(value)
        state["optimizer"].state[parameter] = {"step": torch.tensor(7.0), "exp_avg": mean, "exp_avg_sq": variance}
    next(state["model"].buffers()).fill_(rank + 1)
    state["optimizer"].param_groups[0]["lr"], state["scheduler"].last_epoch = 0.0625, STEP
    return state


def _like(parameter, value):
    is_sharded = isinstance(parameter, DTensor)
    return distribute_tensor(value, parameter.device_mesh, parameter.placements) if is_sharded else value


def _save(rank, folder, kind):
    socket.gethostname = lambda: "node"  # shards name their host
    if kind == "values":
        state = {"values": plain_values(), "odd": odd_tensors(), "generators": generators(1)}
    else:
        state = fill(training_state(sharded if kind == "fsdp2" else nn.parallel.DistributedDataParallel), rank)
        state["own"] = distckpt.PerRank({"rank": rank, "seen": ramp(rank + 1)})
    torch.manual_seed(rank), np.random.seed(rank), random.seed(rank)
    with distckpt.CheckpointManager(folder / kind, state) as manager:
        manager.save(STEP, metrics={"loss": 0.5})
        manager.record(STEP, {"accuracy": float("nan")})


def save_all(folder):
    for kind, world in {"values": 1, "ddp": 2, "fsdp2": 3}.items():
        run_ranks(world, _save, folder, kind)
        (folder / kind / ".distckpt.lock").unlink(missing_ok=True)


if __name__ == "__main__":
    from tests.format import samples  # under its own name, which the checkpoint records for Point

    samples.save_all(pathlib.Path(sys.argv[1]).absolute())
