"""An optimizer's state comes back where and how it lay, and a rollback needs no second copy of it."""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate

import distckpt
from tests.state.common import read, resume, save, whole
from tests.support.cuda import memory_limit, run_on_cuda
from tests.support.ranks import run_ranks
from tests.support.training import assert_same


def addresses(optimizer):
    tensors = [optimizer.param_groups[0]["lr"], *(t for state in optimizer.state.values() for t in state.values())]
    return [(tensor.to_local() if isinstance(tensor, DTensor) else tensor).data_ptr() for tensor in tensors]


def rolling_back(rank, folder, device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(128, 128, 4), nn.Conv2d(128, 2, 1)).to(device)
    model = fully_shard(model) if device == "cpu" else model
    rate = torch.tensor(0.01, device=device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=device == "cuda")

    def step():
        for parameter in model.parameters():
            parameter.grad = parameter.detach() + 1
        optimizer.step()
        rate.mul_(0.5)

    with distckpt.CheckpointManager(folder, {"model": model, "optimizer": optimizer}) as manager:
        step()
        manager.save(1, blocking=True)
        saved, before = whole(optimizer.state_dict()), addresses(optimizer)
        step()
        if device == "cuda":
            with memory_limit(model[0].weight.nbytes // 2):
                manager.resume(1)
        else:
            manager.resume(1)
    assert addresses(optimizer) == before and optimizer.param_groups[0]["lr"] is rate
    assert_same(whole(optimizer.state_dict()), saved)


def test_a_rollback_under_fsdp_keeps_the_memory_of_the_state_and_of_a_tensor_lr(tmp_path):
    run_ranks(2, rolling_back, tmp_path, "cpu")


def test_a_rollback_on_a_gpu_keeps_them_too(tmp_path):
    run_on_cuda(1, rolling_back, tmp_path, "cuda")


def moving_to_the_gpu(rank, folder):
    def make(device):
        model = nn.ParameterList([torch.ones((), device=device), torch.ones(2, device=device)])
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    saved = make("cpu")
    sum(parameter.sum() for parameter in saved["model"]).backward()
    saved["optimizer"].step()
    save(folder, saved)
    resume(folder, state := make("cuda"))
    return [{key: each.device.type for key, each in values.items()} for values in state["optimizer"].state.values()]


def test_moments_from_the_cpu_follow_their_parameters_to_a_gpu_and_counters_stay(tmp_path):
    assert (
        run_on_cuda(1, moving_to_the_gpu, tmp_path)[0] == [{"step": "cpu", "exp_avg": "cuda", "exp_avg_sq": "cuda"}] * 2
    )


class Averaging(torch.optim.SGD):
    """Keeps an average of its parameter beside torch's own state."""

    average = None

    def state_dict(self):
        return super().state_dict() | {"average": self.average}

    def load_state_dict(self, state):
        self.average = state["average"]
        super().load_state_dict(state)


def placing(rank, folder, kind):
    def make():
        model = fully_shard(nn.Linear(6, 4, bias=False))
        return {"model": model, "optimizer": kind(model.parameters())}

    saved, state = make(), make()
    weight = saved["model"].weight.detach()
    ours = {"flat": weight.flatten() + 1, "whole": weight.redistribute(placements=[Replicate()]), "like": weight + 1}
    saved["optimizer"].state[saved["model"].weight] = ours
    saved["optimizer"].average = weight / 2
    save(folder, saved)
    resume(folder, state)
    theirs = state["optimizer"].state[state["model"].weight]
    assert [tensor.placements for tensor in theirs.values()] == [tensor.placements for tensor in ours.values()]
    assert_same(whole(theirs), whole(ours))
    if kind is Averaging:
        assert_same(state["optimizer"].average.to_local(), (weight / 2).to_local())


def placing_both(rank, root):
    for kind in (torch.optim.SGD, Averaging):
        placing(rank, root / kind.__name__, kind)


def test_state_that_is_placed_unlike_its_parameter_comes_back_so(tmp_path):
    run_ranks(2, placing_both, tmp_path)


def test_a_slice_keeps_its_strides_unless_its_gaps_are_enormous(tmp_path, path_taken):
    table = torch.randn(6, 8)
    slices = {"every third": table.flatten()[::3], "columns": table[:, 2:5], "turned": table.t()[::2]}
    save(tmp_path, {"slices": slices, "far": {"apart": torch.empty(1 << 26)[:: 1 << 25].fill_(1)}})
    resume(tmp_path, {"slices": (found := dict.fromkeys(slices))})
    assert_same(found, slices)
    assert [tensor.stride() for tensor in found.values()] == [tensor.stride() for tensor in slices.values()]
    far = read(tmp_path, "far")["apart"]
    assert far.tolist() == [1, 1] and far.is_contiguous()
