"""A state whose parameters turn NaN displaces nothing, is passed over, and is raised on all ranks."""

import json
import math

import psutil
import pytest
import torch
from torch import nn

from distckpt import CheckpointManager, DivergedError, Keep, list_checkpoints, open_checkpoint
from distckpt.checkpointer import process
from distckpt.cli import run as run_command
from distckpt.format.shard import WINDOW
from tests.snapshots.jobs import Launcher, Loop, Training
from tests.support.cuda import run_on_cuda
from tests.support.faults import steps_in
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, contents, seed_everything, tiny_state, train_step


def spoil(model, value=math.nan):
    next(model.parameters()).data.view(-1)[-1] = value


def diverged_steps(directory):
    return [info.step for info in list_checkpoints(directory) if info.diverged]


def test_a_loop_that_goes_back_ends_as_an_undisturbed_one(tmp_path):
    whole = tiny_state()
    seed_everything(1)
    for _ in range(8):
        train_step(whole)

    state, events, faults = tiny_state(), [], {5}
    seed_everything(1)
    with CheckpointManager(tmp_path, state, keep=2, every=1, on_event=events.append) as manager:
        step = manager.resume()
        while step < 8:
            train_step(state)
            if (step := step + 1) in faults:
                faults.clear()
                spoil(state["model"])
            try:
                manager.maybe_save(step)
            except DivergedError as error:
                assert (error.step, error.parameters, step) == (5, ("model/0.weight",), 6)
                assert (steps_in(tmp_path), diverged_steps(tmp_path)) == ([3, 4, 5], [5])
                step = manager.resume()
    assert_same(contents(state), contents(whole))
    assert [(each.kind, each.step) for each in events if each.kind in ("diverged", "fell_back")] == [
        ("diverged", 5),
        ("fell_back", 4),
    ]


def test_only_the_newest_diverged_checkpoint_stays_and_it_is_neither_best_nor_mirrored(tmp_path, capsys):
    run, mirror = tmp_path / "run", tmp_path / "mirror"
    options = {"keep": Keep(last=1, every=2, best=1, metric="loss", mode="min"), "mirror": mirror}
    for attempt in range(3):
        state = tiny_state()
        with pytest.raises(DivergedError), CheckpointManager(run, state, **options) as manager:
            if not manager.resume():
                manager.save(1, metrics={"loss": 5})
                manager.wait()
            spoil(state["model"], math.inf)  # at once, before any step of the optimizer
            manager.save(2 + 2 * attempt, metrics={"loss": 0})
    assert (steps_in(run), diverged_steps(run), steps_in(mirror)) == ([1, 6], [6], [1])
    assert open_checkpoint(run).info.step == open_checkpoint(run, step="best").info.step == 1
    assert open_checkpoint(run / "step-00000006").read("model")["0.weight"].isinf().any()

    capsys.readouterr()
    run_command(["list", str(run), "--json"])
    listed = json.loads(capsys.readouterr().out)["checkpoints"]
    assert [(each["status"], each["resume"]) for each in listed] == [("complete", True), ("diverged", False)]
    run_command(["report", str(run)])
    assert "diverged at 6" in capsys.readouterr().out


def test_a_diverged_save_does_not_replace_a_sound_one_of_its_step(tmp_path):
    state = tiny_state()
    with CheckpointManager(tmp_path, state) as manager:
        train_step(state)
        manager.save(1)
        expected = contents(state)
        spoil(state["model"])
        with pytest.raises(DivergedError):
            manager.save(1, blocking=True)
        with pytest.raises(DivergedError):
            manager.save(1, blocking=True)
        assert manager.resume() == 1
    assert_same(contents(state), expected)


def test_a_resume_before_the_error_takes_its_place(tmp_path):
    state = tiny_state()
    with CheckpointManager(tmp_path, state) as manager:
        train_step(state)
        manager.save(1)
        spoil(state["model"])
        manager.save(2)
        assert manager.resume() == 1
        manager.save(3)


def test_with_nothing_sound_a_resume_in_mid_run_is_refused_and_a_restart_begins_at_0(tmp_path):
    state = tiny_state()
    with CheckpointManager(tmp_path, state) as manager:
        train_step(state)
        spoil(state["model"])
        with pytest.raises(DivergedError, match="by step 1"):
            manager.save(1, blocking=True)
        with pytest.raises(DivergedError, match="no sound checkpoint"):
            manager.resume()
    with CheckpointManager(tmp_path, tiny_state()) as manager:
        assert manager.resume() == 0


def diverges_at_3(manager, state):
    for step in range(manager.resume() + 1, 6):
        train_step(state)
        if step == 3:
            spoil(state["model"])
        manager.maybe_save(step)


def test_before_the_first_checkpoint_a_resume_in_mid_run_takes_the_last_sound_snapshot(tmp_path):
    state = tiny_state()
    with CheckpointManager(tmp_path, state, snapshot_every=1) as manager:
        with pytest.raises(DivergedError):
            diverges_at_3(manager, state)
        assert manager.resume() == len(state["progress"]["losses"]) == 2


def restarted(rank, directory, launcher, every):
    process.launcher = lambda: psutil.Process(launcher)
    state = tiny_state()
    with pytest.raises(DivergedError), CheckpointManager(directory, state, keep=1, every=every, snapshot_every=1) as m:
        if not m.resume():
            train_step(state)
            m.save(1)
        first = m.restored.step if m.restored else 0
        diverges_at_3(m, state)
    return first


