"""The CUDA path, on a GPU where there is one and otherwise on the stand-in: see tests/support/cuda."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from distckpt import CheckpointManager, open_checkpoint
from tests.support.cuda import counted, needs_stand_in, run_on_cuda, try_on_cuda
from tests.support.cuda.device import CLOCK_HERTZ
from tests.support.overlap import slow_background_copy
from tests.support.training import assert_same

BUSY_CYCLES = 300_000_000


def keep_busy():
    torch.cuda._sleep(BUSY_CYCLES)


def conv_state(fused):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.Dropout())
    model = model.cuda().to(memory_format=torch.channels_last)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), fused=fused)}


def conv_step(state):
    state["model"](torch.randn(2, 3, 8, 8, device="cuda")).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def continue_training(rank, folder, overlap, fused):
    torch.backends.cudnn.deterministic = True
    expected = conv_state(fused)
    with slow_background_copy(lambda: time.sleep(0.2)), CheckpointManager(folder, expected, overlap=overlap) as manager:
        conv_step(expected)
        manager.save(1)
        conv_step(expected)
        torch.cuda.synchronize()
    found = conv_state(fused)
    with CheckpointManager(folder, found) as manager:
        assert manager.resume() == 1
    conv_step(found)
    for name in expected:
        assert_same(found[name].state_dict(), expected[name].state_dict())


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_training_continues_bit_for_bit(tmp_path, overlap, fused):
    run_on_cuda(1, continue_training, tmp_path, overlap, fused)


def job_state(layout):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 16), nn.LayerNorm(16), nn.Linear(16, 33), nn.Dropout(), nn.Linear(33, 50))
    model = model.to("cuda", torch.bfloat16)
    if layout == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif layout == "fsdp2":
        model = fully_shard(model, mesh=DeviceMesh.from_group(dist.group.WORLD, "cuda"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
    return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)}


def job_step(state):
    tokens = torch.randint(50, (12,), device="cuda")
    nn.functional.cross_entropy(state["model"](tokens).float(), tokens.flip(0)).backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["scheduler"].step()


def local_bytes(state):
    moments = [value for values in state["optimizer"].state_dict()["state"].values() for value in values.values()]
    held = [t.to_local() if isinstance(t, DTensor) else t for t in (*state["model"].state_dict().values(), *moments)]
    assert all(tensor.is_cuda for tensor in held)
    return [tensor.cpu().reshape(-1).view(torch.uint8).numpy().tobytes() for tensor in held]


def train_without_checkpoints(rank, layout):
    state = job_state(layout)
    torch.manual_seed(rank + 1)
    for _ in range(8):
        job_step(state)
    return local_bytes(state)


def train(rank, folder, layout, killed_after=None):
    state = job_state(layout)
    torch.manual_seed(rank + 1)
    with CheckpointManager(folder, state, every=2, overlap=True) as manager:
        start = manager.resume()
        for step in range(start + 1, 9):
            job_step(state)
            manager.maybe_save(step)
            if step == killed_after:
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
    return start, local_bytes(state)


@pytest.mark.parametrize(("layout", "world"), [("plain", 1), ("ddp", 2), ("fsdp2", 2)])
def test_a_job_in_bf16_with_fused_adamw_and_overlap_is_killed_and_resumes_bit_for_bit(tmp_path, layout, world):
    expected = run_on_cuda(world, train_without_checkpoints, layout)
    killed = try_on_cuda(world, train, tmp_path, layout, 6)
    assert -signal.SIGKILL in [outcome.status for outcome in killed], killed
    starts, found = zip(*run_on_cuda(world, train, tmp_path, layout), strict=True)
    assert set(starts) in ({4}, {6})  # the save of step 6 was in flight
    assert list(found) == expected


def save_behind_queued_kernels(rank, folder):
    weights = torch.zeros(1 << 20, device="cuda")
    with CheckpointManager(folder, {"weights": weights}) as manager:
        manager.save(1, blocking=True)
        keep_busy()
        weights += 1
        manager.save(2)
        weights += 1
        torch.cuda.synchronize()


def test_the_copy_waits_for_kernels_that_are_still_queued(tmp_path):
    run_on_cuda(1, save_behind_queued_kernels, tmp_path)
    assert open_checkpoint(tmp_path).read("weights").eq(1).all()


def round_trip_of_a_transposed_matrix(rank, folder):
    weights = torch.ones(5000, 4000, device="cuda")
    with CheckpointManager(folder, {"weights": weights.t()}) as manager:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        manager.save(1, blocking=True)
        manager.resume()
        return torch.cuda.max_memory_allocated() - before


def test_the_device_holds_no_copy_of_the_state(tmp_path):
    assert run_on_cuda(1, round_trip_of_a_transposed_matrix, tmp_path)[0] <= 64 << 20


def count_a_save(rank, folder, overlap):
    state = conv_state(fused=True)
    with CheckpointManager(folder, state, overlap=overlap) as manager:
        conv_step(state)
        manager.save(1, blocking=True)
        with counted() as counts:
            manager.save(2, blocking=True)
    return counts


@needs_stand_in
@pytest.mark.parametrize("overlap", [False, True])
def test_a_save_copies_into_page_locked_memory_and_waits_once(tmp_path, overlap):
    [counts] = run_on_cuda(1, count_a_save, tmp_path, overlap)
    assert counts.transfers > 0
    assert (counts.pageable_transfers, counts.synchronizations) == (0, 1)


def save_with_overlap(rank, folder):
    state = {**conv_state(fused=True), "count": torch.zeros(4, device="cuda")}
    with CheckpointManager(folder, state, overlap=True) as manager:
        conv_step(state)
        manager.save(1, blocking=True)
        keep_busy()
        state["count"] += 1
        go = threading.Event()
        with slow_background_copy(go.wait):  # on the stand-in, that thread's wait would run the kernels
            manager.save(2)
            waited = torch.cuda.current_stream().query()
            state["count"] += 1
            go.set()
        torch.cuda.synchronize()
    assert not waited


def test_an_overlapped_save_waits_for_no_kernel_and_still_sees_them_all(tmp_path):
    run_on_cuda(1, save_with_overlap, tmp_path)
    assert open_checkpoint(tmp_path).read("count").eq(1).all()


def resume_behind_queued_kernels(rank, folder):
    weights = torch.ones(1 << 9, 1 << 9, device="cuda").t()
    torch.cuda.synchronize()
    with CheckpointManager(folder, {"weights": weights}) as manager:
        manager.save(1, blocking=True)
        with torch.cuda.stream(torch.cuda.Stream()):
            keep_busy()
            weights.zero_()
        manager.resume()
        torch.cuda.synchronize()
        assert weights.eq(1).all()


def test_a_resume_comes_after_the_kernels_queued_on_any_stream(tmp_path):
    run_on_cuda(1, resume_behind_queued_kernels, tmp_path)


def use_the_second_gpu(rank, folder):
    torch.cuda.set_device(1)
    state = conv_state(fused=True)
    with CheckpointManager(folder, state, overlap=True) as manager:
        conv_step(state)
        manager.save(1)
        manager.resume()
    return torch._C._cuda_hasPrimaryContext(0), torch._C._cuda_hasPrimaryContext(1)


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs")
def test_no_context_is_made_on_another_gpu(tmp_path):
    assert run_on_cuda(1, use_the_second_gpu, tmp_path) == [(False, True)]


def save_while_the_device_is_busy(rank, folder):
    with CheckpointManager(folder, {"weights": torch.zeros(4, device="cuda")}) as manager:
        manager.save(1, blocking=True)
        loss = torch.ones((), device="cuda")
        began = time.perf_counter()
        keep_busy()
        pending = manager.save(2, metrics={"loss": loss})  # reading this is the first thing that waits
        return time.perf_counter() - began, pending.stats.stall_seconds


@needs_stand_in
def test_waiting_for_the_kernels_of_training_is_no_stall(tmp_path):
    """The stand-in is busy for at least as long as it is told, so this holds however slow the machine is."""
    [(elapsed, stall)] = run_on_cuda(1, save_while_the_device_is_busy, tmp_path)
    assert 0 < stall <= elapsed - BUSY_CYCLES / CLOCK_HERTZ
