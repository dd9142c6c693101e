"""Snapshots in a run folder that is old, full, read-only, emptied, or holds odd files."""

import ctypes
import os
import shutil
from pathlib import Path

import pytest

from distckpt import list_checkpoints
from tests.snapshots.jobs import SNAPSHOTS, Launcher, Stepper, crash_after, crashed, die_together, written
from tests.support.faults import (
    assert_tidy,
    hang,
    intercepted,
    mount_small_disk,
    resumed,
    saved,
    steps_in,
    warnings_logged,
)
from tests.support.ranks import run_ranks

# Written by that commit: a checkpoint of step 1, a pinned save of step 3 that was cut short, and a snapshot of step 6.
RELEASED = Path(__file__).parent / "fixtures" / "2820437"
MEGABYTE = {"size": 1 << 18}


def resume(rank, directory, launcher=None):
    return Stepper(directory, launcher).get()


def test_what_the_first_release_with_snapshots_wrote_is_resumed(tmp_path):
    run = shutil.copytree(RELEASED, tmp_path / "run")
    with Stepper(run, size=64) as job:
        assert job.get() == 6
        job.put(7)
    info = list_checkpoints(run)[1]
    assert (info.step, info.pinned, info.metrics) == (3, True, {"loss": 0.5, "accuracy": 0.9})
    assert_tidy([run], [1, 3, 7])


@pytest.mark.parametrize("from_memory", [True, False])
def test_removing_what_is_not_hidden_means_starting_afresh(tmp_path, launcher, from_memory):
    crashed(1, crash_after, tmp_path, launcher.pid, [1, 2])
    if not from_memory:
        launcher.end()
    for path in tmp_path.glob("[!.]*"):
        path.unlink()
    assert run_ranks(1, resume, tmp_path, launcher.pid if from_memory else None) == [0]
    launcher.end()
    saved(tmp_path, 1)
    assert_tidy([tmp_path], [1])


def lose_the_hidden_folder(rank, directory, launcher):
    job = Stepper(directory, launcher)
    job.advance(1)
    shutil.rmtree(directory / SNAPSHOTS)
    job.advance(2, 3)
    die_together()


def test_a_live_job_puts_its_token_back(tmp_path, launcher):
    crashed(1, lose_the_hidden_folder, tmp_path, launcher.pid)
    assert run_ranks(1, resume, tmp_path, launcher.pid) == [3]


def make_huge(path):
    path.touch()
    os.truncate(path, 1 << 40)


@pytest.mark.parametrize(
    "make", [make_huge, os.mkfifo, os.mkdir, lambda path: path.symlink_to(path)], ids=["huge", "fifo", "folder", "loop"]
)
def test_an_odd_note_is_passed_over_and_the_job_takes_snapshots(left_behind, make):
    (path,) = (left_behind / SNAPSHOTS).glob("*/snapshot.json")
    path.unlink()
    make(path)
    (left_behind / SNAPSHOTS / "snapshot-00000009-0badf00d").touch()
    with Stepper(left_behind) as job:
        assert job.get() == 2
        job.advance(3)
        assert job.stats()["snapshot_step"] == 3


def test_a_fifo_as_the_token_does_not_block(left_behind):
    (token,) = (left_behind / SNAPSHOTS).glob("*.held")
    token.unlink()
    os.mkfifo(token)
    assert run_ranks(1, resume, left_behind, timeout=30) == [5]


def on_a_small_disk(rank, source, disk, megabytes, function):
    if not mount_small_disk(disk, int(megabytes * 2**20)):
        return None
    shutil.copytree(source, disk, dirs_exist_ok=True)
    return function(disk)


def run_on_a_small_disk(source, megabytes, function):
    (result,) = run_ranks(1, on_a_small_disk, source, source.parent / "disk", megabytes, function)
    return pytest.skip("mounting is not allowed here") if result is None else result


def resume_and_save_twice(disk):
    with Stepper(disk, keep=1, **MEGABYTE) as job:
        mark = job.get()
        job.put(8, blocking=True)
        job.put(9)
    assert_tidy([disk], [9])
    return mark


def crash_in_a_save(rank, directory, launcher):
    with intercepted(directory, hang, ["pwrite"]):
        job = Stepper(directory, launcher, **MEGABYTE)
        job.put(job.get() + 1)
        die_together()


@pytest.mark.parametrize("owes_a_save", [False, True])
def test_a_disk_with_room_for_one_and_a_half_more_than_keep_goes_on_saving(tmp_path, launcher, owes_a_save):
    saved(run := tmp_path / "run", 1, **MEGABYTE)
    if owes_a_save:
        crashed(1, crash_in_a_save, run, launcher.pid)
    else:
        crashed(1, crash_after, run, launcher.pid, [2], MEGABYTE)
    launcher.end()
    assert (steps_in(run), written(run)) == ([1], [2])
    assert run_on_a_small_disk(run, 2.6, resume_and_save_twice) == 2


def resume_read_only(disk):
    remount_read_only = ctypes.c_ulong(0x21)
    assert ctypes.CDLL(None).mount(None, os.fsencode(disk), None, remount_read_only, None) == 0
    with Stepper(disk, size=64) as job:
        return job.get(), resumed(disk, size=64), steps_in(disk)


def test_a_read_only_run_is_resumed_although_its_snapshot_owes_a_save(tmp_path):
    assert run_on_a_small_disk(shutil.copytree(RELEASED, tmp_path / "run"), 1, resume_read_only) == (6, 6, [1])


def leave_a_snapshot_that_does_not_fit(disk):
    launcher = Launcher()
    try:
        with pytest.raises(ZeroDivisionError), Stepper(disk, launcher.pid, **MEGABYTE) as job:
            job.advance(job.get() + 1)
            raise ZeroDivisionError
    finally:
        launcher.end()
    with warnings_logged() as warnings:
        return Stepper(disk, os.getpid(), **MEGABYTE).get(), written(disk), warnings


def test_the_next_resume_reports_a_write_of_the_keepers_that_failed(tmp_path):
    saved(run := tmp_path / "run", 1, **MEGABYTE)
    mark, steps, [warning] = run_on_a_small_disk(run, 1.5, leave_a_snapshot_that_does_not_fit)
    assert (mark, steps) == (1, [])
    assert "could not be written" in warning
    assert "No space left" in warning
