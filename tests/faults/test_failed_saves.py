"""A failure on one rank is raised on all, once, and leaves earlier checkpoints alone."""

import errno
import fcntl
import itertools
import os
import stat
import threading
from unittest import mock

import pytest
import torch.distributed as dist

from distckpt import CheckpointError, PeerError, list_checkpoints
from tests.support.faults import (
    CHANGES,
    Job,
    assert_tidy,
    files_in,
    intercepted,
    mount_small_disk,
    refuse,
    resumed,
    saved,
    shards_of,
    step_path,
    warnings_logged,
)
from tests.support.ranks import run_ranks


def disk_full(rank, root):
    full = intercepted(root, refuse() if rank == 1 else lambda *_: None, ["pwrite"])
    with warnings_logged() as logged, Job(root, keep=1) as job:
        job.put(1, blocking=True)
        before = files_in(root)
        with full:
            pending = job.put(2)
            for _ in range(2):  # asking consumes nothing
                with pytest.raises(CheckpointError, match=r"step 2 failed: rank 1: .*No space"):
                    pending.result()
        assert pending.done() and "No space" in logged[0]
        with pytest.raises(CheckpointError, match="step 2 failed"):
            job.put(3)
        job.wait()
        assert files_in(root) == before
        dist.barrier()
        job.put(4)


def test_a_disk_that_is_full_on_one_rank_fails_one_save_on_all(tmp_path):
    run_ranks(2, disk_full, tmp_path)
    assert_tidy([tmp_path], [4])


def failing_at_every_point(rank, root, disks):
    """Rank 0 gets an error from one call after another. The manager is the same throughout."""
    folder, outcomes = root / disks[rank], []
    with Job(folder, keep=1) as job:
        for point in itertools.count():
            job.put(step := 2 * point + 1, blocking=True)
            counter = itertools.count()

            def before(*_, point=point, counter=counter):
                if next(counter) == point and rank == 0:
                    raise OSError(errno.EIO, "Input/output error")

            with intercepted(folder, before):
                try:
                    job.put(step + 1, blocking=True)
                    outcomes.append("saved")
                except CheckpointError as error:
                    assert not isinstance(error, PeerError) and "Input/output" in str(error)
                    outcomes.append("failed")
            assert resumed(folder) in ([step + 1] if outcomes[-1] == "saved" else [step, step + 1])
            dist.broadcast_object_list(reached := [next(counter) > point])
            if not reached[0]:
                return outcomes, step + 1


@pytest.mark.parametrize("disks", ["aa", "ab"])
def test_an_error_from_any_call_fails_the_save_on_all_ranks_or_on_none(tmp_path, disks):
    first, second = run_ranks(2, failing_at_every_point, tmp_path, disks)
    assert first == second and set(first[0]) == {"failed", "saved"}
    assert_tidy([tmp_path / disk for disk in set(disks)], [first[1]])


def on_a_small_disk(_, disk):
    if not mount_small_disk(disk, 3 << 20):
        return False
    saved(disk, 1, size=1 << 18)  # 1 MB
    step_path(disk, 2).mkdir()
    (step_path(disk, 2) / "0badf00d-00000.safetensors.0badf00d.tmp").write_bytes(bytes(1 << 20))  # a killed save's
    with Job(disk, size=1 << 18, keep=1) as job:
        job.resume()
        with pytest.raises(CheckpointError, match="No space left"):
            job.put(3, blocking=True)
        job.put(4)
    assert_tidy([disk], [4])
    return True


def test_leftovers_do_not_keep_a_real_disk_full(tmp_path):
    if run_ranks(1, on_a_small_disk, tmp_path / "disk") != [True]:
        pytest.skip("mounting is not allowed here")


def short_of_memory(rank, root):
    """Shards take turns in two small slabs, so `save` itself waits for the writer that fails."""
    with mock.patch("distckpt.save.memory.available_memory", lambda: 0), Job(root / str(rank), size=5 << 19) as job:
        with intercepted(root / "1", refuse(), ["pwrite"]), pytest.raises(CheckpointError, match="No space"):
            job.put(1, blocking=True)
        job.put(2)
        assert job.get() == 2


def test_a_failure_does_not_hang_a_save_that_is_streamed(tmp_path):
    run_ranks(2, short_of_memory, tmp_path)
    assert len(shards_of(tmp_path / "0", 2)) > 8


def test_a_pending_save_tells_how_it_stands(tmp_path):
    gate = threading.Event()
    with intercepted(tmp_path, lambda *_: gate.wait()), Job(tmp_path) as job:
        pending = job.put(1, metrics={"loss": 2}, pin=True)
        with pytest.raises(TimeoutError):
            pending.result(0.01)
        assert not pending.done() and pending.stats.total_seconds is None and list_checkpoints(tmp_path) == []
        gate.set()
        assert [pending.result(60)] == list_checkpoints(tmp_path) and pending.done()
    assert pending.stats.nbytes == sum(path.stat().st_size for path in shards_of(tmp_path, 1))
    with pytest.raises(CheckpointError, match="closed"):
        job.put(2)


def test_metrics_outlive_a_failed_save_and_their_own_failure_is_raised(tmp_path):
    with Job(tmp_path) as job:
        job.put(1, blocking=True)
        job.record(1, {"before": 1})
        with intercepted(tmp_path, refuse(only="safetensors"), ["pwrite"]):
            job.put(2).done()
            job.record(1, {"after": 1})
            with pytest.raises(CheckpointError, match="step 2 failed"):
                job.wait()
        job.record(1, {"never": 1})
        with intercepted(tmp_path, refuse(), CHANGES), pytest.raises(CheckpointError, match=r"steps \[1\].*No space"):
            job.wait()
    assert list_checkpoints(tmp_path)[0].metrics == {"before": 1, "after": 1}


def plain_filesystem(rank, root):
    opening, syncing = os.open, os.fsync

    def no_direct(path, flags, *args):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return opening(path, flags, *args)

    def no_folders(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        syncing(descriptor)

    os.open, os.fsync, fcntl.lockf = no_direct, no_folders, mock.Mock(side_effect=OSError(errno.ENOLCK, "No locks"))
    saved(root, 1, 2, keep=1)
    return resumed(root)


def test_a_filesystem_without_locks_direct_io_or_folder_fsync_works(tmp_path):
    assert run_ranks(2, plain_filesystem, tmp_path) == [2, 2]
    assert_tidy([tmp_path], [2])
