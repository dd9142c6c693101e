"""Ranks that die, freeze, stay away or are only slow."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

from distckpt import CheckpointError, PeerError
from tests.support.faults import Job, assert_tidy, die, freeze, hang, intercepted, resumed, saved, steps_in
from tests.support.ranks import run_ranks, try_ranks

SHORT = timedelta(seconds=3)


def struck(rank, root, victim, fault, during, timeout):
    """A death is given the default timeout of ten minutes, so it must be noticed some other way."""
    saved(root / str(rank), 1)
    options = {"timeout": timeout} if timeout else {}
    calls = {"save": ["pwrite"], "resume": ["preadv"], "listing": ["scandir"]}[during]
    with Job(root / str(rank), **options) as job:
        job.resume()
        job.wait()
        if os.fork() == 0:  # like a DataLoader's worker, which may outlive its parent
            while root.joinpath("running").exists():
                time.sleep(0.2)
            os._exit(0)
        with intercepted(root / str(victim), fault, calls), pytest.raises(PeerError) as caught:
            job.put(2, blocking=True) if during == "save" else job.resume()
        with pytest.raises(PeerError, match="cannot be used again"):
            job.put(3)
    return str(caught.value)


@pytest.mark.parametrize(
    ("victim", "fault", "during", "named"),
    [
        (0, die, "save", "rank 0"),
        (2, die, "save", "rank 2"),
        (0, die, "resume", "rank 0"),
        (2, die, "resume", "rank 2"),
        (0, freeze, "save", "rank 0 is frozen"),
        (2, freeze, "resume", "rank 2 did not answer"),
        (2, hang, "save", "the storage of rank 2 is stuck"),
        (1, hang, "listing", "the storage of rank 1 is stuck"),
    ],
)
def test_all_other_ranks_raise_and_name_the_one_at_fault(tmp_path, victim, fault, during, named):
    (tmp_path / "running").touch()
    try:
        timeout, lost = None if fault is die else SHORT, [] if fault is hang else [victim]
        outcomes = try_ranks(3, struck, tmp_path, victim, fault, during, timeout, abandon=lost, timeout=60)
    finally:
        (tmp_path / "running").unlink()
    for outcome in (outcome for rank, outcome in enumerate(outcomes) if rank not in lost):
        assert not outcome.error, outcome.error
        assert named in outcome.value
    assert steps_in([tmp_path / str(rank) for rank in range(3)]) == [1]


def not_all_alike(rank, root):
    with Job(root) as job:
        with pytest.raises(CheckpointError, match="ranks 0, 2: step 1; rank 1: step 2"):
            job.put(1 + rank % 2)
        with pytest.raises(CheckpointError, match="same step"):
            job.resume(rank)
        with pytest.raises(CheckpointError, match="rank 2: the metric 'loss'"):
            job.put(1, metrics={"loss": "low" if rank == 2 else 1})
        assert steps_in(root) == []
        job.put(1)
    with pytest.raises(PeerError, match=r"rank 0 in save\(\), but ranks 1, 2 in close\(\)"), Job(root) as job:
        job.resume()
        if rank == 0:
            job.put(2)
    with pytest.raises(ZeroDivisionError if rank == 1 else PeerError, match=r"division|rank 1 left"), Job(root) as job:
        job.resume()
        job.put(2)
        job.put(3 + 0 // (rank - 1))
    dist.barrier()
    with Job(root, timeout=SHORT) as job:
        job.resume()
        if rank == 0:
            with pytest.raises(PeerError, match=r"ranks 1, 2 did not arrive.*if rank == 0"):
                job.put(4)
        dist.barrier()
        with pytest.raises(PeerError):
            job.wait()


def test_ranks_that_make_different_calls_are_told_so(tmp_path):
    run_ranks(3, not_all_alike, tmp_path)
    assert_tidy([tmp_path], [1, 2])  # step 2 was in flight when rank 1 raised


def slow(rank, root):
    saved(root / str(rank), 1, 2)
    with Job(root / str(rank), keep=1, timeout=SHORT) as job:
        job.resume()
        # Each of writing and removing takes longer than the timeout.
        with intercepted(
            root / "1", lambda call, _: time.sleep(0.7 if call == "pwrite" else 0.4), ["pwrite", "unlink"]
        ):
            job.put(3, blocking=True)


def test_a_slow_disk_that_makes_progress_is_no_failure(tmp_path):
    run_ranks(2, slow, tmp_path)
    assert_tidy([tmp_path / "0", tmp_path / "1"], [3])


def suspended(rank, root):
    dist.barrier()
    with Job(root, timeout=SHORT) as job:
        me = os.getpid()
        if os.fork() == 0:
            time.sleep(0.3)
            os.kill(me, signal.SIGSTOP)
            time.sleep(SHORT.total_seconds() + 0.5)
            os.kill(me, signal.SIGCONT)
            os._exit(0)
        if rank == 1:  # still training when the job is stopped, while rank 0 waits in save
            os.wait()
            threading.Event().wait(0.5)
        job.put(1)
    return resumed(root)


def test_a_job_that_is_suspended_as_a_whole_goes_on(tmp_path):
    assert run_ranks(2, suspended, tmp_path) == [1, 1]
