"""`maybe_save` puts off what would fall between two micro-batches. The oracle is the job without distckpt."""

import os
import signal

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import distckpt
from distckpt import CheckpointManager
from distckpt.state.optim.accumulation import PATIENCE
from tests.state.common import whole
from tests.support.faults import steps_in, warnings_logged
from tests.support.ranks import run_ranks, try_ranks
from tests.support.training import assert_same

MICRO_BATCHES = 4


def build(layout=None, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    model = {None: lambda same: same, "ddp": DistributedDataParallel, "fsdp": fully_shard}[layout](model)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.1, **settings)}


def micro_batch(state, number, step=None):
    """The gradients of a step are left over until the next begins."""
    model, optimizer, is_last = state["model"], state["optimizer"], number % MICRO_BATCHES == 0
    if number % MICRO_BATCHES == 1:
        optimizer.zero_grad()
    if hasattr(model, "set_requires_gradient_sync"):
        model.set_requires_gradient_sync(is_last)
    model(torch.randn(3, 4)).square().sum().backward()
    if is_last:
        (step or optimizer.step)()


def stopped_and_resumed(rank, folder, layout):
    expected = build(layout)
    for number in range(1, 13):
        micro_batch(expected, number)
    with pytest.raises(distckpt.Preempted) as stop, CheckpointManager(folder, state := build(layout)) as manager:
        for number in range(manager.resume() + 1, 13):
            micro_batch(state, number)
            if (rank, number) == (1, 5):
                os.kill(os.getpid(), signal.SIGTERM)
            manager.maybe_save(number)
    assert stop.value.step in (8, 12)
    with CheckpointManager(folder, state := build(layout)) as manager:
        for number in range(manager.resume() + 1, 13):
            micro_batch(state, number)
    assert_same(whole(state["model"].state_dict()), whole(expected["model"].state_dict()))


def in_both_layouts(rank, root):
    for layout in ("ddp", "fsdp"):
        stopped_and_resumed(rank, root / layout, layout)


def test_a_sigterm_between_two_micro_batches_waits_for_the_step(tmp_path):
    run_ranks(2, in_both_layouts, tmp_path)


def saved_steps(folder, state, every, calls, work):
    with CheckpointManager(folder, state, every=every) as manager:
        manager.resume()
        saves = []
        for number, step in enumerate(calls, 1):
            work(number)
            is_announced, pending = manager.should_save(step), manager.maybe_save(step)
            assert is_announced == bool(pending)
            saves += [pending.step] if pending else []
    return saves


def test_a_save_that_is_due_waits_too_and_is_not_made_twice(tmp_path):
    state = build()
    assert saved_steps(tmp_path / "a", state, 6, range(1, 17), lambda number: micro_batch(state, number)) == [8, 12]
    state, steps = build(), [number // MICRO_BATCHES + 1 for number in range(1, 21)]
    assert saved_steps(tmp_path / "b", state, 2, steps, lambda number: micro_batch(state, number)) == [2, 4, 6]


def test_gradients_that_are_left_over_put_nothing_off(tmp_path):
    def step_or_evaluate(number):
        if number == 1:
            for each in range(1, MICRO_BATCHES + 1):
                micro_batch(state, each)
        with torch.no_grad():
            state["model"](torch.ones(4))

    state = build()
    assert saved_steps(tmp_path, state, 1, range(1, 4), step_or_evaluate) == [1, 2, 3]


def test_a_step_that_is_never_seen_is_not_waited_for_for_ever(tmp_path):
    state, calls = build(), range(1, PATIENCE + 9)
    saves = saved_steps(tmp_path, state, 4, calls, lambda _: state["model"](torch.ones(4)).sum().backward())
    assert saves == [PATIENCE + 1, PATIENCE + 4, PATIENCE + 8]


@pytest.mark.slow
def test_a_compiled_step_is_seen(tmp_path):
    state = build()
    step = torch.compile(state["optimizer"].step, backend="eager")
    assert saved_steps(tmp_path, state, 6, range(1, 17), lambda number: micro_batch(state, number, step)) == [8, 12]


def killed_inside_an_accumulation(_, folder, kill_at):
    state = build()
    group = state["optimizer"].param_groups[0]

    def step():  # torch refuses a capturable step on the CPU
        group["capturable"] = False
        state["optimizer"].step()
        group["capturable"] = True

    group["capturable"] = True
    with CheckpointManager(folder, state, snapshot_every=1) as manager:
        resumed = manager.resume()
        for number in range(resumed + 1, 13):
            micro_batch(state, number, step)
            manager.maybe_save(number)
            if number == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
    return resumed, state["model"].state_dict()


def test_no_snapshot_falls_inside_an_accumulation_of_a_capturable_optimizer(tmp_path):
    expected = build()
    for number in range(1, 13):
        micro_batch(expected, number)
    try_ranks(1, killed_inside_an_accumulation, tmp_path, 7)
    ((resumed, weights),) = run_ranks(1, killed_inside_an_accumulation, tmp_path, None)
    assert resumed == 4
    assert_same(weights, expected["model"].state_dict())


@pytest.mark.parametrize(("options", "saved"), [({"snapshot_every": 1}, 4), ({"every": 4}, 4), ({}, 6)])
def test_a_close_inside_an_accumulation_saves_its_beginning_if_it_can(tmp_path, options, saved):
    with warnings_logged() as logged, CheckpointManager(tmp_path, state := build(), **options) as manager:
        for number in range(manager.resume() + 1, 7):
            micro_batch(state, number)
            manager.maybe_save(number)
    assert steps_in(tmp_path) == [saved]
    assert not logged
    expected = build()
    for number in range(1, 9):
        micro_batch(expected, number)
    with CheckpointManager(tmp_path, state := build()) as manager:
        for number in range(manager.resume() + 1, 9):
            micro_batch(state, number)
    assert_same(state["model"].state_dict(), expected["model"].state_dict())


def test_a_close_after_steps_that_were_not_seen_saves_them(tmp_path):
    def work(number):
        state["model"](torch.ones(4)).sum().backward()
        if number <= 2:
            state["optimizer"].step()

    state = build()
    assert saved_steps(tmp_path, state, 2, range(1, 6), work) == [2]
    assert steps_in(tmp_path) == [2, 5]


def test_a_step_that_a_scaler_has_skipped_is_no_accumulation(tmp_path):
    def work(number):
        optimizer.zero_grad()
        scaler.scale(state["model"](torch.ones(4)).sum() * (torch.inf if number in (1, 3, 4) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()

    state = build() | {"scaler": torch.amp.GradScaler("cpu")}
    optimizer, scaler = state["optimizer"], state["scaler"]
    assert saved_steps(tmp_path, state, 1, range(1, 6), work) == [1, 2, 3, 4, 5]
