"""Which snapshot a resume takes, and which it must not."""

import faulthandler
import json
import os
import resource
import shutil
import sys
from contextlib import suppress

import pytest
import torch

from distckpt import CheckpointManager, list_checkpoints
from distckpt.checkpointer import ending
from distckpt.cli import run as run_command
from tests.launcher.jobs import running
from tests.snapshots.jobs import (
    SNAPSHOTS,
    Loop,
    Stepper,
    Training,
    append,
    crash_after,
    crashed,
    die_together,
    join_launcher,
    records,
    train,
    uninterrupted,
    written,
)
from tests.support.faults import (
    assert_tidy,
    flip,
    hang,
    intercepted,
    resumed,
    saved,
    steps_in,
    warnings_logged,
)
from tests.support.ranks import run_ranks, try_ranks


def resume(rank, directory, launcher=None, options=None):
    with Stepper(directory, launcher, **options or {}) as job:
        return job.get()


def listing(capsys, directory, *flags):
    capsys.readouterr()
    assert run_command(["list", str(directory), *flags]) == 0
    return capsys.readouterr().out


def test_the_next_job_takes_the_written_snapshot_on_any_number_of_ranks(left_behind):
    assert (steps_in(left_behind), written(left_behind)) == ([2], [5])
    assert run_ranks(3, resume, left_behind) == [5, 5, 5]
    with Stepper(left_behind) as job:  # which finds it too, since a job that only reads removes nothing
        assert job.peek("progress") == {"mark": 5}
        assert job.get() == 5
        assert (job.restored.step, job.restored.world_size) == (5, 2)
        assert (job.stats()["durable_step"], job.stats()["restarts"]) == (2, 2)


def test_list_shows_it(left_behind, capsys):
    document = json.loads(listing(capsys, left_behind, "--json"))
    assert [(each["step"], each["status"], each["resume"]) for each in document["snapshots"]] == [(5, "complete", True)]
    assert [each["step"] for each in document["checkpoints"]] == [2]
    (line,) = [line for line in listing(capsys, left_behind).splitlines() if "<-" in line]
    assert line.split()[0] == "5"
    assert "snapshot" in line


def test_a_manager_without_the_option_resumes_it_and_its_save_removes_it(left_behind):
    assert resumed(left_behind) == 5
    saved(left_behind, 6)
    assert_tidy([left_behind], [2, 6])


def test_it_takes_no_place_in_keep_and_goes_with_the_next_commit(left_behind):
    with Stepper(left_behind, keep=1) as job:
        assert job.get() == 5
        job.advance(6, 7)
        job.wait()
        assert (steps_in(left_behind), written(left_behind)) == ([2], [5])
        job.put(8)
        job.wait()
        assert (steps_in(left_behind), written(left_behind)) == ([8], [])
    assert_tidy([left_behind], [8])


@pytest.mark.parametrize("file", ["*-00000.safetensors", "manifest.json", "snapshot.json"])
@pytest.mark.parametrize("harm", [flip, lambda path: path.unlink()], ids=["flipped", "missing"])
def test_a_damaged_one_is_passed_over(left_behind, file, harm):
    (path,) = (left_behind / SNAPSHOTS).glob(f"*/{file}")
    harm(path)
    assert resume(0, left_behind) == 2


def test_one_whose_checkpoint_is_gone_is_passed_over(left_behind):
    shutil.rmtree(left_behind / "step-00000002")
    assert resume(0, left_behind) == 0


def test_a_damaged_one_with_no_checkpoint_leaves_the_state_alone(tmp_path, launcher):
    crashed(1, crash_after, tmp_path, launcher.pid, [1, 2], {"size": 1 << 18})
    launcher.end()
    flip(next((tmp_path / SNAPSHOTS).glob("*/*-00000.safetensors")), -100_000)
    assert resume(0, tmp_path, None, {"size": 1 << 18}) == 0


