"""Small models, and ways to compare them."""

import io
from collections import OrderedDict
from pathlib import Path

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import distckpt
from distckpt.tensors.lazy import LazyTensor


def net(seed=0, classes=3):
    torch.manual_seed(seed)
    backbone = nn.Sequential(OrderedDict(fc=nn.Linear(4, 5), bn=nn.BatchNorm1d(5)))
    model = nn.Sequential(OrderedDict(backbone=backbone, head=nn.Linear(5, classes)))
    backbone.bn.running_mean.normal_()
    backbone.bn.num_batches_tracked.fill_(seed + 1)
    return model


def sharded(model):
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    fully_shard(model.backbone, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def batch(step):
    return torch.randn(8, 4, generator=torch.Generator().manual_seed(step))


def train(state, steps):
    """The losses."""
    losses = []
    for step in steps:
        state["optimizer"].zero_grad()
        loss = state["model"](batch(step)).square().mean()
        loss.backward()
        state["optimizer"].step()
        if "scheduler" in state:
            state["scheduler"].step()
        losses.append(loss.item())
    return losses


def take_over(state, source, **options):
    with distckpt.CheckpointManager(Path(source).parent / "run", state) as manager:
        return manager.load(source, **options)


def saved(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def tensors(holder):
    state = holder.state_dict() if hasattr(holder, "state_dict") else holder
    whole = {name: value.full_tensor() if isinstance(value, DTensor) else value for name, value in state.items()}
    return {name: value.read() if isinstance(value, LazyTensor) else value for name, value in whole.items()}


def assert_same(actual, expected):
    torch.testing.assert_close(tensors(actual), tensors(expected), rtol=0, atol=0)
