"""`follow`, and scores that a follower records beside the job."""

import shutil
import threading
import time
from contextlib import closing
from datetime import timedelta

import pytest
import torch

from distckpt import CheckpointManager, DivergedError, InvalidArgumentError, Keep, follow, list_checkpoints
from distckpt.cli import run as run_command
from distckpt.run import holds
from tests.support.faults import Job, saved, steps_in, weights_of
from tests.support.ranks import run_ranks

BEST = Keep(last=1, best=1, metric="val_loss", mode="min")


def put(job, *steps):
    for step in steps:
        job.put(step)
        job.wait()


def steps_of(checkpoints):
    return [checkpoint.info.step for checkpoint in checkpoints]


def test_it_waits_for_the_run_and_for_each_commit(tmp_path):
    run, seen = tmp_path / "run", []

    def evaluate():
        for checkpoint in follow(run):
            seen.append(checkpoint.read("progress")["mark"])
            if len(seen) == 3:
                return

    evaluator = threading.Thread(target=evaluate, daemon=True)
    evaluator.start()
    saved(run, 1, 2, 3)
    evaluator.join(60)
    assert seen == steps_of(follow(run, timeout=timedelta(milliseconds=50))) == [1, 2, 3]
    assert not (run / holds.FOLDER).exists()


@pytest.mark.parametrize("home", ["disk", "mirror", pytest.param("bucket", marks=pytest.mark.slow)])
def test_the_best_is_kept_however_far_the_follower_is_behind(tmp_path, request, home):
    run = request.getfixturevalue("s3_url") if home == "bucket" else tmp_path / "run"
    followed = tmp_path / "mirror" if home == "mirror" else run
    with Job(run, keep=BEST, mirror=followed if home == "mirror" else None) as job:
        put(job, 1)
        for checkpoint in follow(followed, timeout=0):
            step = checkpoint.info.step
            if step == 1:
                put(job, 2, 3, 4)
            if step == 3:
                put(job, 5)
            weights = checkpoint.read("weights")
            assert torch.equal(weights, weights_of(step, len(weights)))
            checkpoint.record({"val_loss": torch.tensor(abs(step - 3.0))})
            assert checkpoint.info.metrics == {"val_loss": abs(step - 3)}
        put(job, 6)
        assert (step, job.get("best")) == (5, 3)
    assert [info.step for info in list_checkpoints(followed)] == [3, 6]


def test_without_a_ranking_it_holds_only_two_and_passes_over_what_was_pruned(tmp_path):
    with Job(tmp_path, keep=1) as job, closing(follow(tmp_path, timeout=0)) as checkpoints:
        put(job, 1)
        first = next(checkpoints)
        put(job, 2, 3, 4, 5)
        assert run_command(["prune", str(tmp_path), "--last", "1"]) == 0
        assert (steps_in(tmp_path), first.read("progress")["mark"]) == ([1, 2, 5], 1)
        assert steps_of(checkpoints) == [2, 5]
        put(job, 6)
        first.record({"val_loss": 1})
    assert steps_in(tmp_path) == [6] and not (tmp_path / "step-00000001").exists()


def test_a_hold_lasts_while_it_is_renewed(tmp_path, monkeypatch):
    monkeypatch.setattr(holds, "RENEWAL_SECONDS", 0.01)
    with Job(tmp_path, keep=BEST) as job:
        put(job, 1)
        with closing(follow(tmp_path)) as checkpoints:
            next(checkpoints)
            (file,) = (tmp_path / holds.FOLDER).glob("*.json")
            left_by_a_kill = file.read_bytes()
            while file.read_bytes() == left_by_a_kill:
                time.sleep(0.01)
        file.parent.mkdir()
        file.write_bytes(left_by_a_kill)
        put(job, 2, 3)
        assert steps_in(tmp_path) == [1, 2, 3]
        monkeypatch.setattr(holds, "EXPIRY_SECONDS", 0)
        put(job, 4)
        assert steps_in(tmp_path) == [4]


def test_it_keeps_to_the_line_and_a_score_to_its_checkpoint(tmp_path):
    model = torch.nn.Linear(2, 2)
    with CheckpointManager(tmp_path, {"model": model}) as manager:
        checkpoints = follow(tmp_path, timeout=0)
        for step in (1, 2, 3):
            manager.save(step, blocking=True)
        _, old = next(checkpoints), next(checkpoints)
        manager.resume(step=1)
        manager.save(2, blocking=True)
        model.bias.data.fill_(torch.nan)
        with pytest.raises(DivergedError):
            manager.save(4, blocking=True)
    old.record({"val_loss": 0.5})
    assert [(each.info.step, each.info.metrics) for each in checkpoints] == [(2, {})]


def save_on_own_disks(rank, folders):
    with CheckpointManager(folders[rank], {"weights": torch.arange(1 << 18)}, keep=BEST, copies=1) as manager:
        manager.save(1, blocking=True)
        checkpoints = follow(folders, timeout=0)
        first = next(checkpoints) if rank == 0 else None
        for step in (2, 3):
            manager.save(step)
            manager.wait()
        if first:
            first.record({"val_loss": 1})
            for checkpoint in checkpoints:
                assert torch.equal(checkpoint.read("weights"), torch.arange(1 << 18))
                checkpoint.record({"val_loss": abs(checkpoint.info.step - 2)})
        manager.save(4)


def test_on_several_nodes_folders(tmp_path, caplog):
    folders = [tmp_path / "0", tmp_path / "1"]
    run_ranks(2, save_on_own_disks, folders)
    assert steps_of(follow(folders, timeout=0)) == [2, 4]
    shutil.rmtree(folders[1])
    assert steps_of(follow(folders[0], timeout=0.2)) == []
    assert "name the folders of all its nodes" in caplog.text


def test_bad_arguments(tmp_path):
    for timeout in (-1, "60", float("nan")):
        with pytest.raises(InvalidArgumentError, match="timeout"):
            follow(tmp_path, timeout=timeout)
    with Job(tmp_path, keep=BEST) as job:
        job.put(1)
    (checkpoint,) = follow(tmp_path, timeout=0)
    with pytest.raises(InvalidArgumentError, match="use one name for both"):
        checkpoint.record({"val/loss": 1})
    with pytest.raises(InvalidArgumentError, match="must be a number"):
        checkpoint.record({"val_loss": "low"})
    assert list_checkpoints(tmp_path)[0].metrics == {}
