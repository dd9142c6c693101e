"""`DistckptCheckpoint` under Lightning's `DeepSpeedStrategy`, with its check for CUDA lifted."""

import functools

import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from torch.utils.data import DataLoader

import distckpt
from distckpt.integrations.lightning import DistckptCheckpoint, load_from_checkpoint
from tests.frameworks.deepspeed.support import join, whole_state
from tests.integrations.lightning_jobs import OPTIONS, ROWS, Attempts, Job, Learner, killed_again_and_again
from tests.support.ranks import run_ranks

SIMPLE = functools.partial(Learner, plateau=False, batch_norm=False)


class CpuDeepSpeed(DeepSpeedStrategy):
    setup_environment = DDPStrategy.setup_environment
    root_device = torch.device("cpu", 0)  # DeepSpeed is given its index

    def __init__(self, stage):
        buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        super().__init__(stage=stage, overlap_comm=False, logging_batch_size_per_gpu=2, **buckets)

    def setup_distributed(self):
        self.set_world_ranks()
        join()


class EngineJob(Job):
    def tensors(self, trainer):
        return whole_state(trainer.strategy.model)


def job_under(stage, **options):
    if stage is None:
        return Job("small batches", "ddp", SIMPLE, options=options)
    return EngineJob("small batches", functools.partial(CpuDeepSpeed, stage), SIMPLE, options=options)


def killed(rank, folder):
    """An epoch's five batches leave one over, which DeepSpeed sums into the next epoch's first step."""
    attempts = Attempts(folder)
    kills = [("on_train_batch_start", 4), ("on_validation_end", 7), ("on_train_batch_end", 13)]
    killed_again_and_again(attempts, job_under(2, **OPTIONS), folder / "2", kills, every=1, keep=2)
    attempts.succeed(job_under(2, **OPTIONS).fit_in, folder / "only the end")
    assert [info.step for info in distckpt.list_checkpoints(folder / "only the end")] == [6]
    killed_again_and_again(attempts, job_under(3), folder / "3", [("on_train_epoch_end", 15)], every=1, keep=2)


def test_a_job_that_is_killed_ends_as_its_undisturbed_run(tmp_path):
    run_ranks(2, killed, tmp_path, timeout=280)


def moving(rank, folder):
    attempts, run = Attempts(folder), folder / "run"
    for steps, stage in [(3, None), (6, 3), (9, None)]:
        moved = attempts.succeed(job_under(stage, max_steps=steps).fit_in, run)
        assert len(moved.trained) == 3
    whole = attempts.succeed(job_under(None, max_steps=9).fit)
    torch.testing.assert_close(moved.state["weights"], whole.state["weights"])
    torch.testing.assert_close(moved.state["moments"], whole.state["moments"])

    def outputs():
        data = DataLoader(ROWS, 5)
        expected = job_under(None).trainer().test(load_from_checkpoint(Learner, run), data, verbose=False)
        return job_under(3).trainer(DistckptCheckpoint(run)).test(SIMPLE(), data, "best", verbose=False), expected

    torch.testing.assert_close(*attempts.succeed(outputs))


def test_a_run_moves_to_deepspeed_and_back_and_is_tested_under_it(tmp_path):
    run_ranks(2, moving, tmp_path, timeout=280)
