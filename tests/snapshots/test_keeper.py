"""The keeper as a process: what it is, whom it serves, and when it ends."""

import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import distckpt
from distckpt.snapshots.keeper import client
from distckpt.snapshots.slots import Slots
from distckpt.storage import open_storage
from tests.launcher.jobs import running
from tests.snapshots.jobs import (
    SNAPSHOTS,
    Stepper,
    crash_after,
    crashed,
    die_together,
    join_launcher,
    keepers_of,
    slot_bytes,
    written,
)
from tests.support.faults import Job, assert_tidy, die
from tests.support.ranks import run_ranks

NOBODY = 65534


def resume(rank, directory, launcher):
    return Stepper(directory, launcher).get()


def test_it_has_no_torch_and_no_pipe_and_outlives_the_signals_of_a_stop(tmp_path, launcher):
    crashed(1, crash_after, tmp_path, launcher.pid, [1, 2, 3])
    keeper = launcher.keeper()
    assert not any("torch" in mapping.path for mapping in keeper.memory_maps())
    assert not any("pipe:" in os.readlink(path) for path in Path(f"/proc/{keeper.pid}/fd").iterdir())
    assert os.getsid(keeper.pid) != os.getsid(0)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        keeper.send_signal(number)
    launcher.end()
    assert written(tmp_path) == [3]


def test_it_does_not_bring_back_a_folder_that_was_deleted(tmp_path, launcher):
    crashed(1, crash_after, tmp_path / "run", launcher.pid, [1])
    shutil.rmtree(tmp_path / "run")
    launcher.end()
    assert not (tmp_path / "run").exists()


def test_other_jobs_and_other_folders_see_nothing(tmp_path, new_launcher):
    ours, theirs = new_launcher(), new_launcher()
    crashed(1, crash_after, tmp_path / "run", ours.pid, [1, 2])
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert run_ranks(1, resume, tmp_path / "run", theirs.pid) == [0]
    assert run_ranks(1, resume, tmp_path / "copy", ours.pid) == [0]
    assert run_ranks(1, resume, tmp_path / "run", ours.pid) == [2]


def fetch_as(_, user, keeper, folder):
    os.seteuid(user)
    client.check_same_user = lambda link: None  # the keeper's own check must be enough
    try:
        return len(client.request(keeper, 60, "fetch", folder=folder, reader=[1, 0])[0])
    except ConnectionError:
        return None
    finally:
        os.seteuid(0)


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to be another user")
def test_another_user_gets_nothing(tmp_path, launcher):
    crashed(1, crash_after, tmp_path, launcher.pid, [1])
    folder = open_storage(tmp_path).identity()
    assert run_ranks(1, fetch_as, NOBODY, launcher.name, folder) == [None]
    assert run_ranks(1, fetch_as, 0, launcher.name, folder) == [2]


def outlive_the_keeper(rank, directory, launcher):
    job = Stepper(directory, launcher)
    job.advance(1)
    (keeper,) = keepers_of(launcher)
    keeper.kill()
    assert not running([keeper])
    job.advance(2)
    die_together()


def test_one_that_dies_is_replaced_at_the_next_snapshot(tmp_path, launcher):
    crashed(1, outlive_the_keeper, tmp_path, launcher.pid)
    assert run_ranks(1, resume, tmp_path, launcher.pid) == [2]


def slots_here():
    return slot_bytes(os.getpid())


def test_a_clean_end_leaves_nothing(tmp_path):
    with Stepper(tmp_path, every=2) as job:
        job.advance(1, 2, 3)
        keepers = keepers_of(os.getpid())
        assert len(keepers) == 1
    assert not running(keepers)
    assert not slots_here()
    assert_tidy([tmp_path], [2, 3])


def test_without_the_option_there_is_none_of_it(tmp_path):
    with Job(tmp_path, every=2) as job:
        job.resume()
        for step in (1, 2, 3):
            job.maybe_save(step)
        assert (keepers_of(os.getpid()), slots_here()) == ([], [])
        assert not (tmp_path / SNAPSHOTS).exists()
        assert not any("snapshot" in name for name in job.stats())


