"""State on a device, between ranks and to and from the host."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import distckpt
from distckpt import CheckpointManager, Trainable, open_checkpoint
from distckpt.publish import export
from distckpt.save import memory
from tests.state.test_values import random_bits
from tests.support.cuda import counted, memory_limit, needs_stand_in, run_on_cuda
from tests.support.training import assert_same, tiny_model

DTYPES = [torch.bool, torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.uint32, torch.float64, torch.complex128]


def assorted(device, seed):
    torch.manual_seed(seed)
    values = {str(dtype): random_bits((301, 500), dtype).to(device) for dtype in DTYPES}
    return {
        **values,
        "scalar": torch.rand(()).to(device),
        "empty": torch.empty(0, 3, device=device),
        "transposed": torch.rand(300, 500).to(device).t(),
        "columns": torch.rand(300, 500).to(device)[:, 1:400:2],
        "channels_last": torch.rand(4, 3, 5, 5).to(device, memory_format=torch.channels_last),
        "on_host": torch.rand(5),
    }


def round_trips(rank, folder, short_of_memory):
    if short_of_memory:
        memory.available_memory = lambda: 1 << 20
    expected = assorted("cpu", 0)
    for saved_on, resumed_on in (("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")):
        run = folder / f"{saved_on}-{resumed_on}"
        with CheckpointManager(run, assorted(saved_on, 0)) as manager:
            manager.save(1)
        found = assorted(resumed_on, 1)
        with CheckpointManager(run, found) as manager:
            manager.resume()
        assert_same(found, expected)


@pytest.mark.parametrize(("world", "short_of_memory"), [(2, False), (1, True)])
@pytest.mark.slow
def test_tensors_of_any_dtype_and_strides_come_back_on_either_side(tmp_path, world, short_of_memory):
    run_on_cuda(world, round_trips, tmp_path, short_of_memory)


def diverge_beyond_the_first_column(rank, folder):
    model = nn.parallel.DistributedDataParallel(nn.Linear(256, 128, bias=False, device="cuda"))
    state = {"model": model, "ema": torch.ones(512, 512, device="cuda")}
    with CheckpointManager(folder, state) as manager:
        manager.save(1)
        model.module.weight.data[:, 1:] += rank
        state["ema"][300, 7] += rank
        expected = [model.module.weight.cpu(), state["ema"].cpu()]
        manager.save(2, blocking=True)
        model.module.weight.data.zero_(), state["ema"].zero_()
        manager.resume()
    assert_same([model.module.weight.cpu(), state["ema"].cpu()], expected)


def test_replicas_that_have_come_to_differ_are_saved_for_each_rank(tmp_path):
    run_on_cuda(2, diverge_beyond_the_first_column, tmp_path)


def count_a_save(rank, folder):
    torch.manual_seed(0)
    model = nn.ParameterList(torch.ones(2) for _ in range(300)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for parameter in model:
        parameter.grad = parameter.detach()
    optimizer.step()
    state = {"model": model, "optimizer": optimizer, "ema": torch.ones(1 << 20, device="cuda")}
    with CheckpointManager(folder, state) as manager:
        manager.save(1, blocking=True)
        with counted() as counts:
            manager.save(2, blocking=True)
    return counts


@needs_stand_in
@pytest.mark.slow
def test_comparing_1200_tensors_between_ranks_takes_few_kernels_and_one_wait(tmp_path):
    for counts in run_on_cuda(2, count_a_save, tmp_path):
        assert counts.kernels <= 30
        assert counts.synchronizations == 2  # the other is for the copy


def cut(whole, dim):
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")
    local = whole.chunk(mesh.size(), dim)[dist.get_rank()].contiguous().cuda()
    return DTensor.from_local(local, mesh, [Shard(dim)], shape=whole.shape, stride=whole.stride())


def save_rows(rank, folder, whole):
    with CheckpointManager(folder, {"weights": cut(whole, 0)}) as manager:
        manager.save(1)


def resume_columns(rank, folder, whole):
    with CheckpointManager(folder, {"weights": (found := cut(torch.zeros_like(whole), 1))}) as manager:
        manager.resume()
    assert_same(found.to_local(), cut(whole, 1).to_local())


@pytest.mark.slow
def test_a_dtensor_is_cut_anew_on_another_number_of_ranks(tmp_path):
    whole = torch.rand(7, 8)
    run_on_cuda(2, save_rows, tmp_path, whole)
    run_on_cuda(3, resume_columns, tmp_path, whole)


def exchange_weights(rank, folder):
    expected = tiny_model(0).cuda()
    with CheckpointManager(folder / "run", {"model": expected}) as manager:
        manager.save(1)
    if rank == 0:
        export(folder / "run", folder / "exported")
    dist.barrier()
    for source in ("run", "exported"):
        found = tiny_model(1).cuda()
        distckpt.load_weights(found, folder / source)
        assert_same(found.state_dict(), expected.state_dict())


def test_weights_are_loaded_onto_a_device(tmp_path):
    run_on_cuda(2, exchange_weights, tmp_path)


def count_for_a_frozen_base(rank, folder, layers):
    def state():
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(100, 100, bias=False) for _ in range(1 + layers))).cuda()
        model[1:].requires_grad_(False)
        return {"model": Trainable(model)}

    with CheckpointManager(folder, state()) as manager:
        with counted() as first:
            manager.save(1, blocking=True)
        with counted() as second:
            manager.save(2, blocking=True)
    with CheckpointManager(folder, state()) as manager:
        assert manager.resume() == 2
    return first, second


@needs_stand_in
def test_a_frozen_base_is_summed_once_with_one_wait_and_then_only_hashed(tmp_path):
    [(first, second)] = run_on_cuda(1, count_for_a_frozen_base, tmp_path / "base", 20)
    [(first_without, second_without)] = run_on_cuda(1, count_for_a_frozen_base, tmp_path / "none", 0)
    assert list(open_checkpoint(tmp_path / "base").read("model")) == ["0.weight"]
    assert first.kernels - first_without.kernels <= 4 * 20
    assert first.synchronizations - first_without.synchronizations == 2  # for the hashes and for the sums
    assert (second.synchronizations - second_without.synchronizations, second.kernels) == (1, 1)


def count_a_resume(rank, folder):
    state = {"values": [torch.full((5000,), float(index), device="cuda") for index in range(200)]}
    with CheckpointManager(folder, state) as manager:
        manager.save(1, blocking=True)
        torch._foreach_zero_(state["values"])
        with counted() as counts:
            manager.resume()
    assert [values.cpu().unique().item() for values in state["values"]] == list(range(200))
    return counts


@needs_stand_in
def test_a_resume_copies_from_page_locked_memory_and_does_not_wait_for_each_tensor(tmp_path):
    [counts] = run_on_cuda(1, count_a_resume, tmp_path)
    assert counts.transfers >= 200
    assert counts.pageable_transfers == 0
    assert counts.synchronizations <= 4


def adam_state():
    model = nn.Linear(256, 256, device="cuda")
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), torch.tensor(0.1).cuda(), fused=True)}


def adam_step(state):
    state["model"](torch.ones(256, device="cuda")).sum().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def roll_back_on_a_full_device(rank, folder):
    state = adam_state()
    group, moments = state["optimizer"].param_groups[0], state["optimizer"].state[state["model"].weight]
    with CheckpointManager(folder, state) as manager:
        adam_step(state)
        manager.save(1, blocking=True)
        rate, expected = group["lr"], {name: value.cpu() for name, value in moments.items()}
        adam_step(state)
        rate.fill_(0.5)
        with memory_limit(64 << 10):
            manager.resume()
    assert state["optimizer"].param_groups[0]["lr"] is rate
    assert_same(rate.cpu(), torch.tensor(0.1))
    assert_same(state["optimizer"].state[state["model"].weight], expected)


@needs_stand_in
def test_a_rollback_needs_no_second_optimizer_state_and_keeps_a_tensor_lr(tmp_path):
    run_on_cuda(1, roll_back_on_a_full_device, tmp_path)


def resume_on_a_full_device(rank, folder):
    with CheckpointManager(folder, state := adam_state()) as manager:
        manager.save(1)  # no moments yet, so this one would fit
        adam_step(state)
        manager.save(1000)
    with CheckpointManager(folder, adam_state(), keep=1) as manager:
        with memory_limit(64 << 10), pytest.raises(distckpt.CheckpointError, match="out of memory") as caught:
            manager.resume()
        assert not isinstance(caught.value, distckpt.CorruptCheckpointError)
        assert "step=0" not in str(caught.value)
        assert manager.resume() == 1000


@needs_stand_in
def test_a_full_device_is_no_reason_to_go_back_a_step(tmp_path):
    run_on_cuda(1, resume_on_a_full_device, tmp_path)
