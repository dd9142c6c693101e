"""Page-locked staging memory: locked in parts, unlocked before it is freed, and checked by the first copy into it."""

import os
import threading
from types import SimpleNamespace

import pytest
import torch

from distckpt import CheckpointError, CheckpointManager, list_checkpoints, open_checkpoint
from distckpt.save import copies, cuda, memory
from tests.save.test_cuda import conv_state, conv_step
from tests.support.cuda import counted, needs_stand_in, run_on_cuda
from tests.support.training import assert_same

PART = 64 << 10


def watch_locks():
    """The ranges that are locked at present, as address -> bytes."""
    runtime, locked = torch.cuda.cudart(), {}

    def register(address, nbytes, flags):
        locked[address] = nbytes
        return runtime.cudaHostRegister(address, nbytes, flags)

    def unregister(address):
        del locked[address]
        return runtime.cudaHostUnregister(address)

    torch.cuda.cudart = lambda: SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=unregister)
    return locked


def use_small_parts():
    cuda.LOCK_BYTES, copies.BATCH_BYTES = PART, PART // 4


def drop_a_buffer(rank):
    locked, buffer = watch_locks(), memory.Buffer()
    buffer.resize([1 << 20, 1 << 20], torch.device("cuda"))
    before = sum(locked.values())
    del buffer
    return before, locked


def test_a_buffer_that_is_dropped_without_close_is_unlocked():
    assert run_on_cuda(1, drop_a_buffer) == [(2 << 20, {})]


def lose_the_copies(rank, folder, options):
    """As when CUDA still knows the address from a mapping that was freed, and writes to that one's pages."""
    cuda.copy_all = lambda targets, sources: None
    model = torch.nn.Linear(8, 8, bias=False, device="cuda")
    torch.nn.init.zeros_(model.weight)  # like the memory that it is copied to
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    with CheckpointManager(folder, state, **options) as manager:
        for step in (1, 2):
            with pytest.raises(CheckpointError, match=r"model/weight to host memory differs from a plain read"):
                manager.save(step, blocking=True)


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"overlap": True, "snapshot_every": 1}], ids=str)
def test_a_copy_that_does_not_arrive_fails_the_save(tmp_path, options):
    run_on_cuda(1, lose_the_copies, tmp_path, options)
    assert list_checkpoints(tmp_path) == []


def save_in_many_parts(rank, folder, options):
    use_small_parts()
    memory.SHARD_BYTES = 5 * PART
    locked = watch_locks()
    torch.manual_seed(0)
    model = torch.nn.ParameterList(torch.randn(size, 33) for size in (1, 2000, 7, 3000, 50)).cuda()
    model.append(torch.randn(300, 300).cuda().t())
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    with CheckpointManager(folder, state, **options) as manager:
        for step in (1, 2, 3):
            with torch.no_grad():
                torch._foreach_add_(list(model), 1)
            with counted() as counts:
                manager.save(step, blocking=True)
            found = open_checkpoint(folder, step).read("model")
            assert_same(list(found.values()), [each.detach().cpu() for each in model])
        sizes = list(locked.values())
    return counts, sizes, locked


@needs_stand_in
@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"overlap": True, "snapshot_every": 1}], ids=str)
def test_memory_is_locked_in_parts_and_no_copy_spans_two(tmp_path, options):
    [(counts, sizes, left)] = run_on_cuda(1, save_in_many_parts, tmp_path, options)
    assert len(sizes) > 15 and max(sizes) == PART
    assert counts.transfers > 60 and counts.pageable_transfers == 0  # the stand-in counts a spanning copy as pageable
    if options:  # a kernel after each of the 66 batches lets training's copies in; the strided tensor takes about 70
        assert counts.kernels > 120
    assert left == {}


def train_while_slots_are_prepared(rank, folder):
    cuda.LOCK_BYTES, copies.BATCH_BYTES = 8192, 4096
    allocate, go, trainer = os.posix_fallocate, threading.Event(), threading.current_thread()

    def allocate_slowly(*arguments):
        assert threading.current_thread() is not trainer
        assert rank == 0 or go.wait(60)
        allocate(*arguments)

    os.posix_fallocate = allocate_slowly
    state = conv_state(fused=True)
    with CheckpointManager(folder, state, snapshot_every=1) as manager:
        for step in (1, 2):
            conv_step(state)
            manager.maybe_save(step)
        assert "snapshot_step" not in manager.stats()
        go.set()
        conv_step(state)
        manager.save(3, blocking=True)  # which waits for them
        conv_step(state)
        manager.maybe_save(4)
        return manager.stats()["snapshot_step"]


def test_training_goes_on_until_all_ranks_have_prepared_their_large_slots(tmp_path):
    assert run_on_cuda(2, train_while_slots_are_prepared, tmp_path) == [4, 4]


def run_out_of_memory_in_the_background(rank, folder):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    cuda.LOCK_BYTES, copies.BATCH_BYTES = 8192, 4096
    if rank:
        os.posix_fallocate = refuse
    with CheckpointManager(folder, conv_state(fused=True), snapshot_every=1) as manager:
        manager.save(1, blocking=True)
        assert "snapshot_step" not in manager.stats()


def test_a_save_goes_on_without_slots_that_one_rank_could_not_prepare(tmp_path):
    run_on_cuda(2, run_out_of_memory_in_the_background, tmp_path)
    assert [info.step for info in list_checkpoints(tmp_path)] == [1]