SCRIPT = """
import os, sys, distckpt
def main():
    manager = distckpt.CheckpointManager(sys.argv[1], {"progress": {}}, snapshot_every=1)
    manager.maybe_save(manager.resume() + 1)
print(os.getpid())
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "steps"), [("", []), ("sys.exit(3)", [1]), ("1 / 0", [1])])
def test_a_script_that_never_closes_leaves_its_snapshot_if_it_fails(tmp_path, ending, steps):
    script = subprocess.run([sys.executable, "-c", SCRIPT + ending, tmp_path], capture_output=True, timeout=120)
    assert not running(keepers_of(int(script.stdout)))
    assert written(tmp_path) == steps, script.stderr
    assert (tmp_path / SNAPSHOTS).exists() == bool(steps)


def kept_slots(launcher):
    return len(slot_bytes(launcher.keeper().pid))


def die_before_having_slots(rank, directory, launcher):
    """Rank 0 dies, once rank 1 has given its slots to the keeper."""
    reserve = Slots.reserve

    def reserve_or_die(*arguments):
        if rank == 1:
            reserve(*arguments)
        die_together()

    with mock.patch.object(Slots, "reserve", reserve_or_die):
        crash_after(rank, directory, launcher, [1])


def test_ranks_that_keep_dying_before_their_first_snapshot_add_no_slots(tmp_path, launcher):
    for _ in range(2):
        crashed(2, die_before_having_slots, tmp_path, launcher.pid)
        assert kept_slots(launcher) == 2


def test_it_lets_go_of_the_slots_that_fewer_ranks_do_not_need(tmp_path, launcher):
    crashed(2, crash_after, tmp_path, launcher.pid, [1, 2, 3])
    assert kept_slots(launcher) == 4
    crashed(1, crash_after, tmp_path, launcher.pid, [4, 5])
    assert kept_slots(launcher) == 3  # both ranks' parts of the snapshot that was resumed, and a free one
    assert run_ranks(1, resume, tmp_path, launcher.pid)[0] in (4, 5)


def test_it_writes_and_drops_the_folders_of_earlier_attempts(tmp_path, launcher):
    for attempt in range(3):
        crashed(1, crash_after, tmp_path / str(attempt), launcher.pid, [1, 2])
        assert kept_slots(launcher) == 2
    assert [written(tmp_path / str(attempt)) for attempt in range(3)] == [[2], [2], []]


def crash_with_two_managers(rank, root, launcher):
    jobs = [Stepper(root / name, launcher) for name in "ab"]
    marks = [job.get() for job in jobs]
    for job, mark in zip(jobs, marks, strict=True):
        job.advance(mark + 1)
    die_together()


@pytest.mark.slow
def test_a_job_with_two_folders_keeps_both_in_memory(tmp_path, launcher):
    for _ in range(2):
        crashed(1, crash_with_two_managers, tmp_path, launcher.pid)
    assert written(tmp_path / "a") == written(tmp_path / "b") == []
    assert run_ranks(1, resume, tmp_path / "b", launcher.pid) == [2]


def crash_in_a_crowded_process(rank, root, launcher):
    """It has many open files, and its own modules by the names of the standard library's."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (2048, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    while os.open(os.devnull, os.O_RDONLY) < 1100:
        pass
    for name in ("logging", "select", "xxhash"):
        (root / f"{name}.py").write_text("raise ImportError('the wrong one')")
    sys.path.insert(0, str(root))
    crash_after(rank, root / "run", launcher, [1, 2])


def test_neither_many_open_files_nor_the_scripts_modules_disturb_it(tmp_path, launcher):
    crashed(1, crash_in_a_crowded_process, tmp_path, launcher.pid)
    assert run_ranks(1, resume, tmp_path / "run", launcher.pid) == [2]


def dies_while_the_keeper_is_slow(rank, directory, launcher):
    join_launcher(launcher)
    manager = distckpt.CheckpointManager(directory, {"weights": torch.zeros(4)}, every=1000, snapshot_every=1)
    manager.resume()
    manager.maybe_save(1)
    keepers_of(launcher)[0].suspend()
    manager.save(2).result()
    for step in (3, 4, 5):  # with no optimizer to wait for its seal, each call does
        manager.maybe_save(step)
    die()


def resumed_step(rank, directory, launcher):
    join_launcher(launcher)
    with distckpt.CheckpointManager(directory, {"weights": torch.zeros(4)}, snapshot_every=1) as manager:
        return manager.resume()


def test_a_commit_sends_it_nothing_that_would_cost_the_snapshots_if_it_came_after_a_kill(tmp_path, launcher):
    crashed(1, dies_while_the_keeper_is_slow, tmp_path, launcher.pid)
    launcher.keeper().resume()
    assert run_ranks(1, resumed_step, tmp_path, launcher.pid) == [5]
