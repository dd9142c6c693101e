"""A second job in the directory is refused, and an evaluator is not."""

import itertools

import pytest
import torch.distributed as dist

from distckpt import CheckpointError, Keep, list_checkpoints, open_checkpoint
from tests.support.faults import Job, assert_tidy, files_in, intercepted, resumed, saved, shards_of, steps_in
from tests.support.ranks import run_ranks


def test_saving_over_a_run_without_resuming_is_refused(tmp_path):
    saved(tmp_path, 1)
    with Job(tmp_path, keep=1) as job:
        with pytest.raises(CheckpointError, match=r"Call resume\(\) first"):
            job.put(2)
        assert job.get() == 1
        job.put(2)


def test_a_job_that_was_overtaken_is_refused_at_its_first_save_and_at_any_later_one(tmp_path):
    saved(tmp_path, 100)
    with Job(tmp_path, keep=1) as late:
        late.resume()
        saved(tmp_path, 500)
        with pytest.raises(CheckpointError, match=r"step 500 .*another job"):
            late.put(101)
        late.resume()
        late.put(501, blocking=True)
        saved(tmp_path, 600)  # in one process, so as where there are no locks
        before = files_in(tmp_path)
        with pytest.raises(CheckpointError, match=r"step 600 .*another job"):
            late.put(600, 1, blocking=True)
    assert files_in(tmp_path) == before


def beside_a_live_job(rank, root):
    keep = Keep(best=1, metric="loss", mode="min")
    group = [dist.new_group([each]) for each in range(2)][rank]
    with Job(root, keep=keep if rank == 0 else 1, process_group=group) as job:
        if rank == 0:
            job.put(1, blocking=True)
        dist.barrier()
        if rank == 1:
            assert job.get() == 1
            with pytest.raises(CheckpointError, match=r"another job is saving.*process \d+"):
                job.put(2)
        dist.barrier()
        if rank == 0:
            job.put(2, pin=True, metrics={"loss": 5}, blocking=True)
            job.put(3, blocking=True)
        dist.barrier()
        if rank == 1:
            job.record(job.get(), {"loss": 1})
            job.wait()
        dist.barrier()
        if rank == 0:
            job.put(4)
    dist.barrier()
    if rank == 1:
        saved(root, 5, process_group=group)  # the lock went with the job


def test_the_lock_refuses_a_second_writer_but_an_evaluator_may_read_and_score(tmp_path):
    run_ranks(2, beside_a_live_job, tmp_path)
    assert_tidy([tmp_path], [2, 3, 4, 5])
    assert list_checkpoints(tmp_path)[1].metrics == {"loss": 1}


@pytest.mark.parametrize("read", [resumed, lambda run: open_checkpoint(run).info.step], ids=["resume", "open"])
def test_a_reader_gets_a_checkpoint_at_whatever_moment_the_live_job_prunes(tmp_path, read):
    with Job(tmp_path, keep=1) as live:
        live.put(1, blocking=True)
        for point in itertools.count():
            counter, step = itertools.count(), point + 2

            def before(*_, point=point, counter=counter, step=step):
                if next(counter) == point:
                    live.put(step, blocking=True)

            with intercepted(tmp_path, before, ["listdir", "scandir", "open"]):
                assert read(tmp_path) in (step - 1, step)
            if steps_in(tmp_path) != [step]:
                break
    assert point > 3


def test_reading_deletes_nothing(tmp_path):
    saved(tmp_path, 1, 2, 3)
    shards_of(tmp_path, 3)[0].with_name("manifest.json").unlink()  # as while it is being written
    before = files_in(tmp_path)
    with Job(tmp_path, keep=1) as job:
        job.record(job.get(), {"loss": 1})
    assert before.items() < files_in(tmp_path).items()
