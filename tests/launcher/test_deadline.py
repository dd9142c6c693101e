"""A job that has stopped for its deadline is not started again."""

import sys

import pytest

import distckpt
from tests.launcher.jobs import ONE_NODE, OURS, launched

pytestmark = pytest.mark.slow


def test_no_restart_after_the_deadline(tmp_path):
    (tmp_path / "attempt").write_text("0")
    options = [*ONE_NODE, "--nproc-per-node=2", "--max-restarts=3", "--deadline-status=75"]
    with launched(OURS, tmp_path, *options, "managed.py", 1) as job:
        assert job.wait() == 75, job.output
    assert "reached its deadline, so it is not restarted" in job.output
    assert len(distckpt.list_checkpoints(tmp_path / "run")) == 1


def test_a_deadline_that_had_passed_at_the_start_is_a_failure_and_no_reason_to_requeue(tmp_path):
    rank = "from distckpt.launcher.messages import report_deadline; report_deadline(0); exit(143)"
    with launched(OURS, tmp_path, *ONE_NODE, "--deadline-status=75", "--no-python", sys.executable, "-c", rank) as job:
        assert job.wait() == 1, job.output
    assert "reached its deadline" in job.output
