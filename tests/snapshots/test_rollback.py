"""`distckpt rollback` outdates the snapshots that were taken before it, and no others."""

import pytest

from distckpt.cli import run as run_command
from tests.snapshots.jobs import Stepper, crash_after, crashed, die_together
from tests.support.faults import saved
from tests.support.ranks import run_ranks


def resume(rank, directory, launcher=None):
    with Stepper(directory, launcher) as job:
        return job.get()


def test_a_written_snapshot_is_passed_over_although_it_follows_that_very_step(left_behind, capsys):
    assert run_command(["rollback", str(left_behind), "--step", "2"]) == run_command(["list", str(left_behind)]) == 0
    assert "snapshot" not in capsys.readouterr().out
    assert resume(0, left_behind) == 2


@pytest.mark.parametrize("step", [1, 2])
def test_one_in_memory_is_passed_over_and_the_next_jobs_is_resumed(tmp_path, launcher, step):
    saved(tmp_path, 1, 2)
    crashed(1, crash_after, tmp_path, launcher.pid, range(3, 9))
    assert run_command(["rollback", str(tmp_path), "--step", str(step)]) == 0
    crashed(1, resume_and_crash, tmp_path, launcher.pid, step)
    assert run_ranks(1, resume, tmp_path, launcher.pid) == [step + 2]


def resume_and_crash(rank, directory, launcher, expected):
    job = Stepper(directory, launcher)
    assert job.get() == expected
    job.advance(expected + 1, expected + 2)
    job.wait()
    die_together()
