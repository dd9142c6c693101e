"""A clean `close` saves the last step that `maybe_save` saw, and never other weights under its number."""

from contextlib import suppress
from datetime import timedelta

import pytest
import torch

from distckpt import CheckpointError, CheckpointManager, list_checkpoints
from tests.snapshots.jobs import Loop, Training
from tests.support.faults import intercepted, refuse, steps_in, warnings_logged
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, contents, tiny_state, train_step


def train(manager, state, steps):
    for step in range(manager.resume() + 1, steps + 1):
        train_step(state)
        manager.maybe_save(step, metrics={"loss": torch.tensor(float(step))})
    return contents(state)


def swap_in_an_average(state):
    for parameter in state["model"].parameters():
        parameter.data = parameter.data * 0.99


def resumed(directory):
    state = tiny_state(seed=1)
    with CheckpointManager(directory, state) as manager:
        return manager.resume(), contents(state)


@pytest.mark.parametrize("options", [{}, {"every": 5, "snapshot_every": 2}, {"every": 5, "snapshot_every": 1}])
def test_the_last_step_is_saved_with_its_metrics(tmp_path, options):
    state = tiny_state()
    with CheckpointManager(tmp_path, state, keep=1, **options) as manager:
        expected = train(manager, state, 7)
        torch.rand(1)
    assert_same(resumed(tmp_path), (7, expected))
    assert [(info.step, info.metrics) for info in list_checkpoints(tmp_path)] == [(7, {"loss": 7.0})]
    assert not (tmp_path / ".distckpt-snapshots").exists()


def test_the_steps_snapshot_is_committed_whatever_has_changed_since(tmp_path):
    state = tiny_state()
    with CheckpointManager(tmp_path, state, snapshot_every=1) as manager:
        expected = train(manager, state, 3)
        swap_in_an_average(state)
        state["progress"]["losses"].clear()
    assert_same(resumed(tmp_path), (3, expected))


def replace_a_layer(state):
    state["model"][3] = torch.nn.Linear(8, 3)


@pytest.mark.parametrize(
    "change", [swap_in_an_average, train_step, replace_a_layer, lambda state: state["model"].half()]
)
def test_changed_parameters_are_not_saved_and_it_says_so(tmp_path, change):
    state = tiny_state()
    with warnings_logged() as logged, CheckpointManager(tmp_path, state, every=2) as manager:
        train(manager, state, 3)
        change(state)
    assert steps_in(tmp_path) == [2]
    assert ["Step 3 is not saved" in each for each in logged] == [True]


@pytest.mark.parametrize("ending", ["saved", "went back", "exception", "never"])
def test_nothing_more_is_saved(tmp_path, ending):
    state = tiny_state()
    with suppress(KeyError), warnings_logged() as logged:
        manager = CheckpointManager(tmp_path, state, every=timedelta.max if ending == "never" else 2)
        try:
            train(manager, state, 3)
            if ending == "saved":
                manager.save(3)
            elif ending == "went back":
                manager.resume()
            elif ending == "exception":
                raise KeyError
        finally:
            manager.close()
    assert manager.stats().get("saves") == {"saved": 2, "never": None}.get(ending, 1)
    assert not logged


def test_leaving_with_by_exit_saves_too(tmp_path):
    state = tiny_state()
    with pytest.raises(SystemExit), CheckpointManager(tmp_path, state) as manager:
        expected = train(manager, state, 3)
        raise SystemExit(0)
    assert_same(resumed(tmp_path), (3, expected))


def test_a_job_that_runs_inside_an_except_block_is_not_failing(tmp_path):
    state = tiny_state()
    try:
        raise MemoryError
    except MemoryError:
        with CheckpointManager(tmp_path, state) as manager:
            train(manager, state, 3)
    assert steps_in(tmp_path) == [3]


def test_a_last_save_that_fails_is_raised(tmp_path):
    state = tiny_state()
    manager = CheckpointManager(tmp_path, state)
    train(manager, state, 3)
    with intercepted(tmp_path, refuse(only=".safetensors")), pytest.raises(CheckpointError, match="step 3 failed"):
        manager.close()


def ends_after_an_evaluation(rank, directory, kind, changes):
    training = Training(Loop(kind))
    with CheckpointManager(directory, training.state) as manager:
        for step in range(manager.resume() + 1, 4):
            training.step(step)
            manager.maybe_save(step)
        digest = training.digest()
        with torch.no_grad():
            training.model(torch.ones(1, 4))
            if changes and rank == 1:
                next(training.model.parameters()).add_(1)
    again = Training(Loop(kind))
    with CheckpointManager(directory, again.state) as manager:
        return manager.resume(), again.digest() == digest


@pytest.mark.parametrize(("kind", "changes", "expected"), [("fsdp", False, (3, True)), ("ddp", True, (0, False))])
def test_the_ranks_decide_together(tmp_path, kind, changes, expected):
    assert run_ranks(2, ends_after_an_evaluation, tmp_path, kind, changes) == [expected] * 2


def closes_after_the_process_group(rank, directory, kind):
    training = Training(Loop(kind))
    with CheckpointManager(directory, training.state) as manager:
        training.step(1)
        manager.maybe_save(1)
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_the_process_group_may_be_destroyed_first(tmp_path, kind):
    run_ranks(2, closes_after_the_process_group, tmp_path, kind)
    assert steps_in(tmp_path) == [1]


def ends_after_uneven_loops(rank, directory, steps):
    state = tiny_state()
    with warnings_logged() as logged, CheckpointManager(directory, state, every=2) as manager:
        manager.resume()
        for step in (1, 2):
            manager.maybe_save(step)
        manager.maybe_save(steps[rank])
    return ["different steps" in each for each in logged]


def test_ranks_that_end_at_different_steps_save_neither(tmp_path):
    assert run_ranks(2, ends_after_uneven_loops, tmp_path, (3, 5)) == [[True], []]
    assert steps_in(tmp_path) == [2]
