"""`DistckptCheckpoint` on two ranks that are killed. The oracle is the same `fit` without it."""

import functools
import os
import signal
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import distckpt
from distckpt.integrations.lightning import DistckptCheckpoint, load_from_checkpoint
from tests.integrations.lightning_jobs import (
    OPTIONS,
    ROWS,
    At,
    Attempts,
    Job,
    Learner,
    Rows,
    Sharded,
    Stopping,
    killed_again_and_again,
)
from tests.snapshots.jobs import Launcher, join_launcher
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, seed_everything

pytestmark = pytest.mark.slow

STRATEGIES = ["ddp", "fsdp2", "fsdp1"]


def with_snapshots(rank, folder, launcher, strategies):
    join_launcher(launcher)
    attempts = Attempts(folder)
    for strategy in strategies:
        job = Job("small batches", strategy, options=OPTIONS)
        killed_again_and_again(attempts, job, folder / strategy, keep=2, snapshot_every=1)

    # The last step is only in a snapshot when the job dies.
    job, run = Job("small batches", "ddp", options={"max_steps": 3}), folder / "last"
    attempts.run(dying_at_the_last_save, job, run)
    assert attempts.status and distckpt.list_checkpoints(run) == []
    ending = attempts.succeed(job.fit_in, run, snapshot_every=1)
    assert_same(ending.state["weights"], attempts.succeed(job.fit).state["weights"])
    assert [info.step for info in distckpt.list_checkpoints(run)] == [3]


def dying_at_the_last_save(job, run):
    def wait_and_die(manager, *_, **__):
        manager.resume()  # it waits for the snapshot
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    distckpt.CheckpointManager.save = wait_and_die
    job.fit_in(run, snapshot_every=1)


def test_a_job_that_is_killed_anywhere_ends_as_its_undisturbed_run(tmp_path):
    launcher = Launcher()
    try:
        run_ranks(2, with_snapshots, tmp_path, launcher.pid, STRATEGIES, timeout=280)
    finally:
        launcher.lose_memory()
        launcher.end()


def preempted_on_one_rank(attempts, folder):
    """Each rank has a disk of its own, and one of those is lost."""
    job, run = Job("small batches", "fsdp2", options=OPTIONS), folder / f"disk-{attempts.rank}"
    signalling = At("on_train_batch_start", 8, lambda: attempts.rank and signal.raise_signal(signal.SIGTERM))
    attempts.run(job.fit_in, run, signalling)
    assert attempts.status == 143 and "Preempted" in attempts.error
    resumed = attempts.succeed(job.fit_in, run if attempts.rank else folder / "new-disk", seed=1)
    assert 0 < len(resumed.trained) <= 6
    assert_same(resumed.state, attempts.succeed(job.fit).state)


def stopped_inside_an_accumulation(attempts, folder):
    for strategy in STRATEGIES:
        options = {"accumulate_grad_batches": 2, "limit_val_batches": 0, "max_epochs": 2}
        job, run = replace(job_under(strategy, "small batches", -1), options=options), folder / f"stopped-{strategy}"
        # FSDP1's summed gradients cannot be saved, so it needs the checkpoint from before them.
        has_copy = strategy == "fsdp1"
        attempts.succeed(job.fit_in, run, Stopping(), every=1 if has_copy else 100)
        resumed = attempts.succeed(job.fit_in, run, seed=1)
        assert len(resumed.trained) == 2 + has_copy
        assert_same(resumed.state, attempts.succeed(job.fit).state, strategy)


def job_under(strategy, loader, steps):
    module = functools.partial(Sharded if strategy == "fsdp2" else Learner, plateau=False, batch_norm=False)
    return Job(loader, strategy, module, options={"max_steps": steps, "max_epochs": -1})


def moving_between_strategies(attempts, folder):
    """Sums of two ranks have no order, so the strategies agree bit for bit."""
    for steps, strategy in enumerate([*STRATEGIES, "ddp"], start=1):
        moved = attempts.succeed(job_under(strategy, "small batches", 3 * steps).fit_in, folder / "moved")
        assert len(moved.trained) == 3
    assert_same(moved.state, attempts.succeed(job_under("ddp", "small batches", 3 * steps).fit).state)

    def output(strategy, path=None):
        job = job_under(strategy, "small batches", 1)
        module = job.build() if path else load_from_checkpoint(Learner, folder / "moved")
        return job.trainer(DistckptCheckpoint(folder / "moved")).test(module, DataLoader(ROWS, 5), path, verbose=False)

    expected = attempts.succeed(output, "ddp")
    assert all(attempts.succeed(output, strategy, "best") == expected for strategy in STRATEGIES)


def evaluated_after_a_fit(attempts, folder):
    """`test` moves the sharded module again, which torch refuses if anything refers weakly to its tensors."""

    def output(*callbacks):
        job = job_under("fsdp2", "small batches", 2)
        seed_everything(0)
        trainer, module = job.trainer(*callbacks), job.build()
        trainer.fit(module, datamodule=Rows("small batches"))
        return trainer.test(module, DataLoader(ROWS, 5), verbose=False)

    assert attempts.succeed(output, DistckptCheckpoint(folder / "tested")) == attempts.succeed(output)


def on_fewer_ranks(attempts, folder):
    """Returns the samples of the first epoch, for each loader."""
    seen = {}
    for loader in ("small batches", "resumable"):
        first = attempts.succeed(job_under("fsdp2", loader, 2).fit_in, folder / loader)
        rest = replace(job_under("ddp", loader, -1), options={"max_epochs": 1})
        second = attempts.succeed(rest.fit_in, folder / loader, world=1)
        assert attempts.rank or (second.trained[0][:2], second.state["counts"][:2]) == ((0, 4), (8, 1))
        seen[loader] = first.seen + (second.seen if second else [])
    return seen


def changing_layouts(rank, folder):
    attempts = Attempts(folder)
    preempted_on_one_rank(attempts, folder)
    moving_between_strategies(attempts, folder)
    stopped_inside_an_accumulation(attempts, folder)
    evaluated_after_a_fit(attempts, folder)
    return on_fewer_ranks(attempts, folder)


def test_a_run_moves_to_other_disks_strategies_and_numbers_of_ranks(tmp_path):
    first, second = run_ranks(2, changing_layouts, tmp_path, timeout=280)
    for loader in first:
        assert torch.tensor(sorted(first[loader] + second[loader])).equal(ROWS[:, 0].sort().values)
