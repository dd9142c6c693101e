"""What only a GPU can show: page-locking, the side stream, and the device's own generator."""

import pytest
import torch

from distckpt import CheckpointManager, open_checkpoint
from tests.support.ranks import run_ranks
from tests.support.training import assert_same

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")


def gpu_state(fused):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 64, 3), torch.nn.BatchNorm2d(64), torch.nn.Dropout())
    model = model.cuda().to(memory_format=torch.channels_last)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), fused=fused)}


def step(state):
    state["model"](torch.randn(2, 3, 8, 8, device="cuda")).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_training_continues_bit_for_bit(tmp_path, monkeypatch, overlap, fused):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    expected = gpu_state(fused)
    with CheckpointManager(tmp_path, expected, overlap=overlap) as manager:
        step(expected)
        manager.save(1)
        step(expected)
    found = gpu_state(fused)
    with CheckpointManager(tmp_path, found) as manager:
        assert manager.resume() == 1
    step(found)
    for name in expected:
        assert_same(found[name].state_dict(), expected[name].state_dict())


def test_the_copy_waits_for_kernels_that_are_still_queued(tmp_path):
    weights = torch.zeros(1 << 24, device="cuda")
    with CheckpointManager(tmp_path, {"weights": weights}) as manager:
        manager.save(1, blocking=True)
        keep_busy()
        weights += 1
        manager.save(2)
        weights += 1
    assert open_checkpoint(tmp_path).read("weights").eq(1).all()


def test_the_buffer_is_page_locked_and_the_device_holds_no_copy(tmp_path):
    weights = torch.ones(1 << 13, 1 << 13, device="cuda")
    with CheckpointManager(tmp_path, {"weights": weights.t()}) as manager:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        manager.save(1, blocking=True)
        manager.resume()
        assert torch.frombuffer(manager._saver.stager.buffer.slabs[0].memory, dtype=torch.uint8).is_pinned()
        assert torch.cuda.max_memory_allocated() - before <= 64 << 20


def keep_busy():
    busy = torch.ones(8192, 8192, device="cuda")
    for _ in range(10):
        busy @ busy


def test_an_overlapped_save_waits_for_no_kernel_and_still_sees_them_all(tmp_path):
    state = {**gpu_state(fused=True), "count": torch.zeros(4, device="cuda")}
    with CheckpointManager(tmp_path, state, overlap=True) as manager:
        step(state)
        manager.save(1, blocking=True)
        keep_busy()
        state["count"] += 1
        manager.save(2)
        assert not torch.cuda.current_stream().query()
        state["count"] += 1
    assert open_checkpoint(tmp_path).read("count").eq(1).all()


def test_a_resume_comes_after_the_kernels_queued_on_any_stream(tmp_path):
    weights = torch.ones(1 << 10, 1 << 10, device="cuda").t()
    with CheckpointManager(tmp_path, {"weights": weights}) as manager, torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        manager.save(1, blocking=True)
        keep_busy()
        weights.zero_()
        manager.resume()
        assert weights.eq(1).all()


def use_the_second_gpu(rank, folder):
    torch.cuda.set_device(1)
    state = gpu_state(fused=True)
    with CheckpointManager(folder, state, overlap=True) as manager:
        step(state)
        manager.save(1)
        manager.resume()
    return torch._C._cuda_hasPrimaryContext(0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_no_context_is_made_on_another_gpu(tmp_path):
    assert run_ranks(1, use_the_second_gpu, tmp_path) == [False]
