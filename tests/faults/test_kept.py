"""What the user asked to keep is kept, and nothing outside the run is changed."""

import errno
import os
import shutil
from unittest import mock

import pytest

from distckpt import CheckpointError, CheckpointNotFoundError, Keep, list_checkpoints, open_checkpoint
from distckpt.cli import run as command
from distckpt.storage.local import LocalStorage
from tests.support.faults import (
    Job,
    assert_tidy,
    files_in,
    intercepted,
    resumed,
    saved,
    shards_of,
    step_path,
    steps_in,
    warnings_logged,
)
from tests.support.ranks import run_ranks

BEST = Keep(last=1, best=1, metric="loss", mode="min")


def labels_in(directory):
    return {info.step: (info.pinned, info.metrics) for info in list_checkpoints(directory)}


def test_a_step_that_is_saved_again_keeps_its_pin_and_metrics(tmp_path):
    with Job(tmp_path, keep=BEST) as job:
        job.put(1, metrics={"loss": 1, "f1": 0}, pin=True)
        job.put(1, metrics={"f1": 1})
        job.put(2, metrics={"loss": 2}, blocking=True)
        assert command(["pin", str(tmp_path), "--step", "2"]) == 0
        job.put(2)
    saved(tmp_path, 2, 3, keep=BEST)
    assert labels_in(tmp_path) == {1: (True, {"loss": 1, "f1": 1}), 2: (True, {"loss": 2}), 3: (False, {})}
    assert resumed(tmp_path, "best") == 1
    assert_tidy([tmp_path], [1, 2, 3])


def test_a_job_that_comes_back_to_a_step_without_a_rollback_leaves_its_pinned_weights_and_takes_no_labels(tmp_path):
    with Job(tmp_path) as job:
        job.put(1)
        job.put(2, 22, pin=True, metrics={"loss": 0})
        job.put(3, 33, pin=True, blocking=True)
        job.load(tmp_path, step=1)
        job.put(2, 222)
        job.put(3, 333, pin=True)
    assert labels_in(tmp_path) == {1: (False, {}), 2: (False, {}), 3: (True, {})}
    assert sorted(map(resumed, tmp_path.glob("pinned-*"))) == [22, 33]


def roll_back_over_a_pin(rank, root):
    options = {"keep": 1, "mirror": root / "mirror", "copies": 1}
    with Job(root / str(rank), **options) as job:
        job.put(1, pin=True)
        job.put(2, 22, pin=True, metrics={"loss": 0})
    with warnings_logged() as warnings, Job(root / str(rank), **options) as job:
        job.resume(1)
        job.put(2, 222, blocking=True)
        assert labels_in(root / str(rank))[2] == (False, {})
        job.wait()
        job.put(3)
    (aside,) = (root / str(rank)).glob("pinned-*")
    assert any(str(aside) in warning for warning in warnings)
    return resumed(aside), resumed(root / str(rank))


def test_pinned_weights_survive_a_rolled_back_run_that_reaches_their_step(tmp_path, capsys):
    assert run_ranks(2, roll_back_over_a_pin, tmp_path) == [(22, 3)] * 2
    (in_mirror,) = (tmp_path / "mirror").glob("pinned-*")
    assert resumed(in_mirror) == 22 and labels_in(in_mirror) == {2: (True, {"loss": 0})}
    assert steps_in(tmp_path / "mirror") == steps_in(tmp_path / "0") == [1, 3]
    assert command(["list", str(tmp_path / "mirror")]) == 0 and str(in_mirror) in capsys.readouterr().out


def pin_again(rank, root, nodes, marks):
    with Job(root / nodes[rank], host=nodes[rank], copies=2) as job:
        found = job.get()
        for mark in marks:
            job.put(1, mark, pin=True, blocking=True)
    return found


def test_a_node_that_missed_the_saving_anew_of_a_pinned_step_brings_no_old_weights_back(tmp_path):
    run_ranks(3, pin_again, tmp_path, "abc", [11])
    run_ranks(2, pin_again, tmp_path, "ab", [12, 13])
    assert run_ranks(3, pin_again, tmp_path, "abc", []) == [13] * 3
    assert run_ranks(2, pin_again, tmp_path, "bc", []) == [13] * 2
    assert [folder.parent.name for folder in tmp_path.glob("*/pinned-*")] == ["c"]


def test_pinned_weights_survive_a_fresh_start_where_there_are_no_hard_links(tmp_path):
    with Job(tmp_path) as job:
        job.put(1, 11, pin=True)
    with mock.patch.object(os, "link", side_effect=OSError(errno.EPERM, "no")), Job(tmp_path) as job:
        job.resume(0)
        job.put(1)
    assert [resumed(each) for each in (tmp_path, *tmp_path.glob("pinned-*"))] == [1, 11]