@pytest.mark.parametrize("every", [3, 100])
def test_each_restart_takes_a_sound_state_and_a_divergence_that_repeats_prunes_nothing(tmp_path, every):
    launcher = Launcher()
    try:
        starts = [run_ranks(1, restarted, tmp_path, launcher.pid, every)[0] for _ in range(4)]
    finally:
        launcher.lose_memory()
        launcher.end()
    assert starts == [0, 2, 2, 1]
    assert (steps_in(tmp_path), diverged_steps(tmp_path)) == ([1, 3], [3])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.transitions = nn.Parameter(torch.zeros(4))
        self.register_buffer("mask", torch.full((4,), -math.inf))
        self.register_buffer("running", torch.zeros(4))


def test_masks_and_plain_values_are_sound_and_spare_nothing(tmp_path):
    for _ in range(2):
        model = Tagger()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        state = {"model": model, "optimizer": optimizer, "progress": {"loss": torch.zeros(())}}
        with CheckpointManager(tmp_path, state, keep=1) as manager:
            first = manager.resume() + 1
            model.transitions.data[0] = -math.inf
            for step in range(first, first + 3):
                (model.layer(torch.ones(4)) + model.transitions).logsumexp(0).backward()
                optimizer.step()
                manager.save(step)
                state["progress"]["loss"].fill_(math.nan)
    assert (steps_in(tmp_path), diverged_steps(tmp_path)) == ([6], [])


def test_the_last_checkpoint_with_a_finite_buffer_stays_until_the_buffer_heals(tmp_path):
    model = Tagger()
    with CheckpointManager(tmp_path, {"model": model}, keep=1) as manager:
        for step in range(1, 6):
            model.running[0] = math.nan if step > 2 else 0
            manager.save(step, blocking=True)
        assert steps_in(tmp_path) == [2, 5]
        model.running.zero_()
        manager.save(6)
    assert steps_in(tmp_path) == [6]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
def test_every_kind_of_value_that_is_not_finite_is_seen_and_the_largest_finite_ones_are_not(tmp_path, dtype):
    model = nn.ParameterList(torch.zeros(size, dtype=dtype) for size in (3, 2_200_001, 5))
    model[0].data[:2] = torch.tensor([torch.finfo(dtype).max, torch.finfo(dtype).min], dtype=dtype)
    with CheckpointManager(tmp_path, {"model": model}) as manager:
        manager.save(1, blocking=True)
        for step, value in enumerate([math.nan, -math.nan, math.inf, -math.inf], start=2):
            model[1].data[-1] = value
            with pytest.raises(DivergedError) as caught:
                manager.save(step, blocking=True)
            assert caught.value.parameters == ("model/1",)


def one_rank_diverges(rank, directory, kind, snapshot_every):
    training = Training(Loop(kind))
    manager = CheckpointManager(directory, training.state, keep=1, every=4, snapshot_every=snapshot_every)
    with pytest.raises(DivergedError) as caught:
        for step in range(manager.resume() + 1, 100):
            training.step(step)
            if step == 6 and rank == 1:
                weight = next(training.model.parameters()).data
                (weight.to_local() if kind == "fsdp" else weight)[0] = math.nan
            manager.maybe_save(step)
    listed = [(info.step, info.diverged) for info in list_checkpoints(directory)]
    back = manager.resume()
    manager.close()
    return step, caught.value.step, listed, back


@pytest.mark.parametrize(("kind", "snapshot_every", "seen_at"), [("ddp", None, 8), ("fsdp", 1, 6)])
def test_all_ranks_raise_in_the_same_call(tmp_path, kind, snapshot_every, seen_at):
    first, second = run_ranks(2, one_rank_diverges, tmp_path, kind, snapshot_every)
    assert first == second
    assert seen_at < first[0] <= seen_at + (snapshot_every or 4)
    assert first[1:] == (seen_at, [(4, False), (seen_at, True)], 4)


def on_a_device(rank, directory):
    model = nn.Linear(4, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with CheckpointManager(directory, {"model": model, "optimizer": optimizer}) as manager:
        manager.resume()
        optimizer.step()
        manager.maybe_save(1)
    with pytest.raises(DivergedError), CheckpointManager(directory, {"model": model}) as manager:
        assert manager.resume() == 1
        model.bias.data.fill_(math.nan)
        manager.maybe_save(2)


def test_parameters_on_a_device(tmp_path):
    run_on_cuda(1, on_a_device, tmp_path)
    assert (steps_in(tmp_path), diverged_steps(tmp_path)) == ([1, 2], [2])


@pytest.mark.parametrize("name, index", [("0", -1), ("1", 0), ("1", 4), ("1", 5), ("1", -1), ("2", 0), ("2", -1)])
def test_the_parameter_is_named_on_either_side_of_a_windows_edge(tmp_path, name, index):
    per_window = WINDOW // 4
    model = nn.ParameterList(torch.zeros(size) for size in (per_window - 5, per_window + 9, 7))
    with CheckpointManager(tmp_path, {"model": model}) as manager:
        manager.resume()
        manager.save(1, blocking=True)
        model[int(name)].data[index] = math.nan
        with pytest.raises(DivergedError) as raised:
            manager.save(2)
            manager.wait()
    assert raised.value.parameters == (f"model/{name}",)
