"""overlap=True copies behind the next forward and backward pass, and still saves the state as it was."""

import ctypes
import itertools
import threading
import time
from contextlib import contextmanager

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from distckpt import CheckpointError, CheckpointManager, list_checkpoints, open_checkpoint
from distckpt.save import cuda, memory, shards
from distckpt.save.stage import Stager
from tests.support.overlap import slow_background_copy
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, contents, tiny_model, tiny_state, train_step


def build(layout):
    model = tiny_model()
    model = fully_shard(model) if layout == "fsdp" else DistributedDataParallel(model)
    parameters = list(model.parameters())
    if layout == "zero":
        optimizers = [ZeroRedundancyOptimizer(parameters, torch.optim.AdamW, lr=0.1)]
    elif layout == "two optimizers":
        optimizers = [torch.optim.AdamW(parameters[:2], fused=True), torch.optim.SGD(parameters[2:], 0.1, 0.9)]
    else:
        optimizers = [torch.optim.AdamW(parameters, lr=0.1)]
    return {
        "model": model,
        **{f"optimizer{index}": optimizer for index, optimizer in enumerate(optimizers)},
    }, optimizers


def train_and_save(rank, folder, layout, overlap):
    state, optimizers = build(layout)
    torch.manual_seed(rank)
    scaler = torch.amp.GradScaler("cpu", enabled=layout == "skipped steps")
    with slow_background_copy(lambda: time.sleep(0.05)), CheckpointManager(folder, state, overlap=overlap) as manager:
        for step in range(1, 5):
            for _ in range(2):  # gradient accumulation
                loss = state["model"](torch.randn(6, 4)).square().mean()
                scaler.scale(loss * (torch.inf if scaler.is_enabled() and step == 3 else 1)).backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
                optimizer.zero_grad()
            scaler.update()
            manager.save(step)


def save_both_ways(rank, folder, layouts):
    for layout in layouts:
        for overlap in (False, True):
            train_and_save(rank, folder / layout / str(overlap), layout, overlap)


def test_every_checkpoint_equals_the_one_copied_at_once(tmp_path):
    layouts = ["ddp", "fsdp", "zero", "two optimizers", "skipped steps"]
    run_ranks(2, save_both_ways, tmp_path, layouts)
    for layout in layouts:
        for step in range(1, 5):
            expected, found = (open_checkpoint(tmp_path / layout / name, step) for name in ("False", "True"))
            for entry in set(expected.entries) - {"rng"}:
                assert_same(found.read(entry), expected.read(entry), f"{layout}, step {step}, {entry}")


def test_save_returns_before_parameters_are_copied_but_after_everything_else(tmp_path):
    state, go = tiny_state(), threading.Event()
    state["ema"] = torch.ones(3)
    train_step(state)
    expected = contents(state)
    with slow_background_copy(go.wait), CheckpointManager(tmp_path, state, overlap=True) as manager:
        pending = manager.save(1)
        state["ema"] += 1
        state["model"](torch.randn(6, 4)).sum().backward()  # moves the batch norm's buffers
        assert not pending.done()
        go.set()
        state["optimizer"].step()
    for entry in ("model", "ema"):
        assert_same(open_checkpoint(tmp_path).read(entry), expected[entry])


def test_a_broken_promise_fails_that_save_only(tmp_path):
    state, go = tiny_state(), threading.Event()
    train_step(state)
    with slow_background_copy(go.wait), CheckpointManager(tmp_path, state, overlap=True) as manager:
        manager.save(1)
        with torch.no_grad():
            state["model"][0].weight.clamp_(-0.1, 0.1)
        go.set()
        with pytest.raises(CheckpointError, match=r"model/0\.weight changed outside optimizer\.step"):
            manager.wait()
        manager.save(2)
    assert [info.step for info in list_checkpoints(tmp_path)] == [2]


def break_the_promise_on_a_shard(rank, folder):
    (state, _), go = build("fsdp"), threading.Event()
    with slow_background_copy(go.wait), CheckpointManager(folder, state, overlap=True) as manager:
        manager.save(1)
        with torch.no_grad():
            state["model"][0].weight.mul_(2 if rank else 1)
        go.set()
        with pytest.raises(CheckpointError, match="changed outside optimizer"):
            manager.wait()


def test_a_broken_promise_is_noticed_on_sharded_parameters(tmp_path):
    run_ranks(2, break_the_promise_on_a_shard, tmp_path)
    assert list_checkpoints(tmp_path) == []


def test_close_takes_the_hook_off_the_optimizer(tmp_path):
    state = tiny_state()
    with CheckpointManager(tmp_path, state, overlap=True) as manager:
        manager.save(1)
        assert state["optimizer"]._optimizer_step_pre_hooks
    assert not state["optimizer"]._optimizer_step_pre_hooks


