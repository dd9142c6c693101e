"""What stays, across restarts, rollbacks and damage."""

import errno
import math
import shutil

import pytest

from distckpt import CheckpointError, CheckpointNotFoundError, Keep, list_checkpoints
from tests.support.faults import (
    Job,
    assert_tidy,
    flip,
    intercepted,
    refuse,
    resumed,
    saved,
    shards_of,
    step_path,
    steps_in,
    warnings_logged,
)
from tests.support.ranks import run_ranks

BEST = Keep(last=1, every=4, best=1, metric="loss", mode="min")


def one_start_for_each_step(rank, root):
    losses, seen = {1: 5, 2: 3, 3: math.nan, 4: 9, 5: None, 6: 4, 7: "later", 8: 2, 9: 8}, []
    for step, loss in losses.items():
        with Job(root / str((rank + step) % 2), keep=BEST) as job:
            assert job.get() == step - 1
            job.put(step, metrics={"loss": loss} if rank and isinstance(loss, int | float) else None, pin=step == 1)
            if loss == "later" and rank:
                job.record(step, {"loss": 1})
        seen.append((steps_in(root / str(rank)), resumed(root / str(rank), "best")))
    return seen


def test_the_rules_hold_across_restarts_on_every_disk(tmp_path):
    kept = [[1], [1, 2], [1, 2, 3], [1, 2, 4], [1, 2, 4, 5], [1, 2, 4, 6], [1, 4, 7], [1, 4, 7, 8], [1, 4, 7, 8, 9]]
    expected = list(zip(kept, [1, 2, 2, 2, 2, 2, 7, 7, 7], strict=True))
    assert run_ranks(2, one_start_for_each_step, tmp_path) == [expected] * 2
    assert_tidy([tmp_path / "0", tmp_path / "1"], kept[-1])


def test_metrics_that_cannot_be_used_get_a_warning(tmp_path, caplog):
    with Job(tmp_path, keep=BEST) as job:
        job.put(1, metrics={"val_loss": 1})
        job.put(2, metrics={"val_loss": 1})
        job.record(1, {"loss": 0})
        with pytest.raises(CheckpointNotFoundError, match="metric 'loss'"):
            job.resume("best")
    assert caplog.text.count("without 'loss'") == 1 and "Step 1 has no checkpoint" in caplog.text


def test_a_rollback_warns_and_its_line_is_kept_and_resumed(tmp_path, caplog):
    saved(tmp_path, 100, 200, 300)
    assert resumed(tmp_path, 100, keep=1) == 100 and "[200, 300]" in caplog.text
    assert resumed(tmp_path) == 300  # a rollback counts from its first save
    with Job(tmp_path, keep=2) as job:
        job.resume(100)
        job.put(150)
    assert steps_in(tmp_path) == [100, 300, 150] and resumed(tmp_path) == 150
    saved(tmp_path, 160, keep=2)
    assert_tidy([tmp_path], [150, 160])


def test_repeated_rollbacks_do_not_pile_up(tmp_path):
    with Job(tmp_path, keep=3) as job:
        job.put(1)
        for step in range(2, 10):
            job.resume(1)
            job.put(step)
    assert steps_in(tmp_path) == [1, 7, 8, 9]


def test_starting_afresh_keeps_the_old_line_until_the_new_one_replaces_it(tmp_path):
    saved(tmp_path, 5, 6)
    with Job(tmp_path, keep=2) as job:
        assert (job.resume(0), job.restored) == (0, None)
        job.put(1)
    assert steps_in(tmp_path) == [6, 1] and resumed(tmp_path) == 1


def test_a_step_that_is_saved_again_is_replaced_and_keeps_its_metrics(tmp_path):
    with Job(tmp_path) as job:
        job.put(1)
        job.record(1, {"old": 1})
        job.wait()
        job.record(1, {"new": 2})
        job.put(1, 11)
    assert_tidy([tmp_path], [1])
    assert resumed(tmp_path) == 11 and list_checkpoints(tmp_path)[0].metrics == {"old": 1, "new": 2}


def test_a_damaged_checkpoint_takes_no_slot_even_after_a_restart(tmp_path):
    saved(tmp_path, 1, 2, 3)
    flip(shards_of(tmp_path, 3)[0])
    saved(tmp_path, 4, keep=3)
    saved(tmp_path, 5, keep=3)
    assert steps_in(tmp_path) == [2, 3, 4, 5]
    saved(tmp_path, 6, keep=3)
    assert_tidy([tmp_path], [4, 5, 6])


def test_files_of_others_are_untouched(tmp_path):
    saved(tmp_path, 1)
    shutil.copytree(step_path(tmp_path, 1), step_path(tmp_path, 77))
    names = ["step-notes.txt", "tensorboard/events", "step-00000001/plot.png", "step-00000009", "step-5/manifest.json"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    with warnings_logged() as warnings:
        saved(tmp_path, 2, 3, keep=1)
    assert [(tmp_path / name).read_text() for name in names] == ["mine"] * 5 and not warnings
    assert shards_of(tmp_path, 1) == [] and resumed(step_path(tmp_path, 77)) == 1 and resumed(tmp_path) == 3


def test_a_checkpoint_that_cannot_be_removed_stays_whole_and_holds_up_no_other(tmp_path, caplog):
    with intercepted(tmp_path, refuse(errno.EACCES, "step-00000001/manifest.json"), ["unlink"]):
        saved(tmp_path, 1, 2, 3, keep=1)
    assert_tidy([tmp_path], [1, 3])
    assert "Could not remove" in caplog.text


def damaged_while_running(rank, root):
    with Job(root / str(rank), keep=1) as job:
        job.put(1, blocking=True)
        if rank == 1:
            flip(step_path(root / "1", 1) / "manifest.json")
        job.put(2)


def test_a_pruned_checkpoint_goes_from_a_disk_whose_manifest_of_it_is_damaged(tmp_path):
    run_ranks(2, damaged_while_running, tmp_path)
    assert_tidy([tmp_path / "0", tmp_path / "1"], [2])


def test_a_listing_that_is_late_to_show_a_commit_does_not_cost_its_shards(tmp_path):
    with Job(tmp_path, keep=1) as job:
        job.put(1, blocking=True)
        storage = job._checkpointer.run.storage
        listing = storage.list
        storage.list = lambda name="": {
            file: item for file, item in listing(name).items() if (name, file) != ("step-00000002", "manifest.json")
        }
        job.put(2)
    assert_tidy([tmp_path], [1, 2])


def test_two_runs_in_one_folder_need_a_step_and_neither_harms_the_other(tmp_path):
    saved(run := tmp_path / "run", 1, 2)
    saved(tmp_path / "other", 5)
    step_path(tmp_path / "other", 5).rename(step_path(run, 5))
    with pytest.raises(CheckpointError, match="2 different runs"):
        resumed(run)
    with Job(run, keep=1) as job:
        job.resume(2)
        job.put(4)
        with pytest.raises(CheckpointError, match="another run's step 5"):
            job.put(5, 55, blocking=True)
    assert sorted(steps_in(run)) == [4, 5] and resumed(run, 5) == 5
