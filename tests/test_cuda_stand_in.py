"""The stand-in punishes what a GPU may punish. Otherwise the tests that pass on it would show nothing."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from tests.support.cuda import counted, memory_limit, needs_stand_in, run_on_cuda

pytestmark = needs_stand_in


def copies_land_late():
    host = torch.zeros(4, pin_memory=True)
    host.copy_(source := torch.ones(4, device="cuda"), non_blocking=True)
    assert host.eq(0).all()
    torch.cuda.synchronize()
    assert host.eq(1).all()
    source.copy_(host, non_blocking=True)
    host.fill_(2)
    assert source.eq(2).all()


def streams_wait_only_when_told():
    values, side = torch.zeros(4).cuda(), torch.cuda.Stream()
    values += 1
    with torch.cuda.stream(side):
        assert values.cpu().eq(0).all()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert values.cpu().eq(1).all()


def memory_is_limited():
    with memory_limit(1000):
        torch.empty(1000, dtype=torch.uint8, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(1001, dtype=torch.uint8, device="cuda")


def the_device_has_its_own_generator():
    on_host, on_device = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = torch.rand(4, device="cuda")
    torch.cuda.set_rng_state(on_device)
    assert torch.equal(first, torch.rand(4, device="cuda"))
    assert not torch.equal(first, torch.rand(4, device="cuda"))
    assert torch.equal(torch.get_rng_state(), on_host)


def kernels_refuse_what_cuda_refuses():
    integers = torch.ones(2, 2, dtype=torch.int64, device="cuda")
    with pytest.raises(NotImplementedError):
        integers @ integers
    with pytest.raises(RuntimeError, match="same device"):
        integers + integers.cpu()


def work_is_counted():
    values = torch.ones(4, device="cuda")
    with counted() as counts:
        assert (values.view(2, 2) * 2).sum().item() == 8
        values.cpu()
    assert (counts.kernels, counts.transfers, counts.pageable_transfers, counts.synchronizations) == (2, 1, 1, 2)


def check_the_rules(rank):
    copies_land_late()
    streams_wait_only_when_told()
    memory_is_limited()
    the_device_has_its_own_generator()
    kernels_refuse_what_cuda_refuses()
    work_is_counted()


def test_the_stand_in_keeps_the_rules_of_cuda():
    run_on_cuda(1, check_the_rules)


def losses(rank, device, wrap):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3)).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)
    found = []
    for _ in range(4):
        loss = model(torch.randn(6, 4).add(rank).to(device)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.detach())
    return [loss.item() for loss in found]


def sharded(model):
    return fully_shard(model, mesh=DeviceMesh.from_group(dist.group.WORLD, model[0].weight.device.type))


def train_on_both(rank):
    for wrap in (nn.parallel.DistributedDataParallel, sharded):
        assert losses(rank, "cuda", wrap) == losses(rank, "cpu", wrap)


def test_distributed_training_on_the_stand_in_equals_that_on_the_cpu():
    run_on_cuda(2, train_on_both)