def test_a_step_that_a_cuda_graph_may_replay_is_not_relied_on(tmp_path):
    state = tiny_state()
    train_step(state)
    expected = contents(state)
    state["optimizer"].param_groups[0]["capturable"] = True
    with slow_background_copy(lambda: time.sleep(0.2)), CheckpointManager(tmp_path, state, overlap=True) as manager:
        manager.save(1)
        state["model"][0].weight.data.zero_()  # as a replay does: with no hook, and unseen by autograd
    assert_same(open_checkpoint(tmp_path).read("model"), expected["model"])


def test_a_capturable_optimizer_overlaps_until_its_step_is_captured(tmp_path, monkeypatch, caplog):
    state, go = tiny_state(), threading.Event()
    group = state["optimizer"].param_groups[0]
    with CheckpointManager(tmp_path, state, overlap=True) as manager:
        train_step(state)
        group["capturable"] = True  # as torch.compile does
        with slow_background_copy(go.wait):
            manager.save(1)
            assert not manager._checkpointer.stager._copier.last.done()
            go.set()
            manager.wait()
        group["capturable"] = False
        with monkeypatch.context() as patch:
            patch.setattr(cuda, "is_capturing", lambda: True)
            train_step(state)
        expected = contents(state)
        with slow_background_copy(lambda: time.sleep(0.2)):
            manager.save(2)
            state["model"][0].weight.data.zero_()
            manager.wait()
    assert_same(open_checkpoint(tmp_path).read("model"), expected["model"])
    assert caplog.text.count("overlap=True has no effect") == 1


@pytest.mark.parametrize(("figure", "options"), [("stall", {"every": 1}), ("snapshot", {"snapshot_every": 1})])
def test_the_wait_inside_the_next_step_is_counted(tmp_path, monkeypatch, figure, options):
    """The copy is held up until the step waits for it, so this holds however slow the machine is."""
    state, step_waits, counted_wait = tiny_state(), threading.Event(), Stager.counted_wait

    @contextmanager
    def announced_wait(stager):
        with counted_wait(stager):
            step_waits.set()
            yield

    monkeypatch.setattr(Stager, "counted_wait", announced_wait)
    slow = slow_background_copy(lambda: step_waits.wait(60) and time.sleep(0.1))
    with slow, CheckpointManager(tmp_path, state, overlap=True, **options) as manager:
        train_step(state)
        manager.maybe_save(1)
        before = manager.stats()
        train_step(state)
        for name in (f"{figure}_seconds", f"total_{figure}_seconds"):
            assert manager.stats()[name] >= before[name] + 0.1


def test_a_shard_is_hashed_while_later_ones_are_copied(tmp_path, monkeypatch):
    model = torch.nn.ParameterList(torch.ones(1 << 10) for _ in range(4))
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    hashed, copies, fill_header = threading.Event(), itertools.count(1), shards.fill_header
    monkeypatch.setattr(memory, "SHARD_BYTES", 4 << 10)
    monkeypatch.setattr(shards, "fill_header", lambda *arguments: hashed.set() or fill_header(*arguments))

    def hold_the_third():
        assert next(copies) != 3 or hashed.wait(60)

    with slow_background_copy(hold_the_third), CheckpointManager(tmp_path, state, overlap=True) as manager:
        manager.save(1, blocking=True)
    assert next(copies) > 4


def step_compiled(rank, folder):
    state = tiny_state()
    step = torch.compile(lambda: state["optimizer"].step(), backend="eager")
    state["model"](torch.randn(6, 4)).sum().backward()
    step(), step()
    expected = contents(state)
    with slow_background_copy(lambda: time.sleep(0.3)), CheckpointManager(folder, state, overlap=True) as manager:
        manager.save(1)
        step()
    assert_same(open_checkpoint(folder).read("model"), expected["model"])


def test_a_step_that_was_compiled_before_the_first_save_waits_too(tmp_path):
    run_ranks(1, step_compiled, tmp_path)


def offload_during_the_copy(rank, folder):
    weight = torch.nn.Parameter(torch.ones(10 << 20))  # large enough to be unmapped when it is freed
    optimizer = torch.optim.SGD([weight], 0.1, 0.9)
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    momentum, memmove = optimizer.state[weight]["momentum_buffer"], ctypes.memmove

    def offload_then_move(*arguments):
        momentum.data = momentum.data.clone()
        memmove(*arguments)

    ctypes.memmove = offload_then_move
    with CheckpointManager(folder, {"optimizer": optimizer}, overlap=True) as manager:
        manager.save(1)
    ctypes.memmove = memmove
    momentum.zero_()
    with CheckpointManager(folder, {"optimizer": optimizer}) as manager:
        manager.resume()
    assert optimizer.state[weight]["momentum_buffer"].eq(1).all()


def test_moving_an_optimizers_state_does_not_free_what_is_being_copied(tmp_path):
    run_ranks(1, offload_during_the_copy, tmp_path)