def roll_back(rank, directory, launcher):
    job = Stepper(directory, launcher)
    assert job.get(0) == 0
    job.advance(1)
    die_together()


def save_next(rank, directory, launcher):
    with Stepper(directory, launcher) as job:
        job.put(step := job.get() + 2)
    return step


def test_a_rollback_drops_it_and_is_itself_continued(left_behind, launcher, capsys):
    crashed(2, roll_back, left_behind, launcher.pid)
    assert written(left_behind) == []
    assert run_ranks(1, save_next, left_behind, launcher.pid) == [3]
    checkpoints = json.loads(listing(capsys, left_behind, "--json"))["checkpoints"]
    assert [(each["step"], each["status"]) for each in checkpoints] == [(2, "rolled back"), (3, "complete")]


def test_a_job_that_is_running_goes_back_to_its_checkpoint_and_lends_no_snapshot(tmp_path):
    with Stepper(tmp_path, every=2) as job:
        job.resume()
        job.advance(1, 2, 3)
        job.wait()
        assert resume(0, tmp_path) == 2  # through the same keeper
        assert run_ranks(1, resume, tmp_path) == [2]
        assert job.peek("progress") == {"mark": 2}
        assert job.get() == 2
        job.advance(3)
    assert_tidy([tmp_path], [2, 3])


def test_deleting_the_run_folder_means_starting_afresh(tmp_path, launcher):
    run = tmp_path / "run"
    crashed(1, crash_after, run, launcher.pid, [1, 2])
    shutil.rmtree(run)
    assert run_ranks(1, resume, run, launcher.pid) == [0]
    launcher.end()
    assert not run.exists()


def test_a_commit_by_another_job_outdates_the_one_in_memory(left_behind, launcher):
    crashed(1, crash_after, left_behind, launcher.pid, [6, 7])
    token = shutil.copytree(left_behind / SNAPSHOTS, left_behind.parent / "token")
    saved(left_behind, 3)
    shutil.copytree(token, left_behind / SNAPSHOTS)  # as on a disk that was away
    assert run_ranks(1, resume, left_behind, launcher.pid) == [3]


def test_if_the_keeper_dies_too_the_checkpoint_stands(tmp_path, launcher):
    saved(tmp_path, 1)
    crashed(1, crash_after, tmp_path, launcher.pid, [2, 3])
    launcher.lose_memory()
    assert run_ranks(1, save_next, tmp_path, launcher.pid) == [3]
    assert_tidy([tmp_path], [1, 3])


def resume_and_close(rank, directory, launcher):
    with warnings_logged() as warnings:
        return resume(rank, directory, launcher), warnings


def test_one_that_nothing_has_followed_outlasts_a_clean_end(tmp_path, launcher):
    crashed(1, crash_after, tmp_path, launcher.pid, [1, 2])
    ((mark, [warning]),) = run_ranks(1, resume_and_close, tmp_path, launcher.pid)
    launcher.end()
    assert (mark, written(tmp_path)) == (2, [2])
    assert "only in a snapshot" in warning


def crash_after_the_loop(rank, directory, launcher):
    join_launcher(launcher)
    training = Training(Loop())
    manager = CheckpointManager(directory, training.state, snapshot_every=1)
    for step in range(manager.resume() + 1, 4):
        training.step(step)
        manager.maybe_save(step, metrics={"loss": step})
    manager.wait()
    die_together()


def evaluate_then_run_the_empty_loop(rank, directory, launcher):
    join_launcher(launcher)
    training = Training(Loop())
    with CheckpointManager(directory, {"model": training.model}, snapshot_every=1) as manager:
        assert manager.resume() == 3
    assert list_checkpoints(directory) == []
    return train(rank, directory, Loop(steps=3), {}), uninterrupted(rank, Loop(steps=3))


