"""A job that is killed or stopped, and started again, ends as torchtitan's own undisturbed run does."""

import multiprocessing
import os
import signal
from contextlib import ExitStack
from unittest import mock

import pytest
from torchtitan.components.checkpointer import CheckpointManager as DcpManager

from distckpt import DivergedError, Preempted, list_checkpoints
from tests.frameworks.torchtitan.jobs import STEPS, assert_continues, steps_in, train, weights_in
from tests.snapshots.jobs import Launcher, join_launcher
from tests.support.faults import die, intercepted
from tests.support.ranks import run_ranks, try_ranks


def killed(rank, folder, flags, when, launcher=None):
    """Rank 1 dies before the step of that number, or all do in the named part of the work."""
    if launcher:
        join_launcher(launcher)

    def before_step(trainer):
        trainer.checkpointer.maybe_wait_for_saving()
        if trainer.step == when and rank == 1:
            die()

    def before_rename(_, path):
        if "step-00000006/manifest.json" in path:
            die()

    with ExitStack() as faults:
        if when == "commit":
            faults.enter_context(intercepted(folder, before_rename, calls=["replace"]))
        if when == "export":
            faults.enter_context(mock.patch.object(DcpManager, "dcp_save", lambda *_, **__: die()))
        return train(folder, flags, before_step=before_step)


def kill(*arguments):
    outcomes = try_ranks(2, killed, *arguments)
    assert -signal.SIGKILL in [each.status for each in outcomes], outcomes[0].error


def test_kills_between_checkpoints_in_a_commit_and_in_the_last_save(stock, tmp_path):
    run = tmp_path / "run"
    for when, left in [(2, []), (5, [3]), ("commit", [3])]:
        kill(run, "", when)
        assert steps_in(run) == left
    kill(run, "", "export")
    assert steps_in(run) == [3, 6, 8]
    assert not (run / "checkpoint/step-8/.metadata").exists()
    assert_continues(run_ranks(2, killed, run, "", None)[0], stock, STEPS)
    assert (run / "checkpoint/step-8/.metadata").exists()


def fail_in_a_second_export(rank, folder):
    flags, mark = "--training.steps 2 --checkpoint.interval 1", folder / "checkpoint/step-2/.metadata"
    first = train(folder, flags)
    with mock.patch.object(DcpManager, "dcp_save", side_effect=OSError("full")), pytest.raises(OSError, match="full"):
        train(folder, f"{flags} --checkpoint.load_step 1 --checkpoint.exclude_from_loading dataloader")
    second = train(folder, flags)
    exported = train(folder.with_name("new"), f"--checkpoint.initial_load_path {mark.parent}", idle=True)
    assert exported.first == weights_in(second.last) != weights_in(first.last)
    written = mark.stat().st_mtime_ns
    train(folder, flags)
    assert mark.stat().st_mtime_ns == written


def test_an_export_from_before_a_rollback_is_replaced_once(stock, tmp_path):
    run_ranks(1, fail_in_a_second_export, tmp_path / "run")


def test_with_snapshots_a_kill_costs_a_step_at_most_and_load_step_goes_back_once(stock, tmp_path):
    flags = "--checkpoint.snapshot_every 1 --checkpoint.interval 100 --checkpoint.overlap --checkpoint.load_step 3"
    launcher = Launcher()
    try:
        kill(tmp_path / "stock", flags, 7, launcher.pid)
        trace = run_ranks(2, killed, tmp_path / "stock", flags, None, launcher.pid)[0]
    finally:
        launcher.lose_memory()
        launcher.end()
    assert trace.start in (5, 6)
    assert_continues(trace, stock, trace.start)


WITH_WORKERS = "--dataloader.num_workers 1 --checkpoint.interval 100 --training.global_batch_size 8 --training.steps 5"


def preempted(rank, folder):
    def terminate(trainer):
        if trainer.step == 2:
            os.killpg(0, signal.SIGTERM)  # as torchrun does, so it is meant for the loader's workers too

    os.setpgrp()
    undisturbed = train(folder / "undisturbed", WITH_WORKERS, ours=False)
    with pytest.raises(Preempted) as stop:
        train(folder / "run", WITH_WORKERS, before_step=terminate)
    return undisturbed, stop.value.step


def resumed(rank, folder):
    return train(folder / "run", WITH_WORKERS)


def fork_workers(rank):
    """As under torchrun. A rank here would have them started by a fork server."""
    multiprocessing.set_start_method("fork", force=True)


def test_a_preemption_with_loader_workers_and_gradient_accumulation(stock, tmp_path):
    undisturbed, step = run_ranks(2, preempted, tmp_path, prepare=fork_workers)[0]
    trace = run_ranks(2, resumed, tmp_path, prepare=fork_workers)[0]
    assert trace.start == step < 5
    assert trace.last == undisturbed.last


def run_out_of_data(rank, folder):
    flags = "--dataloader.no-infinite --training.local_batch_size 70 --checkpoint.interval 100"
    first = train(folder, flags)
    return first, train(folder, flags)


def test_a_run_that_is_out_of_data_saves_its_last_whole_step_and_stays_there(stock, tmp_path):
    first, second = run_ranks(1, run_out_of_data, tmp_path / "run")[0]
    assert 0 < max(first.batches) < STEPS
    assert steps_in(tmp_path / "run") == [max(first.batches)] == [second.start]
    assert not second.batches


def diverge(rank, folder):
    def spoil(trainer):
        if trainer.step == 4:
            trainer.model_parts[0].norm.weight.detach().fill_(float("nan"))

    flags = "--training.steps 4 --metrics.log_freq 100"
    with pytest.raises(DivergedError):
        train(folder, flags, before_step=spoil)
    assert not (folder / "checkpoint/step-4").exists()
    assert [info.diverged for info in list_checkpoints(folder / "checkpoint")] == [False, True]
    assert train(folder, flags).start == 3


def test_diverged_weights_are_neither_exported_nor_resumed(stock, tmp_path):
    run_ranks(1, diverge, tmp_path / "run")
