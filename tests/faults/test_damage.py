"""Damage leads to an older step with a warning, or to an error. Never to wrong values, or silently to step 0."""

import errno
import os
import shutil

import pytest
import torch

from distckpt import (
    CheckpointError,
    CheckpointManager,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StateMismatchError,
    list_checkpoints,
    open_checkpoint,
)
from tests.format.fuzz import sealed, unsealed
from tests.support.faults import (
    Job,
    files_in,
    flip,
    intercepted,
    refuse,
    resumed,
    saved,
    shards_of,
    step_path,
    steps_in,
    warnings_logged,
    weights_of,
)
from tests.support.ranks import run_ranks


def manifest_of(directory, step):
    return step_path(directory, step) / "manifest.json"


HARMS = {
    "bit": lambda run, step: flip(file := shards_of(run, step)[0], -2000) or file,
    "header": lambda run, step: flip(file := shards_of(run, step)[0], 3) or file,
    "cut": lambda run, step: os.truncate(file := shards_of(run, step)[0], 4100) or file,
    "gone": lambda run, step: (file := shards_of(run, step)[0]).unlink() or file,
    "empty-manifest": lambda run, step: os.truncate(file := manifest_of(run, step), 0) or file,
    "manifest-bit": lambda run, step: flip(file := manifest_of(run, step), 200) or file,
}


def fall_back(rank, root):
    for name, harm in HARMS.items():
        saved(run := root / name, 1, 2)
        if rank == 0:
            (root / "harmed").write_text(str(harm(run, 2).relative_to(run)))
        with warnings_logged() as warnings:
            assert resumed(run) == 1
        assert (root / "harmed").read_text() in "".join(warnings)
        with pytest.raises(CorruptCheckpointError):
            resumed(run, 2)
        if rank == 0:
            harm(run, 1)
        with pytest.raises(CorruptCheckpointError, match="none that can be used"), Job(run) as job:
            job.resume()
        with pytest.raises(CheckpointError, match=r"undefined|already has checkpoints"), Job(run) as job:
            with pytest.raises(CorruptCheckpointError):
                job.resume()
            job.put(3)
        with Job(run) as job:
            assert job.resume(0) == 0
            job.put(3)
        assert resumed(run) == 3


@pytest.mark.parametrize("world", [1, 2])
def test_all_ranks_fall_back_alike_and_stop_when_nothing_is_left(tmp_path, world):
    run_ranks(world, fall_back, tmp_path)


def test_no_flipped_byte_is_ever_loaded(tmp_path):
    saved(tmp_path, 1, 2)
    for file in step_path(tmp_path, 2).iterdir():
        for offset in range(0, file.stat().st_size, file.stat().st_size // 20):
            flip(file, offset)
            assert resumed(tmp_path) == 1, (file, offset)
            flip(file, offset)
    assert resumed(tmp_path) == 2


def test_a_resume_that_fails_after_writing_refuses_to_save_until_one_succeeds(tmp_path):
    saved(tmp_path, 1, 2, size=1 << 18)
    flip(shards_of(tmp_path, 2)[0], 1 << 19)
    with Job(tmp_path, size=1 << 18) as job:
        job.resume(1)
        with pytest.raises(CorruptCheckpointError, match="undefined"):
            job.resume(2)
        with pytest.raises(CheckpointError, match="undefined"):
            job.save(3)
        assert job.get() == 1
        job.put(3)


def test_history_that_vanishes_while_it_is_read_is_not_step_0(tmp_path):
    saved(run := tmp_path / "run", 1)
    flip(shards_of(run, 1)[0])

    def vanish(_, path):
        if ".safetensors" in path:
            shutil.rmtree(run, ignore_errors=True)

    with intercepted(run, vanish, ["preadv"]), pytest.raises(CorruptCheckpointError):
        resumed(run)


def test_only_lost_bytes_justify_an_older_step(tmp_path):
    saved(tmp_path, 1, size=4)
    with CheckpointManager(tmp_path, {"weights": torch.ones(5), "progress": {}}) as manager:
        manager.resume(0)
        manager.save(2)
    with pytest.raises(StateMismatchError):
        resumed(tmp_path, size=4)

    saved(run := tmp_path / "run", 1, 2)
    for code, only in [(errno.EACCES, "2/manifest"), (errno.ESTALE, shards_of(run, 2)[0].name)]:
        with intercepted(run, refuse(code, only), ["preadv"]), pytest.raises(CheckpointError, match=only) as caught:
            resumed(run)
        assert not isinstance(caught.value, CorruptCheckpointError)
    with intercepted(run, refuse(errno.EIO, shards_of(run, 2)[0].name), ["preadv"]):
        assert resumed(run) == 1
    with intercepted(run, refuse(errno.EIO), ["scandir"]), pytest.raises(CheckpointError, match="cannot list"):
        resumed(run)

    manifest_of(run, 2).write_bytes(sealed(unsealed(manifest_of(run, 2)), version=4))
    before = files_in(run)
    with pytest.raises(CheckpointError, match="version 4"):
        resumed(run)
    with pytest.raises(CheckpointError, match="version 4"), Job(run, keep=1) as job:
        job.resume(1)
        job.put(2)
    assert files_in(run) == before


@pytest.mark.parametrize("harm", ["bit", "empty-manifest"])
def test_a_fall_back_never_takes_what_a_rollback_abandoned(tmp_path, harm):
    saved(tmp_path, 100, 200, 300)
    with Job(tmp_path) as job:
        job.resume(100)
        job.put(150)
    HARMS[harm](tmp_path, 150)
    assert resumed(tmp_path) == 100


def test_checkpoints_open_by_run_folder_and_by_step_folder_wherever_it_is_moved(tmp_path):
    run = tmp_path / "run"
    assert list_checkpoints(run) == []
    with pytest.raises(CheckpointNotFoundError):
        open_checkpoint(run)
    assert not run.exists()
    saved(run, 1, 2)
    with pytest.raises(FileNotFoundError, match="latest steps: 1, 2"):
        open_checkpoint(run, 3)
    moved = step_path(run, 1).rename(tmp_path / "kept")
    for folder, step in [(run, 2), (step_path(run, 2), 2), (moved, 1)]:
        checkpoint = open_checkpoint(folder)
        checkpoint.verify()
        assert [checkpoint.info] == list_checkpoints(folder) and resumed(folder) == checkpoint.info.step == step
        assert torch.equal(checkpoint.read("weights"), weights_of(step, 8192))
    with pytest.raises(CheckpointError, match="is a step folder"):
        saved(moved, 2)
    flip(file := shards_of(run, 2)[0], 5000)
    for use in (open_checkpoint(run).verify, lambda: open_checkpoint(run).read("weights")):
        with pytest.raises(CorruptCheckpointError, match=file.name):
            use()
    assert steps_in(run) == [2]