def test_nothing_is_changed_through_a_linked_step_folder(tmp_path, caplog):
    run, other = tmp_path / "run", tmp_path / "other"
    saved(other, 1)
    (step_path(other, 1) / "0123abcd-00000.safetensors").write_text("a save in flight")
    before = files_in(other)
    run.mkdir()
    step_path(run, 1).symlink_to(step_path(other, 1))
    with Job(run, keep=1) as job:
        assert job.get() == 1
        with pytest.raises(CheckpointError, match="nothing is changed through"):
            job.put(1, 11, blocking=True)
        job.record(1, {"loss": 1})
        job.put(2)
        job.put(3)
    assert "is a link, so its metrics" in caplog.text and "Could not remove" not in caplog.text
    assert command(["prune", str(run), "--last", "1"]) == 0
    assert command(["pin", str(run), "--step", "1"]) == 1
    assert files_in(other) == before and steps_in(run) == [1, 3]


@pytest.mark.parametrize("back_to", [1, 0])
def test_best_is_chosen_on_the_current_line(tmp_path, back_to):
    with Job(tmp_path, keep=Keep(metric="loss", mode="min")) as job:
        job.put(1, metrics={"loss": 5})
        job.put(9, metrics={"loss": 1})
        job.resume(back_to)
        job.put(2, metrics={"loss": 3})
    assert resumed(tmp_path, "best") == open_checkpoint(tmp_path, "best").info.step == 2
    assert command(["pin", str(tmp_path), "--step", "best"]) == 0 and labels_in(tmp_path)[2][0]
    with Job(tmp_path) as job:
        job.resume(0)
        job.put(3)
    with pytest.raises(CheckpointNotFoundError, match="rolled back"):
        resumed(tmp_path, "best", keep=BEST)


def lose_a_shard_before_the_commit(rank, root):
    with Job(root / str(rank), keep=1, copies=1) as job:
        job.put(1, blocking=True)
        write = LocalStorage.write

        def write_and_lose(storage, name, blocks, **options):
            write(storage, name, blocks, **options)
            if rank == 1:
                os.unlink(storage.path(name))

        with mock.patch.object(LocalStorage, "write", write_and_lose), pytest.raises(CheckpointError, match="vanished"):
            job.put(2, blocking=True)
    return resumed(root / str(rank))


def test_a_save_whose_shards_vanished_fails(tmp_path):
    assert run_ranks(2, lose_a_shard_before_the_commit, tmp_path) == [1, 1]
    assert_tidy([tmp_path / "0", tmp_path / "1"], [1])


@pytest.mark.parametrize("file", ["manifest.json", "labels.json"])
@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENOMEM, errno.EACCES])
def test_a_file_that_cannot_be_opened_just_now_is_not_damaged(tmp_path, file, code):
    with Job(tmp_path) as job:
        job.put(1)
        job.put(2)
        job.record(2, {"loss": 1})
    failures = 0
    for unlucky in range(4):  # the listing opens it, and then the load does
        opened = []

        def before(_, path, unlucky=unlucky, opened=opened):
            opened += [path] * path.endswith(f"2/{file}")
            if path.endswith(f"2/{file}") and len(opened) > unlucky:
                raise OSError(code, os.strerror(code))

        with Job(tmp_path) as job, intercepted(tmp_path, before, ["open"]):
            try:
                assert job.get() == 2 and job.restored.metrics == {"loss": 1}
            except CheckpointError as error:
                assert os.strerror(code) in str(error) and "step=0" not in str(error)
                failures += 1
    assert failures


def test_a_record_on_one_disk_does_not_undo_a_pin_on_another(tmp_path):
    saved(tmp_path / "a", 1)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    both = [tmp_path / "a", tmp_path / "b"]
    for action, pinned, metric in (("pin", True, "loss"), ("unpin", False, "f1")):
        assert command([action, str(tmp_path / "a")]) == 0
        with Job(tmp_path / "b") as job:
            job.record(job.get(), {metric: 1})
        assert labels_in(both)[1][0] is pinned
    assert labels_in(both) == {1: (False, {"loss": 1, "f1": 1})}


@pytest.mark.parametrize("call", ["scandir", "rename", "unlink"])
def test_prune_leaves_the_step_that_a_rolled_back_job_saves_anew_at_any_moment(tmp_path, call):
    saved(tmp_path, 1, 2, 3)
    with Job(tmp_path, keep=1) as job:
        job.resume(1)
        moments = []

        def before(_, path):
            if "step-00000002" in path and not moments:
                moments.append(path)
                job.put(2, 22, blocking=True)

        with intercepted(tmp_path, before, [call]):
            command(["prune", str(tmp_path), "--last", "1"])
    assert moments and resumed(tmp_path) == 22 and shards_of(tmp_path, 2)
