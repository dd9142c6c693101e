"""Which snapshot a resume takes, and which it must not."""

import json
import shutil

import pytest

from distckpt import list_checkpoints
from distckpt.cli import run as run_command
from tests.snapshots.jobs import SNAPSHOTS, Stepper, crash_after, crashed, die_together, written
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
from tests.support.ranks import run_ranks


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


def test_a_manager_without_the_option_says_so_and_its_save_removes_it(left_behind):
    with warnings_logged() as warnings:
        assert resumed(left_behind) == 2
    assert "snapshot of step 5" in "".join(warnings)
    saved(left_behind, 3)
    assert_tidy([left_behind], [2, 3])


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
    assert_tidy([tmp_path], [2])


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
    assert resumed(tmp_path) == 3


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
