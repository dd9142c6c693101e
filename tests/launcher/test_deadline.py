"""A job that has stopped for its deadline is not started again."""

import pytest

import distckpt
from tests.launcher.jobs import ONE_NODE, OURS, launched


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "restarts", "status"), [(1, 3, 75), (-3600, 0, 1)])
def test_no_restart_after_the_deadline(tmp_path, seconds, restarts, status):
    (tmp_path / "attempt").write_text("0")
    options = [*ONE_NODE, "--nproc-per-node=2", f"--max-restarts={restarts}", "--deadline-status=75"]
    with launched(OURS, tmp_path, *options, "managed.py", seconds) as job:
        assert job.wait() == status, job.output
    assert "reached its deadline, so it is not restarted" in job.output
    assert len(distckpt.list_checkpoints(tmp_path / "run")) == 1
