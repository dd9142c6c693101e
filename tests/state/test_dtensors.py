"""DTensors: any tiling loads into any other, and what has no place in a whole tensor is refused."""

import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import distckpt
from distckpt.storage.direct import DiskFile
from distckpt.tensors import sharding
from tests.state.common import read, resume, save, whole
from tests.support.ranks import run_ranks
from tests.support.training import assert_same


def original(index):
    draw = random.Random(index)
    shape = [draw.choice([1, 2, 3, 5, 12, 37]) for _ in range(draw.randint(1, 3))]
    values = torch.randn(shape, generator=torch.Generator().manual_seed(index)) * 50
    return values.to(draw.choice([torch.float32, torch.bfloat16, torch.int8, torch.float64]))


def tiled(seed, fill):
    """Sixty tensors, each cut at random over one of several meshes, some with their ranks out of order."""
    ranks, draw = torch.arange(dist.get_world_size()), random.Random(seed)
    grids = [ranks, *([ranks.view(2, 2), ranks.view(2, 2).t()] if len(ranks) == 4 else [ranks.view(1, -1)])]
    meshes, result = [DeviceMesh("cpu", grid) for grid in grids], {}
    for index in range(60):
        tensor, mesh = fill(original(index)), draw.choice(meshes)
        placements = [draw.choice([Replicate(), *map(Shard, range(tensor.ndim))]) for _ in range(mesh.ndim)]
        result[index] = distribute_tensor(tensor, mesh, placements, src_data_rank=None) if index % 7 else tensor
    return result


def retiling(rank, source, target, seed):
    if seed % 2:
        sharding.is_host_memory = lambda tensor: False
    expected = tiled(seed, torch.clone)
    if source:
        resume(source, {"tensors": (found := tiled(seed, torch.zeros_like))})
        assert_same(*([t.to_local() if isinstance(t, DTensor) else t for t in d.values()] for d in (found, expected)))
    save(target, {"tensors": expected})


@pytest.mark.skipif(torch.__version__ < "2.7", reason="distribute_tensor cannot cut an empty shard again")
def test_any_tiling_loads_into_any_other(tmp_path):
    for seed, world in enumerate([4, 4, 3, 2, 4]):
        run_ranks(world, retiling, seed and tmp_path / str(seed - 1), tmp_path / str(seed), seed)
        assert_same(read(tmp_path / str(seed), "tensors"), {index: original(index) for index in range(60)})


def counting_bytes(rank, root, saves):
    counts, read_into = [], DiskFile.read_into
    DiskFile.read_into = lambda file, offset, into: (counts.append(len(into)), read_into(file, offset, into))[1]
    torch.manual_seed(saves)
    model = fully_shard(nn.Sequential(nn.Linear(2048, 2048), nn.Linear(2048, 1024)))
    (save if saves else resume)(root, {"model": model})
    return sum(counts) / sum(parameter.to_local().nbytes for parameter in model.parameters())


def test_a_rank_reads_about_the_bytes_that_it_needs(tmp_path):
    run_ranks(2, counting_bytes, tmp_path, True)
    assert all(1 <= ratio < 1.2 for ratio in run_ranks(3, counting_bytes, tmp_path, False))


def tied_and_sharded(rank, root):
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(3, 1), nn.Linear(3, 1))
        model[1].weight = model[0].weight
        return fully_shard(model)

    save(root, {"model": make(1)})
    resume(root, {"model": (model := make(2))})
    assert_same(whole(model.state_dict()), whole(make(1).state_dict()))


def test_a_rank_with_empty_shards_sees_the_same_ties(tmp_path):
    run_ranks(2, tied_and_sharded, tmp_path)
    found = read(tmp_path, "model")
    assert found["0.weight"] is found["1.weight"] and found["0.bias"] is not found["1.bias"]


def refusals(rank, root):
    mesh = init_device_mesh("cpu", (2,))
    cases = [({"sum": DTensor.from_local(torch.ones(2), mesh, [Partial()])}, "sum: .*redistribute")]
    uneven = DTensor.from_local(torch.ones(1 + rank), mesh, [Shard(0)], shape=torch.Size([4]), stride=(1,))
    cases.append(({"ragged": uneven}, "ragged .*local shapes do not make up"))
    for state, complaint in cases:
        with pytest.raises(distckpt.CheckpointError, match=complaint):
            save(root, state)


def test_what_cannot_be_placed_is_refused(tmp_path):
    run_ranks(2, refusals, tmp_path)
    assert distckpt.list_checkpoints(tmp_path) == []
