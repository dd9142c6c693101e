"""Snapshots under the real launchers."""

import pytest

from distckpt import list_checkpoints
from tests.launcher.jobs import ONE_NODE, OURS, TORCHRUN, launched, running
from tests.snapshots.jobs import Loop, keepers_of, written


@pytest.mark.slow
@pytest.mark.parametrize(("command", "kind"), [(OURS, "ddp"), (TORCHRUN, "fsdp")], ids=["distckpt run", "torchrun"])
def test_restarts_and_the_next_job_each_lose_one_step(tmp_path, oracle, command, kind):
    arguments = [*ONE_NODE, "--nproc-per-node=2", "--max-restarts=1", "snapshots.py", kind, 3, 6]
    variables = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"} if command is TORCHRUN else {}
    with launched(command, tmp_path, *arguments, **variables) as job:
        assert job.wait() == 1, job.output
        if command is TORCHRUN:  # which does not wait for the keeper
            assert not running(keepers_of(job.process.pid))
    assert written(tmp_path / "run") == [5], job.output

    with launched(command, tmp_path, *arguments, **variables) as job:
        assert job.wait() == 0, job.output
        assert not running(keepers_of(job.process.pid))
    assert [job.record(f"began-{attempt}-0") for attempt in range(3)] == [0, 2, 5]
    assert [job.record(f"digest-{rank}") for rank in range(2)] == oracle(Loop(kind))
    assert written(tmp_path / "run") == []
    assert list_checkpoints(tmp_path / "run")[-1].step == 8  # though the script never closes