def test_a_restart_with_no_step_left_makes_the_last_snapshot_a_checkpoint(tmp_path, launcher):
    crashed(2, crash_after_the_loop, tmp_path, launcher.pid)
    for (first, digest), expected in run_ranks(2, evaluate_then_run_the_empty_loop, tmp_path, launcher.pid):
        assert (first, digest) == (3, expected)
    assert [(info.step, info.metrics) for info in list_checkpoints(tmp_path)] == [(3, {"loss": 3})]


def crash_in_a_save(rank, directory, launcher):
    with intercepted(directory, hang, ["replace"]):
        job = Stepper(directory, launcher)
        job.get()
        job.advance(2)
        job.put(3, pin=True, metrics={"loss": 0.5})
        job.record(3, {"accuracy": 0.9})
        job.advance(4, 5, 6)
        die_together()


@pytest.mark.parametrize("from_memory", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_save_that_was_cut_short_is_finished(tmp_path, launcher, from_memory):
    saved(tmp_path, 1)
    crashed(2, crash_in_a_save, tmp_path, launcher.pid)
    assert steps_in(tmp_path) == [1]
    if not from_memory:
        launcher.end()
    assert run_ranks(1, resume, tmp_path, launcher.pid if from_memory else None, {"keep": 1}) == [6]
    assert steps_in(tmp_path) == [3]
    assert not list(tmp_path.glob("step-*/*.tmp"))
    info = list_checkpoints(tmp_path)[-1]
    assert (info.step, info.pinned, info.metrics) == (3, True, {"loss": 0.5, "accuracy": 0.9})
    assert resumed(tmp_path, 3) == 3


def raise_at_once(rank, directory, launcher):
    with warnings_logged() as warnings, pytest.raises(ZeroDivisionError), Stepper(directory, launcher) as job:
        mark = job.get()
        raise ZeroDivisionError
    return mark, warnings


def test_after_two_attempts_have_raised_at_once_the_checkpoint_is_taken(tmp_path, launcher, capsys):
    saved(tmp_path, 1)
    crashed(1, crash_after, tmp_path, launcher.pid, [2, 3])
    attempts = [run_ranks(1, raise_at_once, tmp_path, launcher.pid)[0] for _ in range(3)]
    assert [mark for mark, _ in attempts] == [3, 3, 1]
    assert [len(warnings) for _, warnings in attempts] == [0, 0, 1]
    assert "snapshot: given up" in listing(capsys, tmp_path)

    crashed(1, crash_after, tmp_path, launcher.pid, [2])
    assert run_ranks(1, resume, tmp_path, launcher.pid) == [2]
    assert written(tmp_path) == [3]
    saved(tmp_path, 2)
    assert_tidy([tmp_path], [1, 2])


@pytest.mark.slow
def test_a_bucket_as_the_directory(s3_url, launcher):
    crashed(2, crash_after, s3_url, launcher.pid, [1, 2, 3], {"every": 2})
    launcher.end()
    assert run_ranks(2, save_next, s3_url, None) == [5, 5]
    assert steps_in(s3_url) == [2, 5]


def test_a_newer_commit_in_the_mirror_outdates_it(left_behind, tmp_path):
    mirror = shutil.copytree(left_behind, tmp_path / "mirror")
    assert resume(0, left_behind, None, {"mirror": mirror}) == 5
    saved(mirror, 4)
    assert resume(0, left_behind, None, {"mirror": mirror}) == 4


def exit_in_with(job):
    with suppress(SystemExit), job:
        sys.exit(1)


def exit_without_closing(job):
    """What the exit hook does, which knows of no exception."""
    ending.shutdown(job._checkpointer)


def abort(job):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.disable()
    os.abort()


def abort_in_the_second_step(job):
    job.maybe_save(job.restored.step + 1)
    abort(job)


def resume_and_end(rank, directory, launcher, ending):
    job = Stepper(directory, launcher, snapshot_every=100)
    append(directory / ".distckpt-test", job.get())
    ending(job)


@pytest.mark.parametrize(
    ("ending", "marks"),
    [
        (exit_in_with, [3, 3, 1]),
        (abort, [3, 3, 3, 1]),
        pytest.param(exit_without_closing, [3, 3, 3, 1], marks=pytest.mark.slow),
        (abort_in_the_second_step, [3, 3, 3, 3]),
        pytest.param(Stepper.close, [3, 3, 3, 3], marks=pytest.mark.slow),
    ],
)
def test_the_endings_that_count_against_a_snapshot(tmp_path, launcher, ending, marks):
    saved(tmp_path, 1)
    crashed(1, crash_after, tmp_path, launcher.pid, [2, 3])
    for _ in marks:
        assert try_ranks(1, resume_and_end, tmp_path, launcher.pid, ending)[0].error is None
    assert records(tmp_path / ".distckpt-test") == marks


@pytest.mark.slow
def test_only_the_last_one_that_was_given_up_stays(tmp_path, launcher):
    saved(tmp_path, 1)
    for step in (2, 3):
        crashed(1, crash_after, tmp_path, launcher.pid, [step])
        assert [run_ranks(1, raise_at_once, tmp_path, launcher.pid)[0][0] for _ in range(3)] == [step, step, 1]
        assert written(tmp_path) == [step]


@pytest.mark.parametrize(
    ("between", "mark"),
    [
        (lambda job: None, 5),
        (lambda job: torch.nn.Linear(1, 1)(torch.ones(1)), 2),
        (lambda job: job.state["weights"].add_(1), 2),
        (lambda job: job.maybe_save(6), 2),
    ],
    ids=["nothing", "a forward pass", "new weights", "maybe_save"],
)
def test_a_second_resume_goes_back_to_the_checkpoint_once_training_has_begun(left_behind, between, mark):
    with Stepper(left_behind, snapshot_every=100) as job:
        assert job.get() == 5
        between(job)
        assert job.get() == mark


def test_a_resume_in_two_parts_takes_both_from_the_snapshot(left_behind):
    with Stepper(left_behind) as job:
        assert job.resume(skip=["progress"]) == 5
        job.state["weights"].mul_(1)  # as wrapping a model may
        assert job.resume(skip=["weights"]) == 5


def resume_and_save_without_the_option(rank, directory, launcher):
    with Stepper(directory, launcher, snapshot_every=None) as job:
        job.put((mark := job.get()) + 1)
    return mark


def test_a_manager_without_the_option_takes_the_one_in_memory_and_its_save_frees_it(tmp_path, launcher):
    saved(tmp_path, 1)
    crashed(2, crash_after, tmp_path, launcher.pid, [2, 3])
    keeper = launcher.keeper()
    assert run_ranks(2, resume_and_save_without_the_option, tmp_path, launcher.pid) == [3, 3]
    assert not running([keeper])
    assert_tidy([tmp_path], [1, 4])


def leave_by_exit(rank, directory, launcher):
    with suppress(SystemExit), Stepper(directory, launcher) as job:
        job.advance(1, 2)
        sys.exit(0)


def test_leaving_with_by_exit_keeps_the_last_step(tmp_path, launcher):
    run_ranks(1, leave_by_exit, tmp_path, launcher.pid)
    launcher.end()
    assert resumed(tmp_path) == 2


def close_with_other_weights(rank, directory, launcher):
    join_launcher(launcher)
    training = Training(Loop("plain"))
    with CheckpointManager(directory, training.state, snapshot_every=2) as manager:
        for step in (1, 2, 3):
            training.step(step)
            manager.maybe_save(step)
        for parameter in training.model.parameters():
            parameter.data.zero_()


def test_a_close_that_cannot_save_the_last_step_leaves_the_snapshot(tmp_path, launcher):
    run_ranks(1, close_with_other_weights, tmp_path, launcher.pid)
    launcher.end()
    assert (steps_in(tmp_path), written(tmp_path)) == ([], [2])
